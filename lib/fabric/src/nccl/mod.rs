//! The site's NCCL, with one rank for each GPU.
//!
//! [`Collectives`] hands a collective on a GPU's buffer to the library. Whatever else the ranks tell
//! each other, such as a barrier or their times, goes through host memory and TCP.

mod collectives;
mod communicator;

pub use collectives::Collectives;
pub use communicator::is_waiting_for_peers;

use crate::gpu::{Gpu, GpuId};
use crate::tagged::environment;
use crate::tcp::{self, Tcp};
use crate::{
    Buffer, Burst, Description, Error, ErrorKind, GpuBuffer, Lent, Mailbox, Messaging, Received,
    Result, Sent, Transport,
};
use communicator::Communicator;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;

/// The setting in which a [`Description`] says what NCCL has between hosts: `rdma` or `sockets`.
pub const NETWORK: &str = "nccl_network";

/// Settings for [`Nccl`]. NCCL's own come from its `NCCL_*` variables.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// This rank's GPU, which no other rank may have.
    pub gpu: Option<GpuId>,
    /// How many ranks the job has. All of them take part.
    pub ranks: usize,
    /// For the links beside NCCL.
    pub control: tcp::Config,
}

/// A communicator of all ranks, and TCP links to some.
pub struct Nccl {
    communicator: Communicator,
    control: Tcp,
    gpu: Gpu,
}

impl Transport for Nccl {
    type Config = Config;

    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let no_gpu = || Error::new(ErrorKind::InvalidInput, "NCCL needs a GPU for each rank");
        let library = communicator::Library::load()?;
        let control = Tcp::connect(&config.control, mailbox, peers)?;
        let id = library.share_id(mailbox, config.ranks)?;
        let gpu = Gpu::open(config.gpu.ok_or_else(no_gpu)?)?;
        let communicator = Communicator::join(library, &gpu, id, (mailbox.rank(), config.ranks))?;
        Ok(Self { communicator, control, gpu })
    }

    fn describe(&self) -> Description {
        let (version, network) = (self.communicator.version(), network());
        let mut description = Description {
            max_message: usize::MAX,
            settings: environment::recorded(&["NCCL_"]),
            notes: vec![format!("NCCL is version {version}.")],
            ..Description::default()
        };
        description.settings.extend([("nccl".into(), version), (NETWORK.into(), network.into())]);
        self.gpu.record(&mut description);
        description
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.control.register(buffer)
    }

    fn gpu(&self) -> Option<&Gpu> {
        Some(&self.gpu)
    }

    /// NCCL takes any memory of its GPU.
    fn register_gpu(&mut self, _: &mut GpuBuffer) -> Result<()> {
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        self.control.progress()
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.control.poll_sent(sent)
    }
}

// SAFETY: every post is one of TCP's, which refuses a GPU's memory.
unsafe impl Messaging for Nccl {
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        self.control.send(link, buffer, burst)
    }

    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        self.control.recv(link, buffer, burst)
    }

    fn poll_received(&mut self, received: Received) -> Result<bool> {
        self.control.poll_received(received)
    }
}

/// No call tells which network NCCL chose. But it keeps open the adapters that it may use, and
/// sockets are all that it has without them.
fn network() -> &'static str {
    let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let class = fabbench_inventory::default_root().join("sys/class");
    let nodes =
        ["infiniband_verbs", "cxi_user"].into_iter().flat_map(|name| entries(class.join(name)));
    let numbers = nodes.filter_map(|node| std::fs::read_to_string(node.path().join("dev")).ok());
    let adapters = Vec::from_iter(numbers.map(|number| number.trim().to_owned()));
    let is_adapter = |file: std::fs::Metadata| {
        adapters.contains(&format!("{}:{}", libc::major(file.rdev()), libc::minor(file.rdev())))
    };
    let has_adapter =
        entries("/proc/self/fd".into()).any(|file| file.path().metadata().is_ok_and(is_adapter));
    let is_told = std::env::var("NCCL_NET").is_ok_and(|name| name.eq_ignore_ascii_case("socket"));
    if has_adapter && !is_told { "rdma" } else { "sockets" }
}
