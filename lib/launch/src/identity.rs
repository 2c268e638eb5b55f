//! Tells hosts apart by what they are, not by what they are called.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What a host says about itself. Equal ones can talk through shared memory and loopback.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The running kernel's random identifier.
    pub boot_id: String,
    /// The host's own name.
    pub host_name: String,
    /// The network namespace, as `net:[INODE]`.
    pub network_namespace: String,
}

impl Identity {
    /// The identity of the calling process's host.
    pub fn here() -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        Self {
            boot_id: boot_id.trim().to_owned(),
            host_name: name_under_root().unwrap_or_else(own_name),
            network_namespace: namespace.to_string_lossy().into_owned(),
        }
    }

    /// Whether `label` is a way to write this host's name.
    pub(crate) fn is_called(&self, label: &str) -> bool {
        let short = self.host_name.split('.').next().unwrap_or_default();
        ["localhost", &self.host_name, short].iter().any(|name| name.eq_ignore_ascii_case(label))
    }
}

fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A host that is read from under `FABBENCH_ROOT` goes by the name that it has there.
fn name_under_root() -> Option<String> {
    let root = PathBuf::from(std::env::var_os("FABBENCH_ROOT")?);
    Some(fs::read_to_string(root.join("proc/sys/kernel/hostname")).ok()?.trim().to_owned())
}
