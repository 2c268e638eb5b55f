//! Omni-Path, through libpsm2.
//!
//! [`Library`] and [`Endpoint`] wrap the library, and [`Psm2`] is the transport on top. Each rank
//! needs a process of its own, started with [`Config::environment`]. The library may abort that
//! process, and blocks in a send while a stopped peer's queue is full, so watch it from another.

mod endpoint;
mod explain;
mod hardware;
mod library;

pub use crate::tagged::{
    Environment, MatchedQueue, Message, Peer, Posted, Tagged, set_environment,
};
pub use endpoint::{Endpoint, Statistics};
pub use explain::explain_output;
pub(crate) use hardware::{hardware_fault, has_device_node};
pub use library::Library;

use crate::mailbox::new_token;
use crate::tagged::environment;
use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// The PSM2 transport.
pub type Psm2 = Tagged<Endpoint>;

/// The ways by which PSM2 may reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Devices {
    /// Shared memory alone, for ranks that all share a host. It takes no hardware context.
    SharedMemory,
    /// The adapter alone, even between ranks of one host.
    Adapter,
    /// Shared memory within a host, and the adapter between hosts.
    Both,
}

/// Settings for [`Psm2`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// Keeps jobs apart on the fabric. Every rank needs the same one.
    pub job_key: [u8; 16],
    /// The ways to reach a peer. It takes effect through [`environment`](Self::environment).
    pub devices: Devices,
    /// The N of `hfi1_N`. By default the library chooses.
    pub unit: Option<u8>,
    /// The adapter's port, from 1. By default the library chooses.
    pub port: Option<u8>,
}

impl Config {
    /// Settings with a fresh job key. Make them once for a run, and copy them to its ranks.
    pub fn new(devices: Devices) -> Result<Self> {
        Ok(Self { job_key: new_token()?, devices, unit: None, port: None })
    }

    /// What the process of the `local_rank`th of a host's `local_ranks` ranks must start with.
    pub fn environment(&self, local_rank: usize, local_ranks: usize) -> Environment {
        let devices = match self.devices {
            Devices::SharedMemory => "self,shm",
            Devices::Adapter => "self,hfi",
            Devices::Both => "self,shm,hfi",
        };
        let mut variables = environment::for_any_rank(local_rank, local_ranks);
        variables.push(("PSM2_DEVICES".into(), devices.into()));
        variables
    }

    /// Refuses an environment in which the library would measure another path than the one asked for.
    fn check_environment(&self, variable: impl Fn(&str) -> Option<String>) -> Result<()> {
        let invalid = |cause| Error::new(ErrorKind::InvalidInput, cause);
        if self.devices != Devices::Both && variable("PSM2_DEVICES").is_none() {
            return Err(invalid("PSM2_DEVICES is not set".to_owned())
                .advise("Start the process with the variables of `Config::environment`"));
        }
        for (name, asked) in [("HFI_UNIT", self.unit), ("HFI_PORT", self.port)] {
            if let (Some(asked), Some(set)) = (asked, variable(name))
                && !set.is_empty()
                && set.trim().parse() != Ok(asked)
            {
                return Err(invalid(format!("{name}={set} would override the {asked} asked for"))
                    .advise(format_args!("Unset {name}, or leave out --device")));
            }
        }
        Ok(())
    }
}

/// The starts of the paths that this process leaves behind if it is killed while connecting.
///
/// An endpoint on the adapter names its file after a hardware context instead. That one cannot be
/// known beforehand, and the context's next user takes it over.
pub fn leftover_prefixes() -> Vec<String> {
    const SHARED_MEMORY_ONLY: u64 = 1 << 3;
    const FORMAT: u64 = 2;
    vec![shared_memory_prefix(u64::from(std::process::id()) << 32 | SHARED_MEMORY_ONLY | FORMAT)]
}

fn shared_memory_prefix(endpoint: u64) -> String {
    format!("/dev/shm/psm2_shm.{}{endpoint:016x}", rustix::process::getuid().as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_may_not_override_the_named_adapter() {
        let any = Config::new(Devices::Both).unwrap();
        let named = Config { unit: Some(1), ..any.clone() };
        let check = |config: &Config, unit: &str| {
            config.check_environment(|name| (name == "HFI_UNIT").then(|| unit.into()))
        };
        assert!(check(&any, "0").is_ok() && check(&named, "1").is_ok());
        assert!(check(&named, "0").unwrap_err().to_string().contains("Unset HFI_UNIT"));
    }
}
