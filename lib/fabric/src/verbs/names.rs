//! The names of asynchronous events and of failed completions, and what to do about them.

use fabbench_sys::verbs::{ibv_event_type, ibv_wc_status};
use std::fmt;

/// By value, without the `IBV_EVENT_` prefix.
const EVENTS: [&str; 20] = [
    "CQ_ERR",
    "QP_FATAL",
    "QP_REQ_ERR",
    "QP_ACCESS_ERR",
    "COMM_EST",
    "SQ_DRAINED",
    "PATH_MIG",
    "PATH_MIG_ERR",
    "DEVICE_FATAL",
    "PORT_ACTIVE",
    "PORT_ERR",
    "LID_CHANGE",
    "PKEY_CHANGE",
    "SM_CHANGE",
    "SRQ_ERR",
    "SRQ_LIMIT_REACHED",
    "QP_LAST_WQE_REACHED",
    "CLIENT_REREGISTER",
    "GID_CHANGE",
    "WQ_FATAL",
];

/// Something that happened to an adapter, apart from any one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub kind: ibv_event_type,
    /// The port, if it happened to one.
    pub port: Option<u8>,
}

impl Event {
    pub(super) fn new(kind: ibv_event_type, element: i32) -> Self {
        let about_a_port = matches!(
            kind,
            ibv_event_type::IBV_EVENT_PORT_ACTIVE
                | ibv_event_type::IBV_EVENT_PORT_ERR
                | ibv_event_type::IBV_EVENT_LID_CHANGE
                | ibv_event_type::IBV_EVENT_PKEY_CHANGE
                | ibv_event_type::IBV_EVENT_SM_CHANGE
                | ibv_event_type::IBV_EVENT_CLIENT_REREGISTER
                | ibv_event_type::IBV_EVENT_GID_CHANGE
        );
        Self { kind, port: about_a_port.then_some(element as u8) }
    }

    /// If the event ends traffic, what it means and the next step.
    pub(super) fn failure(self) -> Option<(&'static str, &'static str)> {
        Some(match self.kind {
            ibv_event_type::IBV_EVENT_PORT_ERR => ("the port went down", LINK),
            ibv_event_type::IBV_EVENT_DEVICE_FATAL => ("the adapter failed", KERNEL_LOG),
            ibv_event_type::IBV_EVENT_CQ_ERR => ("a completion queue failed", KERNEL_LOG),
            ibv_event_type::IBV_EVENT_QP_FATAL | ibv_event_type::IBV_EVENT_SRQ_ERR => {
                ("a queue failed", KERNEL_LOG)
            }
            ibv_event_type::IBV_EVENT_QP_REQ_ERR => ("the peer sent an invalid request", PEER),
            ibv_event_type::IBV_EVENT_QP_ACCESS_ERR => ("the peer was refused access", KEYS),
            _ => return None,
        })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match EVENTS.get(self.kind.0 as usize) {
            Some(name) => write!(f, "IBV_EVENT_{name}")?,
            None => write!(f, "event {}", self.kind.0)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, " on port {port}"))
    }
}

const LINK: &str = "Check the cable, the switch port and the port's error counters";
const KERNEL_LOG: &str = "Look for the driver's messages in `dmesg`";
const PEER: &str =
    "The cause is at the other end: look at the peer's error, and at `dmesg` on its host";
const KEYS: &str = "Check that the memory is still registered or exposed, with this transport";
const PATH: &str =
    "Check that the peer is alive, and the path to it: links, MTU on switches, GID and partition";

/// By value: the name without its `IBV_WC_` prefix, the meaning and the next step.
const STATUSES: [(&str, &str, &str); 22] = [
    ("SUCCESS", "success", KERNEL_LOG),
    ("LOC_LEN_ERR", "a message was longer than its receive or the port's limit", PEER),
    ("LOC_QP_OP_ERR", "the adapter refused the request", KERNEL_LOG),
    ("LOC_EEC_OP_ERR", "local context error", KERNEL_LOG),
    ("LOC_PROT_ERR", "local protection error", KEYS),
    ("WR_FLUSH_ERR", "flushed, because the queue pair had failed", PEER),
    ("MW_BIND_ERR", "memory window error", KERNEL_LOG),
    ("BAD_RESP_ERR", "bad response", PEER),
    ("LOC_ACCESS_ERR", "local access error", KEYS),
    ("REM_INV_REQ_ERR", "the adapter that received the request found it invalid", PEER),
    ("REM_ACCESS_ERR", "the peer refused access", KEYS),
    ("REM_OP_ERR", "the peer's adapter could not complete it", PEER),
    ("RETRY_EXC_ERR", "transport retry counter exceeded", PATH),
    ("RNR_RETRY_EXC_ERR", "the peer posted no receive", PEER),
    ("LOC_RDD_VIOL_ERR", "local domain violation", KERNEL_LOG),
    ("REM_INV_RD_REQ_ERR", "invalid remote request", PEER),
    ("REM_ABORT_ERR", "the peer aborted it", PEER),
    ("INV_EECN_ERR", "invalid context number", KERNEL_LOG),
    ("INV_EEC_STATE_ERR", "invalid context state", KERNEL_LOG),
    ("FATAL_ERR", "fatal error", KERNEL_LOG),
    ("RESP_TIMEOUT_ERR", "no response in time", PATH),
    ("GENERAL_ERR", "general error", KERNEL_LOG),
];

/// A failed completion's status in words, and the next step.
pub(super) fn explain(status: ibv_wc_status) -> (String, &'static str) {
    match STATUSES.get(status.0 as usize) {
        Some((name, meaning, remedy)) => {
            (format!("IBV_WC_{name} (status {}: {meaning})", status.0), remedy)
        }
        None => (format!("status {}", status.0), KERNEL_LOG),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_follow_the_header_and_allow_for_newer_values() {
        let event = |kind| Event::new(kind, 2).to_string();
        assert_eq!(event(ibv_event_type::IBV_EVENT_PORT_ERR), "IBV_EVENT_PORT_ERR on port 2");
        assert_eq!(event(ibv_event_type::IBV_EVENT_WQ_FATAL), "IBV_EVENT_WQ_FATAL");
        assert_eq!(event(ibv_event_type(99)), "event 99");
        assert!(explain(ibv_wc_status::IBV_WC_RETRY_EXC_ERR).0.starts_with("IBV_WC_RETRY_EXC_ERR"));
        assert!(explain(ibv_wc_status::IBV_WC_GENERAL_ERR).0.starts_with("IBV_WC_GENERAL_ERR"));
        assert_eq!(explain(ibv_wc_status(99)).0, "status 99");
    }
}
