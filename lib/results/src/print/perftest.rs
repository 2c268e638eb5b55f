//! perftest's layout and its `--out_json` file. Scripts read rows by field, and some by column.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Layout, footer};
use crate::formulas::MB_S_PER_GBIT_S;
use crate::text::{join, printable};
use crate::{Row, RunInfo, SampleKind};

const RULE_WIDTH: usize = 87;
const MB_PER_MIB: f64 = 1.048_576;

/// The choices of a perftest command line that change what is printed. A run keeps them in its
/// plan, under `perftest`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PerftestStyle {
    /// Gb/s in place of MiB/s.
    pub gbits: bool,
    /// The run was for a duration, so a latency row holds only the mean and the rate.
    pub timed: bool,
    /// The one figure to print, with no heading.
    pub only: Option<PerftestFigure>,
}

/// The values of perftest's `--output`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum PerftestFigure {
    /// The average bandwidth
    Bandwidth,
    /// Millions of messages a second
    MessageRate,
    /// The mean latency
    Latency,
}

/// Prints as perftest does.
#[derive(Default)]
pub struct Perftest {
    style: PerftestStyle,
    version: String,
    /// What the first rank's link runs on.
    settings: Value,
    mtu: Option<u32>,
    in_table: bool,
}

/// One field of a row.
struct Field {
    json_name: &'static str,
    /// What perftest prints before it.
    gap: &'static str,
    width: usize,
    text: String,
}

impl Layout for Perftest {
    fn begin(&mut self, _: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        *self = Self::new(info);
        Ok(())
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()> {
        if let Some(only) = self.style.only {
            let value = match only {
                PerftestFigure::Bandwidth => self.bandwidth(row.bandwidth_mb_s),
                PerftestFigure::MessageRate => row.messages_per_s.unwrap_or(f64::NAN) / 1e6,
                PerftestFigure::Latency => row.mean_us.unwrap_or(f64::NAN),
            };
            return writeln!(out, "{value:.6}");
        }
        if new_block {
            rule(out)?;
            writeln!(out, "{:20}{}", "", printable(&title(row)))?;
            for (name, value) in self.facts(row) {
                let unit = if matches!(name, "Mtu" | "Max inline data") { "[B]" } else { "" };
                writeln!(out, " {name:16}: {}{unit}", printable(&plain(&value)))?;
            }
            rule(out)?;
            writeln!(out, "{}", self.heading(row))?;
            self.in_table = true;
        }
        for Field { gap, width, text, .. } in self.fields(row) {
            write!(out, "{gap}{text:width$}")?;
        }
        writeln!(out)
    }

    fn end(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        match info.outcome() {
            _ if !self.in_table => Ok(()),
            Ok(()) => rule(out),
            Err(_) => footer(out, info),
        }
    }
}

impl Perftest {
    /// For the rows of this run.
    pub fn new(info: &RunInfo) -> Self {
        let host = info.hosts.first();
        let rank = host.and_then(|host| host.ranks.first());
        Self {
            style: PerftestStyle::deserialize(&info.plan["perftest"]).unwrap_or_default(),
            version: join([&info.tool, &info.tool_version], " "),
            settings: rank.map(|rank| rank["transport"].clone()).unwrap_or_default(),
            mtu: host.and_then(|host| host.mtu),
            in_table: false,
        }
    }

    /// The file of `--out_json`, which holds one row. Each value has a line, for `grep`.
    pub fn json(&self, row: &Row) -> String {
        let facts =
            [("test", json!(title(row).replace(' ', "_")))].into_iter().chain(self.facts(row));
        let facts = facts.map(|(name, value)| {
            format!("\"{}\": {value}", name.replace('*', "").replace([' ', '-'], "_"))
        });
        let results = self.fields(row).into_iter().map(|Field { json_name, text, .. }| {
            format!("\"{json_name}\": {}", if text == "NaN" { "null" } else { &text })
        });
        let (facts, results) = (join(facts, ",\n"), join(results, ",\n"));
        format!("{{\n\"test_info\": {{\n{facts}\n}},\n\"results\": {{\n{results}\n}}\n}}\n")
    }

    /// Under perftest's names, those that are known.
    fn facts(&self, row: &Row) -> Vec<(&'static str, Value)> {
        let setting = |name: &str| self.settings[name].as_str();
        let number = |name| {
            json!(setting(name).and_then(|text| text.split(' ').next()?.parse::<u64>().ok()))
        };
        let switch =
            |name, on| json!(setting(name).map(|text| if text == on { "ON" } else { "OFF" }));
        let network = |of: fn(&str) -> &str| json!(setting("network").map(of));
        let fetches = matches!(&*row.op, "read" | "fetch-add" | "cmp-swap");
        let mut facts = vec![
            ("Measured by", json!(self.version)),
            ("Hosts", json!(join([&row.src, &row.dst], " -> "))),
            ("Device", json!(row.device.split([':', ' ']).next())),
            ("Number of qps", number("queue_pairs")),
            ("Transport type", network(|name| if name == "iWARP" { "IW" } else { "IB" })),
            ("Connection type", json!(row.transport.to_uppercase())),
            ("Using SRQ", switch("shared_receive_queue", "true")),
            ("PCIe relax order", switch("relaxed_ordering", "true")),
            ("ibv_wr* API", switch("posting", "ibv_wr")),
            ("TX depth", if row.is_stream() { number("send_depth") } else { json!(1) }),
            ("Mtu", json!(self.mtu)),
            ("Link type", network(|name| if name == "InfiniBand" { "IB" } else { "Ethernet" })),
            ("GID index", number("gid")),
            if fetches {
                ("Outstand reads", number("outstanding_reads"))
            } else {
                ("Max inline data", number("inline"))
            },
            (
                "cuda device",
                json!(setting("gpu").and_then(|id| id.strip_prefix("cuda:")?.parse::<u64>().ok())),
            ),
            ("rdma_cm QPs", switch("rdma_cm", "true")),
        ];
        facts.retain(|(_, value)| !value.is_null() && value != "");
        facts
    }

    fn heading(&self, row: &Row) -> String {
        let unit = if self.style.gbits { "Gb/sec" } else { "MiB/sec" };
        match () {
            () if row.is_stream() => format!(
                " #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]"
            ),
            () if self.style.timed => {
                " #bytes        #iterations       t_avg[usec]    tps average".into()
            }
            () => " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    \
                   t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] "
                .into(),
        }
    }

    fn bandwidth(&self, mb_s: Option<f64>) -> f64 {
        mb_s.unwrap_or(f64::NAN) / if self.style.gbits { MB_S_PER_GBIT_S } else { MB_PER_MIB }
    }

    fn fields(&self, row: &Row) -> Vec<Field> {
        let field = |json_name, gap, width, text| Field { json_name, gap, width, text };
        let number = |name, gap, value: Option<f64>, decimals: usize| {
            field(name, gap, 7, format!("{:.decimals$}", value.unwrap_or(f64::NAN)))
        };
        // Our samples are windows. A log's are messages already.
        let window = row.window.filter(|_| row.tool != "perftest").unwrap_or(1);
        let messages = row.samples.unwrap_or(0).saturating_mul(window);
        let count = |gap, width| field("n_iterations", gap, width, messages.to_string());
        let mut fields = vec![field("MsgSize", " ", 7, row.size_bytes.to_string())];
        if row.is_stream() {
            let [peak, average] = [row.peak_mb_s.or(row.bandwidth_mb_s), row.bandwidth_mb_s]
                .map(|mb_s| self.bandwidth(mb_s));
            let decimals = if self.style.gbits && average < 0.1 { 6 } else { 2 };
            fields.extend([
                count("    ", 10),
                number("BW_peak", "       ", Some(peak), decimals),
                number("BW_average", "            ", Some(average), decimals),
                number("MsgRate", "\t\t     ", row.messages_per_s.map(|rate| rate / 1e6), 6),
            ]);
        } else if self.style.timed {
            let ways = if row.sample == Some(SampleKind::HalfRoundTrip) { 2.0 } else { 1.0 };
            fields.extend([
                count("       ", 0),
                number("t_avg", "            ", row.mean_us, 2),
                number("tps_average", "        ", row.mean_us.map(|us| 1e6 / (ways * us)), 2),
            ]);
        } else {
            // With too few samples for a percentile, the longest is its upper bound.
            fields.extend([
                count(" ", 0),
                number("t_min", "          ", row.min_us, 2),
                number("t_max", "        ", row.max_us, 2),
                number("t_typical", "      ", row.p50_us, 2),
                number("t_avg", "  \t       ", row.mean_us, 2),
                number("t_stdev", "     \t", row.stdev_us, 2),
                number("percentile_99", "\t\t", row.p99_us.or(row.max_us), 2),
                number("percentile_99.9", " \t\t", row.p999_us.or(row.max_us), 2),
            ]);
        }
        fields
    }
}

fn title(row: &Row) -> String {
    let operation = match &*row.op {
        "write" => "RDMA_Write",
        "write-imm" => "RDMA_Write_imm",
        "read" => "RDMA_Read",
        "fetch-add" => "Atomic FETCH_AND_ADD",
        "cmp-swap" => "Atomic CMP_AND_SWAP",
        _ => "Send",
    };
    let kind = if row.is_stream() { "BW" } else { "Latency" };
    match row.common_test() {
        "bw" | "latency" => format!("{operation} {kind} Test"),
        "bibw" => format!("{operation} Bidirectional BW Test"),
        // perftest has no such test, so it must not pass for one.
        other => format!("{other} {kind} Test"),
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn rule(out: &mut Vec<u8>) -> io::Result<()> {
    writeln!(out, "{}", "-".repeat(RULE_WIDTH))
}
