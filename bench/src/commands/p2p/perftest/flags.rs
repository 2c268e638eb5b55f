//! perftest's flags, read as its `getopt_long` reads them.

use crate::catalog::{Op, Test};
use crate::cli::parse_size;
use fabbench_results::PerftestFigure;
use std::path::PathBuf;

const NO_EFFECT: &str = "Accepted, with no effect";

#[derive(Debug, clap::Parser)]
#[command(
    about = "Runs a command line of perftest's, and starts the other end itself",
    after_help = "The long options of `fabbench p2p` may be added.",
    version,
    infer_long_args = true,
    args_override_self = true,
    max_term_width = 100,
    rename_all = "snake_case"
)]
pub struct Flags {
    /// The other host, reached through ssh or Slurm
    pub host: Option<String>,
    /// The adapter, on both hosts
    #[arg(short = 'd', long = "ib-dev", value_name = "DEVICE")]
    pub ib_dev: Option<String>,
    /// Its port [default with -d: 1]
    #[arg(short = 'i', long = "ib-port", value_name = "N", value_parser = from(1, 255))]
    pub ib_port: Option<u64>,
    /// Message size [default: 65536 for bandwidth, 2 for latency]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    pub size: Option<u64>,
    /// All sizes from 2 B to 8 MiB
    #[arg(short, long)]
    pub all: bool,
    /// Messages on each queue pair [default: 1000; 5000 for ib_write_bw]
    #[arg(short = 'n', long, value_name = "N", value_parser = from(1, 1 << 32))]
    pub iters: Option<u64>,
    /// Measure for this many seconds instead
    #[arg(short = 'D', long, value_name = "SECONDS")]
    pub duration: Option<String>,
    /// Print a row every -D seconds [default: 5], until Ctrl-C
    #[arg(long)]
    pub run_infinitely: bool,
    /// Both directions at once
    #[arg(short, long)]
    pub bidirectional: bool,
    /// The other host sends
    #[arg(long)]
    pub reversed: bool,
    /// Queue pairs
    #[arg(short, long, value_name = "N", value_parser = from(1, 16384))]
    pub qp: Option<u64>,
    /// RC or UD
    #[arg(short, long, value_name = "TYPE")]
    pub connection: Option<String>,
    /// Messages in flight on each queue pair
    #[arg(short, long = "tx-depth", value_name = "N", default_value_t = 128, value_parser = from(1, 1 << 15))]
    pub tx_depth: u64,
    /// Receives kept posted
    #[arg(short, long = "rx-depth", value_name = "N", value_parser = from(1, 1 << 15))]
    pub rx_depth: Option<u64>,
    /// Requests in one post
    #[arg(short = 'l', long, value_name = "N", value_parser = from(1, 1 << 15))]
    pub post_list: Option<u64>,
    /// Ask for a completion this often
    #[arg(short = 'Q', long = "cq-mod", value_name = "N", value_parser = from(1, 1 << 15))]
    pub cq_mod: Option<u64>,
    /// Largest message to send inline
    #[arg(short = 'I', long, value_name = "BYTES", value_parser = from(0, 1 << 16))]
    pub inline_size: Option<u64>,
    /// Reads and atomics in flight on each queue pair
    #[arg(short, long, value_name = "N", value_parser = from(1, 255))]
    pub outs: Option<u64>,
    /// Path MTU
    #[arg(short, long, value_name = "BYTES", value_parser = from(256, 4096))]
    pub mtu: Option<u64>,
    /// GID index, on both hosts
    #[arg(short = 'x', long = "gid-index", value_name = "N")]
    pub gid_index: Option<String>,
    /// Service level
    #[arg(short = 'S', long, value_name = "N", value_parser = from(0, 15))]
    pub sl: Option<u64>,
    /// Traffic class
    #[arg(long, value_name = "N", value_parser = from(0, 255))]
    pub tclass: Option<u64>,
    /// Type of service, with -R
    #[arg(short = 'T', long, value_name = "N", value_parser = from(0, 255))]
    pub tos: Option<u64>,
    /// Connect through librdmacm
    #[arg(short = 'R', long)]
    pub rdma_cm: bool,
    /// Sleep on completion events
    #[arg(short, long)]
    pub events: bool,
    /// The operation of ib_atomic_bw and ib_atomic_lat
    #[arg(short = 'A', long, value_name = "TYPE", value_parser = ["FETCH_AND_ADD", "CMP_AND_SWAP"])]
    pub atomic_type: Option<String>,
    /// Use the memory of this GPU, on both hosts
    #[arg(long, value_name = "N", value_parser = from(0, 1023))]
    pub use_cuda: Option<u64>,
    /// Register it as a dma-buf, and not through nvidia-peermem
    #[arg(long, requires = "use_cuda")]
    pub use_cuda_dmabuf: bool,
    /// Writes carry immediate data
    #[arg(long)]
    pub write_with_imm: bool,
    /// Use a shared receive queue
    #[arg(long = "use-srq")]
    pub use_srq: bool,
    /// Put buffers on huge pages
    #[arg(long)]
    pub use_hugepages: bool,
    /// Post through ibv_post_send
    #[arg(long)]
    pub use_old_post_send: bool,
    /// Turn PCIe relaxed ordering off
    #[arg(long)]
    pub disable_pcie_relaxed: bool,
    /// Print Gb/s in place of MiB/s
    #[arg(long)]
    pub report_gbits: bool,
    /// Print only this figure
    #[arg(long, value_enum, value_name = "FIGURE")]
    pub output: Option<PerftestFigure>,
    /// Also write the last row to perftest_out.json
    #[arg(long)]
    pub out_json: bool,
    /// Another name for that file
    #[arg(long, value_name = "FILE")]
    pub out_json_file: Option<PathBuf>,

    /// No server listens
    #[arg(short, long, value_name = "N", help_heading = NO_EFFECT)]
    port: Option<String>,
    /// The clock does not depend on the CPU's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = NO_EFFECT)]
    cpu_freq: bool,
    /// The peak costs nothing
    #[arg(short = 'N', long = "noPeak", help_heading = NO_EFFECT)]
    no_peak: bool,
    /// There always is a warm-up
    #[arg(long, help_heading = NO_EFFECT)]
    perform_warm_up: bool,
    /// The whole duration is measured, after the warm-up
    #[arg(short = 'f', long, value_name = "SECONDS", help_heading = NO_EFFECT)]
    margin: Option<String>,
    /// Addresses travel over the launcher's connection
    #[arg(short = 'z', long, help_heading = NO_EFFECT)]
    comm_rdma_cm: bool,
    /// Both ends are the same version
    #[arg(long, help_heading = NO_EFFECT)]
    dont_xchg_versions: bool,
}

impl Flags {
    pub fn is_datagram(&self) -> bool {
        self.connection.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("UD"))
    }

    pub fn has_receives(&self, test: Test) -> bool {
        test.op == Some(Op::Send) || self.write_with_imm
    }
}

/// Flags that are refused, with what to do instead: (long, short, advice).
pub const REFUSED: &[(&str, Option<char>, &str)] = &[
    ("pkey_index", None, "Name the key by its value, with --pkey"),
    ("cpu_util", None, "Add --format table for the ranks' CPU use"),
    ("report-counters", Some('W'), "Add --format table for the counters that grew"),
    ("report-histogram", Some('H'), "Add --out DIR, which saves latency.hlog"),
    ("report-unsorted", Some('U'), "Add --out DIR, which saves latency.hlog"),
    ("report-both", None, "Measure each direction, with and without --reversed"),
    ("limit_bw", Some('w'), "Put the limit in a file for --spec"),
    ("latency_gap", None, "Use `fabbench p2p --test paced-latency --rate N`"),
    ("dualport", Some('O'), "Run one command for each port"),
];

/// A whole number as C's `strtol` reads it: also `0x60`, and octal after a zero.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, radix) = match text.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (&*text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits, radix).ok()
}

fn from(least: u64, most: u64) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| {
        let valid = number(text).filter(|value| (least..=most).contains(value));
        valid.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
    }
}

fn size(text: &str) -> Result<u64, String> {
    number(text).map_or_else(|| parse_size(text).map(|bytes| bytes as u64), Ok)
}
