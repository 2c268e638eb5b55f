//! Failures name their cause.

use crate::*;
use fabbench_fabric::{Burst, Messaging, Rma};
use fabbench_model::{Fault, Host, Link, Stage, isolated};

/// What rank 0 is told when it sends `sent` bytes, or rank 1 when it expects `expected`.
fn failure(sent: usize, expected: usize, rank: usize) -> String {
    let mut errors = on_both_ends(&Config::default(), |rc: &mut RcTransport, mailbox| {
        let mut buffer = rc.allocate(64).unwrap().lend();
        let received = rc.recv(0, &buffer, Burst::of(expected).times(3)).unwrap();
        barrier(mailbox);
        let outcome = match mailbox.rank() {
            0 => rc
                .send(0, &buffer, Burst::of(sent).times(3))
                .and_then(|sent| rc.wait_sent(sent, deadline())),
            _ if rank == 1 => rc.wait_received(received, deadline()),
            _ => Ok(()),
        };
        let error = outcome.err()?.to_string();
        assert_eq!(rc.poll_received(received).unwrap_err().to_string(), error);
        assert!(buffer.borrow_back().is_err());
        Some(error)
    });
    errors.remove(rank).unwrap()
}

#[test]
fn a_lost_request_is_named_and_not_the_flushes_after_it() {
    isolated(Host::new("a").fault(Fault::RetryExceeded { after: 1 }), || {
        assert_says(
            failure(8, 8, 0),
            &["model0:1 to rank 1", "IBV_WC_RETRY_EXC_ERR", "peer is alive"],
        );
    });
}

#[test]
fn a_port_that_goes_down_is_named_first() {
    isolated(Host::new("a").fault(Fault::PortDown { after: 1 }), || {
        assert!(
            failure(8, 8, 0)
                .starts_with("the port went down: model0 reported IBV_EVENT_PORT_ERR on port 1")
        );
    });
}

#[test]
fn a_message_of_the_wrong_length_fails() {
    isolated(Host::new("a"), || {
        assert_says(failure(8, 9, 1), &["a message of 8 bytes met a receive for 9 bytes"]);
        assert_says(failure(9, 8, 1), &["IBV_WC_LOC_LEN_ERR"]);
    });
}

#[test]
fn a_refused_transition_is_named_with_its_attributes() {
    isolated(Host::new("a").fault(Fault::RefuseTransition(Stage::ReadyToReceive)), || {
        let parts =
            ["ibv_modify_qp to RTR on model0", "MTU 4096", "to LID 1", "kernel", "os error 22"];
        assert_says(refusal::<RcTransport>(""), &parts);
    });
}

#[test]
fn a_port_without_a_subnet_manager_says_so() {
    isolated(Host::new("a").port(0, |port| port.link = Link::NoSubnetManager), || {
        assert_says(refusal::<RcTransport>(""), &["model0:1", "subnet manager"]);
    });
}

#[test]
fn what_the_device_lacks_is_refused_by_name() {
    isolated(Host::new("a").device(0, |device| device.max_request_bytes = 192), || {
        for (json, words) in [
            (r#""inline": 200"#, "inline size of 200. It accepts 96"),
            (r#""outstanding_reads": 17"#, "Use at most 16"),
            (r#""on_demand_paging": true"#, "lacks on-demand paging"),
            (r#""device": "other""#, "Choose one of: model0:1"),
            (r#""mtu": 1500"#, "not an RDMA MTU"),
            (r#""batch": 9, "send_depth": 8"#, "batch cannot be 9"),
            (r#""rdma_cm": true, "pkey": 65535"#, "rdma_cm cannot be used with a partition key"),
        ] {
            assert_says(refusal::<RcTransport>(json), &[words]);
        }
        assert_says(refusal::<UdTransport>(r#""queue_pairs": 2"#), &["several queue pairs"]);
    });
}

#[test]
fn memory_is_polled_only_where_the_device_promises_order() {
    let host = Host::new("a").rails(2).device(1, |device| device.writes_in_order = true);
    isolated(host, || {
        let longest = |json| {
            on_both_ends(&config(json), |rc: &mut RcTransport, _| rc.longest_polled_write(0))[0]
        };
        assert_eq!(longest(r#""device": "model0""#), 8);
        assert_eq!(longest(r#""device": "model1""#), usize::MAX);
        assert_eq!(longest(r#""device": "model1", "events": true"#), 0);
    })
    .assert_clean();
}
