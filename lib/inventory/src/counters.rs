//! A port's error, retry and congestion counters.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use heck::ToSnakeCase;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;

/// What a counter's growth points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CounterClass {
    /// A bad link, or a transfer that failed.
    Error,
    /// Packets dropped. A healthy port drops a few, so only the rate tells.
    Discard,
    /// Packets sent again, or arriving twice or out of order.
    Retry,
    /// Waiting for the fabric. Some is normal at full load.
    Congestion,
}

/// The standard counters, with their widths in bits. They stick when full.
const STANDARD: [(&str, u32); 11] = [
    ("symbol_error", 16),
    ("link_error_recovery", 8),
    ("link_downed", 8),
    ("port_rcv_errors", 16),
    ("port_rcv_remote_physical_errors", 16),
    ("port_rcv_switch_relay_errors", 16),
    ("port_xmit_discards", 16),
    ("port_xmit_constraint_errors", 8),
    ("port_rcv_constraint_errors", 8),
    ("local_link_integrity_errors", 4),
    ("excessive_buffer_overrun_errors", 4),
];

/// Drivers name their own counters freely, so these go by how a word of the name starts. The first
/// match wins.
const WORD_STARTS: [(CounterClass, &str); 5] = [
    (CounterClass::Error, "exceeded"),
    (
        CounterClass::Retry,
        "retry retrans resend rnr dup seq_err seq_nak out_of_seq oos out_of_buffer timeout time_out",
    ),
    (CounterClass::Congestion, "xmit_wait tx_wait cnp ecn fecn becn slow_restart"),
    (CounterClass::Discard, "drop discard"),
    (CounterClass::Error, "err icrc link_down carrier_down"),
];

fn class_of(name: &str) -> Option<CounterClass> {
    let words = format!("_{}", name.to_snake_case());
    // Flushes follow from closing a queue pair that has receives posted, as every run does.
    // VL15 carries management packets, which healthy ports drop by design.
    if words.contains("_flush") || words.ends_with("_cqe_error") || name.starts_with("VL15") {
        return None;
    }
    let has_word =
        |start: &str| words.match_indices(start).any(|(at, _)| words[..at].ends_with('_'));
    WORD_STARTS.iter().find(|(_, starts)| starts.split(' ').any(has_word)).map(|(class, _)| *class)
}

fn is_saturated(name: &str, value: u64) -> bool {
    let bits = STANDARD.iter().find(|(known, _)| *known == name).map(|(_, bits)| *bits);
    [bits.unwrap_or(32), 32, 64].into_iter().any(|bits| value == u64::MAX >> (64 - bits))
}

fn carrier_losses(root: &Folder, port: &Folder) -> Option<u64> {
    let (interfaces, name) = (root.at("sys/class/net"), port.text("gid_attrs/ndevs/0")?);
    // A bond keeps its carrier while one member has a link.
    let links = interfaces.at(&name).text("bonding/slaves").unwrap_or(name);
    let counts =
        links.split(' ').map(|link| interfaces.at(link).parse::<u32>("carrier_down_count"));
    counts.map(|count| count.map(u64::from)).sum()
}

/// One reading of a port's error, retry and congestion counters, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters(pub BTreeMap<String, u64>);

/// A counter that grew, or may have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth {
    /// The counter's name in sysfs.
    pub name: String,
    /// What it points to.
    pub class: CounterClass,
    /// `None` if unknown: the counter was stuck at its maximum, was reset, or became unreadable.
    /// If it reached its maximum between the readings, this is a lower bound.
    pub by: Option<u64>,
}

impl Growth {
    /// `None` for a counter that tells of no trouble.
    pub fn of(name: &str, by: Option<u64>) -> Option<Self> {
        Some(Self { name: name.to_owned(), class: class_of(name)?, by })
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.by {
            Some(by) => write!(f, "{} +{by}", self.name),
            None => write!(f, "{} unknown (saturated or reset)", self.name),
        }
    }
}

impl Counters {
    /// Reads `counters/` and `hw_counters/`. The kernel caches the latter for about 10 ms.
    ///
    /// On Ethernet, `carrier_down_count` is added: how often the port's links went down since boot.
    pub fn read(root: &Path, device: &str, port: u8) -> Self {
        let root = Folder::new(root);
        let port = root.at(&format!("sys/class/infiniband/{device}/ports/{port}"));
        let losses = carrier_losses(&root, &port).map(|count| ("carrier_down_count".into(), count));
        let mut values = BTreeMap::from_iter(losses);
        for folder in [port.at("hw_counters"), port.at("counters")] {
            let wanted = folder.names().filter(|name| class_of(name).is_some());
            values.extend(wanted.filter_map(|name| folder.parse(&name).map(|value| (name, value))));
        }
        Self(values)
    }

    /// The bytes that a port has sent and received, with their headers. `None` if it does not
    /// count them, or a counter is stuck at its maximum.
    pub fn data_bytes(root: &Path, device: &str, port: u8) -> Option<u64> {
        let counters =
            Folder::new(root).at(&format!("sys/class/infiniband/{device}/ports/{port}/counters"));
        let words = |name| counters.parse(name).filter(|&words| !is_saturated(name, words));
        words("port_xmit_data")?.checked_add(words("port_rcv_data")?)?.checked_mul(4)
    }

    /// The counters that grew between two readings or whose growth is unknown; empty means clean.
    pub fn growth(before: &Self, after: &Self) -> Vec<Growth> {
        let grown = before.0.iter().filter_map(|(name, &old)| {
            let new = after.0.get(name).filter(|_| !is_saturated(name, old));
            let by = new.and_then(|new| new.checked_sub(old));
            Growth::of(name, by).filter(|_| by != Some(0))
        });
        grown.collect()
    }

    /// What has been counted since the counters were last reset; a saturated one is unknown.
    pub fn totals(&self) -> Vec<Growth> {
        let counted =
            self.0.iter().filter(|(_, value)| **value != 0).filter_map(|(name, &value)| {
                let by = (!is_saturated(name, value)).then_some(value);
                Growth::of(name, by)
            });
        counted.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::CounterClass::{Congestion, Discard, Error, Retry};
    use super::*;

    #[test]
    fn drivers_counters_are_classed_by_their_words() {
        let traffic = "ack_deferred sent_pkts rdma_sends lifespan rx_write_requests port_rcv_data \
                       resp_cqe_error req_cqe_flush_error iwInRdmaReads keep_alive_rcvd TxWords \
                       VL15_dropped";
        let retries = "duplicate_request rcvd_rnr_err completer_retry_err out_of_sequence dup_req \
                       local_ack_timeout_err roce_adp_retrans tcpRetransSegs RcTimeOut RcSeqNak \
                       oos_drop_count";
        let congestion = "port_xmit_wait np_ecn_marked_roce_packets cnpSent RxECNMrkd TxWaitVL0";
        let discards = "ip4InDiscards rx_roce_discards rx_drops PktDrop port_xmit_discards";
        let errors = "send_err rx_icrc_encapsulated req_transport_retries_exceeded \
                      retry_exceeded_err max_retry_exceeded carrier_down_count";
        for (names, class) in [
            (traffic, None),
            (retries, Some(Retry)),
            (congestion, Some(Congestion)),
            (discards, Some(Discard)),
            (errors, Some(Error)),
        ] {
            names.split(' ').for_each(|name| assert_eq!(class_of(name), class, "{name}"));
        }
        for (name, _) in STANDARD.iter().filter(|(name, _)| !name.ends_with("discards")) {
            assert_eq!(class_of(name), Some(Error), "{name}");
        }
    }
}
