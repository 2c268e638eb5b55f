//! The options of the `rc` and `ud` transports. The short help leaves them out.

use super::PerHost;
use fabbench_fabric::gpu::GpuRegistration;
use fabbench_fabric::verbs::Config;

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Verbs")]
pub struct Verbs {
    /// Path MTU: 256, 512, 1024, 2048 or 4096 [default: the smaller of the two ports']
    #[arg(long, value_name = "BYTES", hide_short_help = true)]
    mtu: Option<usize>,
    /// Local GID; per host as a=3,b=5 [default: the best that matches one of the peer's]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub gid_index: Vec<PerHost<u8>>,
    /// Partition key by value, such as 0x8001 [default: the first that both ports have]
    #[arg(long, value_name = "KEY", value_parser = parse_pkey, hide_short_help = true)]
    pkey: Option<u16>,
    /// Service level, 0 to 15
    #[arg(long, value_name = "N", hide_short_help = true)]
    service_level: Option<u8>,
    /// Traffic class; on RoCE v2, the IP header's DSCP and ECN byte
    #[arg(long, value_name = "N", hide_short_help = true)]
    traffic_class: Option<u8>,
    /// Flow label; on RoCE v2 it chooses among equal paths [default: another for each queue pair]
    #[arg(long, value_name = "N", hide_short_help = true)]
    flow_label: Option<u32>,
    /// Queue pairs between two ranks, which take messages in turn [default: 1]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub qps: Option<usize>,
    /// Give those queue pairs one shared receive queue
    #[arg(long, hide_short_help = true)]
    pub srq: bool,
    /// Slots in each send queue [default: all that a test has in flight]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub tx_depth: Option<usize>,
    /// Receives kept posted [default: enough that a sender never meets an empty queue]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub rx_depth: Option<usize>,
    /// Largest message to copy into its request [default: 220, or what the device grants]
    #[arg(long, value_name = "BYTES", hide_short_help = true)]
    inline: Option<u32>,
    /// Ask for a completion this often, and at the end of each window [default: 64]
    #[arg(long, value_name = "N", hide_short_help = true)]
    signal_every: Option<usize>,
    /// Reads and atomics in flight on a queue pair [default: what both devices allow]
    #[arg(long, value_name = "N", hide_short_help = true)]
    outstanding_reads: Option<u8>,
    /// Sleep on completion events in place of polling
    #[arg(long, hide_short_help = true)]
    pub events: bool,
    /// Connect through librdmacm, as iWARP always does
    #[arg(long, hide_short_help = true)]
    rdma_cm: bool,
    /// Put buffers on 2 MiB pages
    #[arg(long, hide_short_help = true)]
    huge_pages: bool,
    /// On-demand paging, in place of locked memory
    #[arg(long, hide_short_help = true)]
    odp: bool,
    /// Let PCIe reorder the adapter's writes even on Haswell and Broadwell Xeons [default: on all other CPUs]
    #[arg(long, hide_short_help = true)]
    pub relaxed_ordering: bool,
    /// Turn relaxed ordering off
    #[arg(long, conflicts_with = "relaxed_ordering", hide_short_help = true)]
    pub no_relaxed_ordering: bool,
    /// Post through ibv_post_send even on ConnectX and soft-RoCE, where ibv_wr_* is used
    #[arg(long, hide_short_help = true)]
    classic_posting: bool,
    /// How GPU memory is registered: dma-buf or peer-memory [default: the first that works]
    #[arg(long, value_name = "WAY", value_parser = parse_registration, hide_short_help = true)]
    pub gpu_registration: Option<GpuRegistration>,
}

impl Verbs {
    pub fn any_given(&self) -> bool {
        *self != Self::default()
    }

    /// The settings that all hosts share.
    pub fn config(&self) -> Config {
        Config {
            mtu: self.mtu,
            pkey: self.pkey,
            service_level: self.service_level,
            traffic_class: self.traffic_class,
            flow_label: self.flow_label,
            inline: self.inline,
            signal_every: self.signal_every,
            send_depth: self.tx_depth,
            receive_depth: self.rx_depth,
            outstanding_reads: self.outstanding_reads,
            queue_pairs: self.qps,
            shared_receive_queue: self.srq,
            events: self.events,
            rdma_cm: self.rdma_cm,
            huge_pages: self.huge_pages,
            on_demand_paging: self.odp,
            relaxed_ordering: self.relaxed_ordering,
            strict_ordering: self.no_relaxed_ordering,
            classic_posting: self.classic_posting,
            gpu_registration: self.gpu_registration,
            ..Config::default()
        }
    }
}

fn parse_registration(text: &str) -> Result<GpuRegistration, &'static str> {
    match &*text.to_lowercase().replace(['-', '_'], "") {
        "dmabuf" => Ok(GpuRegistration::DmaBuf),
        "peermemory" | "peermem" => Ok(GpuRegistration::PeerMemory),
        _ => Err("expected dma-buf or peer-memory"),
    }
}

/// Partition keys are always written in hexadecimal, with or without the prefix.
pub fn parse_pkey(text: &str) -> Result<u16, &'static str> {
    u16::from_str_radix(text.to_ascii_lowercase().trim_start_matches("0x"), 16)
        .map_err(|_| "expected up to four hexadecimal digits, such as 0x8001")
}
