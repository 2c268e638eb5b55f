//! libfabric, on reliable datagram endpoints: for EFA, Slingshot, Omni-Path and whatever else has
//! a provider.
//!
//! Most providers move data only while they are polled, even for a send that is complete. So a rank
//! that waits for its peer by other means must keep calling [`progress`].
//!
//! [`progress`]: crate::Transport::progress

mod choose;
mod completions;
mod endpoint;
mod explain;
mod info;
mod objects;
mod quirks;

pub use crate::tagged::{
    Environment, MatchedQueue, Message, Peer, Posted, Tagged, set_environment,
};
pub use choose::{Providers, Usable, providers};
pub use endpoint::{Address, Endpoint};
pub use explain::explain_output;
pub(crate) use quirks::adapter_of_domain;

use crate::Result;
use crate::gpu::GpuId;
use crate::mailbox::new_token;
use crate::tagged::environment;
use serde::{Deserialize, Serialize};

/// The libfabric transport.
pub type Ofi = Tagged<Endpoint>;

/// Settings for [`Ofi`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The provider, such as `verbs` or `tcp;ofi_rxm`. By default, the best that `FI_PROVIDER`
    /// allows, with those on sockets last.
    pub provider: Option<String>,
    /// The adapter or network interface. By default, the provider's first.
    pub domain: Option<String>,
    /// Whether all ranks share a host. If so, `shm` may be chosen, and sockets stay on loopback.
    pub one_host: bool,
    /// Fails rather than use a provider that runs on sockets.
    pub refuse_sockets: bool,
    /// Keeps jobs apart on Omni-Path's providers. Every rank needs the same one.
    pub job_key: Option<[u8; 16]>,
    /// The GPU whose memory the endpoint takes, besides the host's. The provider needs `FI_HMEM`.
    pub gpu: Option<GpuId>,
}

impl Config {
    /// Default settings with a fresh job key. Make them once for a run, and copy them to its ranks.
    pub fn new() -> Result<Self> {
        Ok(Self { job_key: Some(new_token()?), ..Self::default() })
    }

    /// What the process of the `local_rank`th of a host's `local_ranks` ranks should start with,
    /// in a job of `ranks`.
    pub fn environment(&self, local_rank: usize, local_ranks: usize, ranks: usize) -> Environment {
        let mut variables = environment::for_any_rank(local_rank, local_ranks);
        // libfabric may link the first PSM, which would take over signals and write files on a crash.
        variables.push(("IPATH_NO_BACKTRACE".into(), "1".into()));
        // Providers size their queues by this, and the default is more than some devices allow.
        variables.push(("FI_UNIVERSE_SIZE".into(), ranks.to_string()));
        variables.extend(self.domain.as_deref().and_then(quirks::opx_selection));
        if let Some(key) = self.job_key {
            let hex = format!("{:032x}", u128::from_be_bytes(key));
            let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
            let names = ["FI_PSM2_UUID", "FI_PSM3_UUID", "FI_OPX_UUID"];
            variables.extend(names.map(|name| (name.into(), uuid.clone())));
        }
        variables
    }
}

/// The starts of the paths that this process leaves behind if it is killed while connecting.
pub fn leftover_prefixes() -> Vec<String> {
    let mut prefixes = crate::psm2::leftover_prefixes();
    let (process, user) = (std::process::id(), rustix::process::getuid().as_raw());
    prefixes.push(format!("/dev/shm/{process}:{user}:"));
    prefixes
}
