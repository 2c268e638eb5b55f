//! The verbs wrappers and transports, on the adapter model and on soft-RoCE.

mod discovery;
mod examples;
mod faults;
mod gpu;
mod lab;
mod model;
mod wrappers;

use fabbench_fabric::verbs::{Config, RcTransport, UdTransport};
use fabbench_fabric::{Mailbox, Result, ThreadMailbox, Transport, conformance, exchange};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(60);

fn deadline() -> Instant {
    Instant::now() + TIMEOUT
}

fn config(json: &str) -> Config {
    serde_json::from_str(&format!("{{{json}}}")).unwrap()
}

/// Settings that take different ways through the code, on any device.
const RC_OPTIONS: [&str; 7] = [
    r#""batch": 1, "signal_every": 1, "inline": 0, "mtu": 256, "classic_posting": true"#,
    r#""batch": 5, "signal_every": 7, "send_depth": 9, "outstanding_reads": 1, "classic_posting": true"#,
    r#""queue_pairs": 3, "gid_index": 0, "traffic_class": 8, "service_level": 1, "pkey": 32767"#,
    r#""shared_receive_queue": true, "events": true, "relaxed_ordering": true"#,
    r#""shared_receive_queue": true, "queue_pairs": 2"#,
    r#""credits": true, "receive_depth": 8"#,
    r#""credits": true, "queue_pairs": 2, "send_depth": 3"#,
];
const UD_OPTIONS: [&str; 2] = [
    r#""batch": 1, "send_depth": 2, "inline": 0, "receive_depth": 17, "classic_posting": true"#,
    r#""events": true, "gid_index": 0, "mtu": 512"#,
];

fn rc_conforms(config: &Config) {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        conformance::messaging::<RcTransport>(config, mailbox)
            .and_then(|_| conformance::rma::<RcTransport>(config, mailbox))
            .unwrap_or_else(|error| panic!("{error}, with {config:?}"))
    });
}

fn ud_conforms(config: &Config) {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        conformance::datagram::<UdTransport>(config, mailbox)
            .unwrap_or_else(|error| panic!("{error}, with {config:?}"))
    });
}

fn connect<T: Transport>(config: &T::Config, mailbox: &mut ThreadMailbox) -> Result<T> {
    let peer = [1 - mailbox.rank()];
    T::connect(config, mailbox, &peer)
}

/// Runs `work` on both ends of a link. Neither end goes before both are done.
fn on_both_ends<T: Transport<Config = Config>, R: Send>(
    config: &Config,
    work: impl Fn(&mut T, &mut ThreadMailbox) -> R + Sync,
) -> Vec<R> {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let mut transport: T = connect(config, mailbox).unwrap();
        let result = work(&mut transport, mailbox);
        barrier(mailbox);
        result
    })
}

fn barrier(mailbox: &mut ThreadMailbox) {
    let peer = [1 - mailbox.rank()];
    exchange(mailbox, &peer, |_| ()).unwrap();
}

/// Why connecting fails.
fn refusal<T: Transport<Config = Config>>(json: &str) -> String {
    let config = config(json);
    let errors = ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        connect::<T>(&config, mailbox).err().expect(json).to_string()
    });
    errors.into_iter().find(|error| !error.contains("has ended")).unwrap()
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
