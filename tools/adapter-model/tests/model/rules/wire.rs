//! What the two ends must agree on.

use fabbench_model::{Host, Kind, Rule, isolated};
use libc::EINVAL;

use super::{caught, caught_on};
use crate::support::*;

#[test]
fn messages_too_long_for_the_buffer_the_port_or_a_datagram() {
    caught_on(
        two_rails().device(0, |device| device.max_message = 8192),
        Rule::MessageLength,
        || {
            let (a, b) = rc_pair();
            b.receive(7);
            assert_eq!(a.run(SEND, 8, b.peer()), Status::IBV_WC_REM_INV_REQ_ERR);
            assert_eq!(b.wait().status, Status::IBV_WC_LOC_LEN_ERR);
            let (a, b) = rc_pair();
            assert_eq!(
                [8192, 8193].map(|length| a.run(WRITE, length, b.peer())),
                [SUCCESS, Status::IBV_WC_LOC_LEN_ERR]
            );
            let (a, b) = ud_pair();
            b.receive(8 + 39);
            assert_eq!(a.run(SEND, 8, b.peer()), SUCCESS);
            assert_eq!(b.wait().status, Status::IBV_WC_LOC_LEN_ERR);
            assert_eq!(a.run(SEND, 4097, b.peer()), Status::IBV_WC_LOC_LEN_ERR);
        },
    );
}

#[test]
fn path_mtus_that_differ_fail_only_long_messages() {
    caught(Rule::PathMtu, || {
        let (a, b) =
            connected(Setup::rc(0), Setup::rc(1).with(|s| s.attr.path_mtu = ibv_mtu::IBV_MTU_1024));
        let statuses = [1024, 1025].map(|length| a.run(WRITE, length, b.peer()));
        assert_eq!(statuses, [SUCCESS, Status::IBV_WC_REM_INV_REQ_ERR]);
    });
}

#[test]
fn a_path_mtu_above_the_links_loses_long_messages() {
    caught_on(two_rails().port(1, |port| port.mtu = 1024), Rule::PathMtu, || {
        let (a, b) = rc_pair();
        assert_eq!(b.port().active_mtu, ibv_mtu::IBV_MTU_1024);
        assert_eq!(
            [1024, 1025].map(|length| a.run(WRITE, length, b.peer())),
            [SUCCESS, RETRY_EXCEEDED]
        );
    });
}

#[test]
fn a_wrong_lid_or_queue_pair_at_either_end() {
    caught(Rule::Addressing, || {
        for (lid_of_b, lid_of_a, qp_shift) in [(9, 1, 0), (2, 9, 0), (2, 1, 1)] {
            let (mut a, mut b) = (Side::open(Setup::rc(0)), Side::open(Setup::rc(1)));
            a.connect(Peer { lid: lid_of_b, ..b.peer() });
            b.connect(Peer { lid: lid_of_a, qp_num: a.peer().qp_num + qp_shift, ..a.peer() });
            assert_eq!(a.run(WRITE, 8, b.peer()), RETRY_EXCEEDED);
        }
    });
}

#[test]
fn a_missing_grh_where_one_is_required() {
    caught_on(two_rails().port(1, |port| port.grh_required = true), Rule::Addressing, || {
        assert_eq!(Side::open(Setup::rc(1)).bring_up(), Some((State::IBV_QPS_RTR, EINVAL)));
        for (global, status) in [(0, RETRY_EXCEEDED), (1, SUCCESS)] {
            let (mut a, mut b) = (Side::open(Setup::rc(0)), Side::open(Setup::rc(1)));
            assert_eq!([a.port().flags, b.port().flags], [0, IBV_QPF_GRH_REQUIRED]);
            a.setup.attr.ah_attr = ibv_ah_attr { is_global: global, ..b.global_address() };
            b.setup.attr.ah_attr = a.global_address();
            a.connect(b.peer());
            b.connect(a.peer());
            assert_eq!(a.run(WRITE, 8, b.peer()), status);
        }
    });
}

#[test]
fn roce_needs_gids_of_one_type_and_one_address_family() {
    caught_on(two_rails().roce(), Rule::Addressing, || {
        assert_eq!(Side::open(Setup::rc(0)).bring_up(), Some((State::IBV_QPS_RTR, EINVAL)));
        for (slots, status) in [([5, 5], SUCCESS), ([0, 0], SUCCESS), ([4, 5], RETRY_EXCEEDED)] {
            let (a, b) = connected_by_gids(Setup::rc(0), Setup::rc(1), slots);
            assert_eq!(a.run(WRITE, 8, b.peer()), status, "{slots:?}");
        }
        let mut a = Side::open(Setup::rc(0));
        a.setup.attr.ah_attr = a.address_of_gid(5);
        a.setup.attr.ah_attr.grh.sgid_index = 1;
        assert_eq!(a.bring_up(), Some((State::IBV_QPS_RTR, EINVAL)));
    });
}

#[test]
fn an_empty_gid_slot_cannot_send() {
    caught_on(two_rails().roce(), Rule::AttributeValue, || {
        let mut a = Side::open(Setup::rc(0));
        a.setup.attr.ah_attr = a.address_of_gid(2);
        assert_eq!(a.bring_up(), Some((State::IBV_QPS_RTR, EINVAL)));
    });
}

#[test]
fn a_port_reaches_only_its_own_network_although_lids_repeat() {
    let host = Host::new("a").rails(3).port(1, |port| port.network = "storage".into());
    isolated(host, || {
        for (rail, lid, status) in [(1, 1, RETRY_EXCEEDED), (2, 2, SUCCESS)] {
            let (a, b) = connected(Setup::rc(0), Setup::rc(rail));
            assert_eq!((a.port().lid, b.port().lid, a.run(WRITE, 8, b.peer())), (1, lid, status));
        }
    })
    .assert_clean();
}

#[test]
fn sequence_numbers_that_differ() {
    caught(Rule::SequenceNumber, || {
        let (a, b) = connected(Setup::rc(0).with(|s| s.attr.sq_psn = 5), Setup::rc(1));
        assert_eq!(a.run(WRITE, 8, b.peer()), RETRY_EXCEEDED);
    });
}

#[test]
fn sending_before_the_peer_is_ready() {
    caught(Rule::PeerNotReady, || {
        let (mut a, b) = (Side::open(Setup::rc(0)), Side::open(Setup::rc(1)));
        a.connect(b.peer());
        assert_eq!(a.run(WRITE, 8, b.peer()), RETRY_EXCEEDED);
    });
}

#[test]
fn partitions_admit_only_members_of_whom_one_is_full() {
    let host = two_rails()
        .port(0, |p| p.pkeys = vec![0x7fff, 0x8001, 0])
        .port(1, |p| p.pkeys = vec![0x7fff, 1, 0]);
    caught_on(host, Rule::PartitionKey, || {
        for (mine, theirs, status) in [
            (0, 0, RETRY_EXCEEDED),
            (1, 0, RETRY_EXCEEDED),
            (2, 2, RETRY_EXCEEDED),
            (1, 1, SUCCESS),
        ] {
            let in_slot = |rail, slot| Setup::rc(rail).with(|s| s.attr.pkey_index = slot);
            let (a, b) = connected(in_slot(0, mine), in_slot(1, theirs));
            assert_eq!(a.run(WRITE, 8, b.peer()), status, "slots {mine} and {theirs}");
            let mut pkey = 0;
            assert_eq!(call!(ibv_query_pkey(a.context, 1, 1, &raw mut pkey)), 0);
            assert_eq!(u16::from_be(pkey), 0x8001);
        }
    });
}

#[test]
fn a_wrong_queue_key_drops_the_datagram_silently() {
    caught(Rule::QueueKey, || {
        let (a, b) = connected(Setup::ud(0), Setup::ud(1).with(|s| s.attr.qkey = 8));
        b.receive(48);
        assert_eq!(a.run(SEND, 8, b.peer()), SUCCESS);
        assert_eq!(b.poll().0, 0);
    });
}

#[test]
fn a_receiver_that_is_not_ready_is_retried_as_often_as_asked() {
    let report = isolated(two_rails(), || {
        let (a, b) = connected(Setup::rc(0).with(|s| s.attr.rnr_retry = 2), Setup::rc(1));
        assert_eq!(a.run(SEND, 8, b.peer()), Status::IBV_WC_RNR_RETRY_EXC_ERR);
        let (a, b) = rc_pair();
        assert_eq!(a.work(Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, 8, b.peer()).post(), 0);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(a.poll().0, 0);
        b.arm(false);
        b.receive(8);
        // Nobody polls here, so only the model's own thread can deliver it.
        b.completion_event();
        assert_eq!([a.wait().status, b.wait().status], [SUCCESS; 2]);
    });
    assert_eq!((report.count(Kind::ReceiverNotReady), report.broken_rules()), (2, vec![]));
    assert!(std::panic::catch_unwind(|| report.assert_clean()).is_err());
}
