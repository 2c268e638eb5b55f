//! The settings of both verbs transports.

use super::handle::{invalid, unsupported};
use crate::Result;
use crate::gpu::{GpuId, GpuRegistration};
use serde::{Deserialize, Serialize};

/// Settings for [`RcTransport`](super::RcTransport) and [`UdTransport`](super::UdTransport).
///
/// What is left out is chosen for the device's peak. What the device lacks is refused by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The adapter's name. By default, for each peer the best that reaches it.
    pub device: Option<String>,
    /// The port's number, from 1.
    pub port: Option<u8>,
    /// Prefers the nth of the best ports that work, counting round. Give the ranks of a host
    /// different numbers to spread them over its rails.
    pub rail: Option<usize>,
    /// Gives ports 0.3 s to answer, and not half of the mailbox's patience. Both ends must set it.
    pub brief_discovery: bool,
    /// The path MTU in bytes. By default the smaller of the two ports'.
    pub mtu: Option<usize>,
    /// The local GID's index. By default the best that matches one of the peer's.
    pub gid_index: Option<u8>,
    /// The partition key, by value. By default the first that the two ports share.
    pub pkey: Option<u16>,
    /// The service level, 0 to 15.
    pub service_level: Option<u8>,
    /// The traffic class, which on RoCE v2 is the IP header's DSCP and ECN byte.
    pub traffic_class: Option<u8>,
    /// The flow label. On RoCE v2 it sets the UDP source port, by which switches choose among equal
    /// paths. By default each queue pair has another.
    pub flow_label: Option<u32>,
    /// The most requests in one call of the provider. By default 64.
    pub batch: Option<usize>,
    /// Messages up to this size are copied into the request. By default 220, or less
    /// where the device or its vendor has a lower limit.
    pub inline: Option<u32>,
    /// A burst asks for a completion this often, and at its end. By default about 64.
    pub signal_every: Option<usize>,
    /// The messages that the caller keeps in flight on a link, each way. The default depths of the
    /// queues grow to hold them, as far as the device allows.
    pub in_flight: Option<usize>,
    /// The slots of each send queue. By default 128, or fewer if the links are very many.
    pub send_depth: Option<usize>,
    /// How many of a link's waiting receives are always with the adapter, so that the peer may
    /// send that far ahead. By default 512, or fewer if the links are very many.
    pub receive_depth: Option<usize>,
    /// The most reads and atomics in flight on a queue pair. By default what both devices allow.
    pub outstanding_reads: Option<u8>,
    /// The queue pairs of each link, which take its messages in turn. By default 1.
    pub queue_pairs: Option<usize>,
    /// Gives the queue pairs of each link one receive queue.
    pub shared_receive_queue: bool,
    /// Makes a poll that finds nothing sleep until a completion event, for at most a millisecond.
    pub events: bool,
    /// Connects through librdmacm, as iWARP always does.
    pub rdma_cm: bool,
    /// Holds each message back until the peer reports a receive for it, and follows a write with an
    /// empty message in place of immediate data. iWARP always needs both.
    pub credits: bool,
    /// Allocates buffers on 2 MiB pages.
    pub huge_pages: bool,
    /// Lets the adapter fault pages in, in place of locking them.
    pub on_demand_paging: bool,
    /// Lets PCIe reorder the adapter's writes even behind the old Intel bridges that are slow with
    /// it. Everywhere else it is on by default.
    pub relaxed_ordering: bool,
    /// Turns relaxed ordering off.
    pub strict_ordering: bool,
    /// Posts through `ibv_post_send` even on ConnectX and soft-RoCE, where `ibv_wr_*` is used.
    pub classic_posting: bool,
    /// The GPU whose memory the transport takes, besides the host's. Then nothing is sent inline.
    pub gpu: Option<GpuId>,
    /// How that memory is registered. By default by dma-buf, else by peer memory.
    pub gpu_registration: Option<GpuRegistration>,
}

impl Config {
    /// Refuses what no device could do.
    pub fn check(&self) -> Result<()> {
        if let Some(mtu) = self.mtu.filter(|mtu| ![256, 512, 1024, 2048, 4096].contains(mtu)) {
            return Err(invalid(format_args!("{mtu} is not an RDMA MTU"))
                .advise("Use 256, 512, 1024, 2048 or 4096"));
        }
        let depth = self.send_depth.unwrap_or(super::slots::MAX_DEPTH);
        for (name, value, range) in [
            ("service level", self.service_level.map(usize::from), 0..=15),
            ("flow label", self.flow_label.map(|label| label as usize), 1..=0xf_ffff),
            ("number of outstanding reads", self.outstanding_reads.map(usize::from), 1..=255),
            ("number of queue pairs", self.queue_pairs, 1..=16384),
            ("send depth", self.send_depth, 1..=super::slots::MAX_DEPTH),
            ("receive depth", self.receive_depth, 1..=super::slots::MAX_DEPTH),
            ("batch", self.batch, 1..=depth),
            ("signalling interval", self.signal_every, 1..=depth),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(invalid(format_args!("the {name} cannot be {value}"))
                    .advise(format_args!("Use {} to {}", range.start(), range.end())));
            }
        }
        if self.gpu.is_some() {
            self.check_for_gpu()?;
        }
        let both = self.relaxed_ordering && self.strict_ordering;
        refuse_any("relaxed ordering", &[("strict ordering", both)])
    }

    /// Refuses what cannot be done with a GPU's memory.
    pub fn check_for_gpu(&self) -> Result<()> {
        refuse_any(
            "GPU memory",
            &[
                ("inline data", self.inline > Some(0)),
                ("huge pages", self.huge_pages),
                ("on-demand paging", self.on_demand_paging),
            ],
        )
    }

    /// The variables that a process should start with, if each of its transports stays on one
    /// thread, as the types ensure, and it uses libibverbs in no other way.
    pub fn environment() -> Vec<(String, String)> {
        // Removes the lock from every post and poll on ConnectX.
        vec![("MLX5_SINGLE_THREADED".into(), "1".into())]
    }

    /// Refuses, besides, what datagrams cannot do.
    pub fn check_for_datagrams(&self) -> Result<()> {
        self.check()?;
        refuse_any(
            "UD",
            &[
                ("outstanding reads", self.outstanding_reads.is_some()),
                ("several queue pairs", self.queue_pairs.is_some_and(|count| count > 1)),
                ("a shared receive queue", self.shared_receive_queue),
                ("rdma_cm", self.rdma_cm),
                ("receive credits", self.credits),
                ("GPU memory", self.gpu.is_some()),
            ],
        )
    }

    /// Refuses what rdma_cm takes from the route.
    pub(super) fn check_for_rdma_cm(&self) -> Result<()> {
        refuse_any(
            "rdma_cm",
            &[
                ("a GID index", self.gid_index.is_some()),
                ("a partition key", self.pkey.is_some()),
                ("a service level", self.service_level.is_some()),
                ("a flow label", self.flow_label.is_some()),
            ],
        )
    }
}

/// Fails for the first option that is set.
pub(super) fn refuse_any(what: &str, options: &[(&str, bool)]) -> Result<()> {
    options.iter().find(|(_, set)| *set).map_or(Ok(()), |(name, _)| {
        Err(unsupported(format_args!("{what} cannot be used with {name}"))
            .advise("Leave one of them out"))
    })
}
