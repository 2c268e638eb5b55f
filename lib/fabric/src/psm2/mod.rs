//! Omni-Path, through libpsm2.
//!
//! [`Library`] and [`Endpoint`] wrap the library, and [`Psm2`] is the transport on top. Each rank
//! needs a process of its own, started with [`Config::environment`]. The library may abort that
//! process, and blocks in a send while a stopped peer's queue is full, so watch it from another.

mod endpoint;
pub(crate) mod environment;
mod explain;
mod hardware;
mod library;
pub(crate) mod tagged;

pub use endpoint::{Endpoint, Statistics};
pub use environment::{Environment, set_environment};
pub use explain::explain_last_words;
pub use hardware::Hardware;
pub use library::Library;
pub(crate) use library::text;
pub use tagged::{MatchedQueue, Message, Peer, Posted, Tagged};

use crate::mailbox::new_token;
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

    /// Left to its default, the library would measure another path than the one asked for.
    fn check_environment(&self) -> Result<()> {
        if self.devices == Devices::Both || std::env::var_os("PSM2_DEVICES").is_some() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidInput, "PSM2_DEVICES is not set")
            .advise("Start the process with the variables of `Config::environment`"))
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
