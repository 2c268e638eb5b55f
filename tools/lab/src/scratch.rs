//! The folder of keys, configuration and logs that a set of hosts shares.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::process::{Janitor, STEP, check};

/// A temporary folder that goes away even if its owner is killed or lives in a `static`.
pub(crate) struct Scratch {
    path: PathBuf,
    _remover: Janitor,
}

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        // Not TMPDIR: a Unix socket's path must be short, and configuration files take it unquoted.
        let folder = tempfile::Builder::new().prefix("fabbench-lab-").tempdir_in("/tmp")?;
        // The second try is for a file made by a host that was still dying during the first.
        let remove = r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#;
        let mut remover = Command::new("sh");
        remover.args(["-c", remove]).arg(folder.path()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { _remover: Janitor::spawn(&mut remover)?, path: folder.keep() })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn write(&self, name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Makes a folder in which the hosts' unprivileged users can write too.
    pub(crate) fn open_folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o777))?;
        Ok(path)
    }

    /// Writes what lets hosts find each other and log in, given that they see this as `/run/lab`.
    pub(crate) fn introduce(&self, hosts: &[(&str, Ipv4Addr)]) -> Result<()> {
        let key = self.path.join("key");
        check(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(key),
            STEP,
        )?;
        let public = fs::read_to_string(self.path.join("key.pub"))?;
        let table: String = hosts.iter().map(|(name, ip)| format!("{ip} {name}\n")).collect();
        self.write("known_hosts", format!("* {public}"))?;
        self.write("hosts", format!("127.0.0.1 localhost\n{table}"))?;
        self.write("ssh_config", include_str!("../scripts/ssh_config"))?;
        self.write("sshd_config", include_str!("../scripts/sshd_config"))?;
        self.write("identity.sh", include_str!("../scripts/identity.sh"))?;
        Ok(())
    }
}
