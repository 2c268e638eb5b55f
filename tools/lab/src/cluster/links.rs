//! Slow and broken links.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use super::{Cluster, SYSTEM_PATH, locked};
use crate::process::{STEP, check};

/// Room for every connection's TCP window, so that a shaper delays and seldom drops.
const QUEUE_BYTES: u64 = 16 << 20;

/// A link's speed, counted in Ethernet frames of up to 1514 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The sustained rate.
    pub bits_per_second: u64,
    /// What an idle link lets through at once. Keep it well under the bytes that are timed; but
    /// the smaller it is, the more rate a busy machine loses to late timers.
    pub burst_bytes: u64,
}

impl Rate {
    const UNLIMITED: Self = Self { bits_per_second: 100_000_000_000, burst_bytes: 16 << 20 };

    /// So many megabits a second, with a burst of 32 KiB.
    pub const fn mbit(megabits: u64) -> Self {
        Self { bits_per_second: megabits * 1_000_000, burst_bytes: 32 << 10 }
    }

    /// The TCP payload that this rate carries, in bytes a second: 1448 bytes of each full frame.
    pub fn tcp_bytes_per_second(self) -> f64 {
        self.bits_per_second as f64 / 8.0 * 1448.0 / 1514.0
    }

    fn tbf(self) -> String {
        format!(
            "tbf rate {}bit burst {} limit {QUEUE_BYTES}",
            self.bits_per_second, self.burst_bytes
        )
    }
}

/// The limits on what one host sends.
#[derive(Default)]
pub(super) struct Sending {
    total: Option<Rate>,
    toward: BTreeMap<Ipv4Addr, Rate>,
}

impl Sending {
    /// Lines for `tc -batch`: a bucket for the link, and under it one for each slow destination.
    fn rules(&self) -> String {
        let total = self.total.unwrap_or(Rate::UNLIMITED).tbf();
        let mut rules = format!("qdisc add dev eth0 root handle 1: {total}\n");
        if !self.toward.is_empty() {
            // What no filter matches passes through unshaped.
            rules += "qdisc add dev eth0 parent 1:1 handle 2: htb direct_qlen 10000\n";
        }
        for (class, (address, rate)) in (1..).zip(&self.toward) {
            let Rate { bits_per_second: bits, burst_bytes: burst } = rate;
            rules += &format!(
                "class add dev eth0 parent 2: classid 2:{class} \
                 htb rate {bits}bit burst {burst} cburst {burst} quantum 1514\n\
                 qdisc add dev eth0 parent 2:{class} bfifo limit {QUEUE_BYTES}\n\
                 filter add dev eth0 parent 2: protocol ip prio 1 \
                 u32 match ip dst {address}/32 flowid 2:{class}\n"
            );
        }
        rules
    }
}

impl Cluster {
    /// Limits a host's link in both directions.
    pub fn shape(&self, host: &str, rate: Rate) -> Result<()> {
        self.shape_sending(host, rate)?;
        self.shape_receiving(host, rate)
    }

    /// Limits all that a host sends.
    pub fn shape_sending(&self, host: &str, rate: Rate) -> Result<()> {
        self.reshape(host, |sending| sending.total = Some(rate))
    }

    /// Limits all that a host receives.
    pub fn shape_receiving(&self, host: &str, rate: Rate) -> Result<()> {
        self.on_switch(host, &format!("tc qdisc replace dev {host} root {}", rate.tbf()))
    }

    /// Limits what `from` sends to `to`, within any limit on either host's link.
    pub fn shape_pair(&self, from: &str, to: &str, rate: Rate) -> Result<()> {
        let address = self.address(to)?;
        self.reshape(from, |sending| {
            sending.toward.insert(address, rate);
        })
    }

    /// Moves hosts to a bridge of their own, with one uplink to the bridge of all others.
    pub fn add_leaf(&self, leaf: &str, hosts: &[&str], uplink: Rate) -> Result<()> {
        let add = format!(
            "ip link add {leaf} up type bridge && ip link add {leaf}-up type veth peer name {leaf}-down \
             && ip link set {leaf}-up master {leaf} up && ip link set {leaf}-down master switch up \
             && tc qdisc add dev {leaf}-up root {0} && tc qdisc add dev {leaf}-down root {0}",
            uplink.tbf()
        );
        let moves = hosts.iter().map(|host| format!(" && ip link set {host} master {leaf}"));
        self.on_switch(hosts[0], &(add + &moves.collect::<String>()))
    }

    /// Silently drops all of a host's traffic, ssh included. Its processes keep running.
    pub fn cut(&self, host: &str) -> Result<()> {
        self.on_switch(host, &format!("ip link set {host} nomaster"))
    }

    /// Undoes [`cut`](Self::cut).
    pub fn reconnect(&self, host: &str) -> Result<()> {
        self.on_switch(host, &format!("ip link set {host} master switch"))
    }

    /// Silently drops what `from` sends to `to`, for good. All other paths still work.
    pub fn cut_pair(&self, from: &str, to: &str) -> Result<()> {
        let rule = format!(
            "nft 'add table ip lab; add chain ip lab input {{ type filter hook input priority 0; }}; \
             add rule ip lab input ip saddr {} drop'",
            self.address(from)?
        );
        self.administer(to, &rule)
    }

    fn reshape(&self, host: &str, change: impl FnOnce(&mut Sending)) -> Result<()> {
        let mut sending = locked(&self.host(host)?.sending);
        change(&mut sending);
        let clear = "tc qdisc del dev eth0 root 2>/dev/null";
        self.administer(host, &format!("{clear}; tc -batch - <<END\n{}END", sending.rules()))
    }

    /// Runs a command that changes a host's port, which bears the host's name.
    fn on_switch(&self, host: &str, line: &str) -> Result<()> {
        self.host(host)?;
        let mut shell = self.switch.command("sh");
        let done = check(shell.args(["-c", line]).env("PATH", SYSTEM_PATH), STEP);
        done.map(drop).with_context(|| format!("cannot change the port of {host}"))
    }
}
