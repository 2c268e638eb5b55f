//! The transports keep their promises without breaking a real adapter's rules.

use crate::*;
use fabbench_fabric::{Access, Burst, Datagram, Messaging, Received, Rma};
use fabbench_model::{Host, Kind, isolated};

/// The suites send more than a receive queue holds, so a sender may have to wait.
fn breaks_no_rule(host: Host, body: impl FnOnce()) {
    let report = isolated(host, body);
    assert_eq!(report.broken_rules(), []);
    assert_eq!(report.count(Kind::DatagramDropped), 0);
}

#[test]
fn rc_conforms_and_never_lacks_a_receive() {
    isolated(Host::new("a"), || rc_conforms(&config(r#""receive_depth": 3000"#))).assert_clean();
}

#[test]
fn rc_conforms_with_credits_and_never_lacks_a_receive() {
    isolated(Host::new("a"), || rc_conforms(&config(RC_OPTIONS[5]))).assert_clean();
}

#[test]
#[ignore = "long: runs both suites seven times"]
fn rc_conforms_with_every_option() {
    breaks_no_rule(Host::new("a"), || {
        RC_OPTIONS.iter().for_each(|json| rc_conforms(&config(json)))
    });
}

#[test]
fn rc_conforms_on_several_queue_pairs_of_a_lesser_device() {
    let host = Host::new("a").device(0, |device| device.atomics = false).port(0, |port| {
        (port.grh_required, port.mtu, port.pkeys) = (true, 1024, vec![0x7fff, 0, 0x8005]);
    });
    breaks_no_rule(host, || rc_conforms(&config(r#""queue_pairs": 3"#)));
}

#[test]
fn both_transports_conform_on_roce() {
    breaks_no_rule(Host::new("a").roce(), || {
        rc_conforms(&Config::default());
        ud_conforms(&Config::default());
    });
}

#[test]
fn ud_conforms_with_every_option() {
    breaks_no_rule(Host::new("a"), || {
        UD_OPTIONS.iter().chain(&[""]).for_each(|json| ud_conforms(&config(json)));
    });
}

/// The sender runs exactly the promised depth ahead of what the receiver has seen.
#[test]
fn a_long_stream_finds_its_receives_and_allocates_nothing() {
    const WINDOW: u64 = 20;
    const ROUNDS: u64 = 200;
    let stream = |rc: &mut RcTransport, mailbox: &mut ThreadMailbox| {
        let buffers = [(); 2].map(|()| rc.allocate(300).unwrap().lend());
        let exposed = rc.allocate_unregistered(300).and_then(|buffer| rc.expose(buffer)).unwrap();
        let peer = [1 - mailbox.rank()];
        let remote = exchange(mailbox, &peer, |_| exposed.remote()).unwrap()[0];
        let sink = rc.allocate(8).unwrap().lend();
        rc.recv(0, &sink, Burst::of(8).times(WINDOW * ROUNDS)).unwrap();
        barrier(mailbox);
        let count = allocation_counter::measure(|| {
            for round in 1..=ROUNDS {
                let buffer = &buffers[round as usize % 2];
                rc.access(0, Access::Write, buffer, Burst::of(300).times(3), &remote).unwrap();
                let sent = rc.send(0, buffer, Burst::of(8).times(WINDOW)).unwrap();
                rc.wait_received(Received { link: 0, count: round * WINDOW }, deadline()).unwrap();
                rc.wait_sent(sent, deadline()).unwrap();
            }
        });
        barrier(mailbox);
        assert_eq!(count.count_total, 0);
    };
    isolated(Host::new("a"), || {
        for more in ["", r#", "queue_pairs": 3"#, r#", "shared_receive_queue": true"#] {
            on_both_ends(
                &config(&format!(r#""receive_depth": 40, "send_depth": 16{more}"#)),
                stream,
            );
        }
    })
    .assert_clean();
}

#[test]
fn datagrams_allocate_nothing() {
    isolated(Host::new("a"), || {
        on_both_ends(&Config::default(), |ud: &mut UdTransport, _| {
            let (buffer, mut seen, deadline) = (ud.allocate(8).unwrap().lend(), 0, deadline());
            let count = allocation_counter::measure(|| {
                for round in 1..=20 {
                    ud.send_datagrams(0, &buffer, Burst::of(8).times(64), 0).unwrap();
                    while seen < round * 64 {
                        ud.poll_datagrams(|_| seen += 1).unwrap();
                        assert!(Instant::now() < deadline);
                        std::thread::yield_now();
                    }
                }
            });
            assert_eq!(count.count_total, 0);
        });
    })
    .assert_clean();
}

#[test]
fn the_choices_are_recorded() {
    let host = Host::new("a").rails(3).port(0, |port| port.link = fabbench_model::Link::Down);
    let host = host.port(2, |port| (port.speed, port.mtu) = (fabbench_model::Speed::Hdr, 2048));
    isolated(host, || {
        let chosen =
            on_both_ends(&Config::default(), |rc: &mut RcTransport, _| rc.describe()).remove(0);
        assert_eq!(chosen.device.as_deref(), Some("model2"));
        assert_eq!((chosen.line_rate, chosen.mtu), (Some(200_000_000_000), Some(2048)));
        for (name, value) in [("inline", "220"), ("outstanding_reads", "16"), ("pkey", "0xffff")] {
            assert_eq!(chosen.settings[name], value);
        }
        ThreadMailbox::run(1, TIMEOUT, |mailbox| {
            RcTransport::connect(&Config::default(), mailbox, &[]).unwrap().progress().unwrap();
        });
    })
    .assert_clean();
}
