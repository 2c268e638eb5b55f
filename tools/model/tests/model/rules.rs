//! Each test breaks one rule, and checks both the adapter's answer and the record of it.

use std::ptr::null_mut;

use fabbench_model::{Host, Kind, Rule, isolated};
use libc::{EBUSY, EFAULT, EINVAL, ENOMEM};

use crate::rig::*;

#[track_caller]
fn caught_on(host: Host, rule: Rule, body: impl FnOnce()) {
    assert_eq!(isolated(host, body).broken_rules(), [rule]);
}

#[track_caller]
fn caught(rule: Rule, body: impl FnOnce()) {
    caught_on(two_rails(), rule, body);
}

#[test]
fn every_required_attribute_is_required_and_others_are_refused() {
    caught(Rule::AttributeMask, || {
        for side in [Side::open(Setup::rc(0)), Side::open(Setup::ud(0))] {
            for state in [State::IBV_QPS_INIT, State::IBV_QPS_RTR, State::IBV_QPS_RTS] {
                let mask = side.mask(state);
                for bit in (1..32).map(|shift| 1 << shift).filter(|bit| mask & bit != 0) {
                    assert_eq!(
                        side.modify(state, mask & !bit),
                        EINVAL,
                        "{state:?} without {bit:#x}"
                    );
                }
                assert_eq!(side.modify(state, mask | Mask::IBV_QP_CAP.0), EINVAL);
                assert_eq!(side.modify(state, mask), 0);
            }
        }
    });
}

#[test]
fn values_out_of_range() {
    type Mistake = fn(&mut ibv_qp_attr);
    let mistakes: [(State, Mistake); 8] = [
        (State::IBV_QPS_INIT, |attr| attr.port_num = 0),
        (State::IBV_QPS_INIT, |attr| attr.pkey_index = 1),
        (State::IBV_QPS_RTR, |attr| attr.ah_attr.port_num = 0),
        (State::IBV_QPS_RTR, |attr| attr.ah_attr.sl = 16),
        (State::IBV_QPS_RTR, |attr| attr.path_mtu = ibv_mtu(4096)),
        (State::IBV_QPS_RTR, |attr| (attr.ah_attr.is_global, attr.ah_attr.grh.sgid_index) = (1, 3)),
        (State::IBV_QPS_RTS, |attr| attr.retry_cnt = 8),
        (State::IBV_QPS_RTS, |attr| attr.timeout = 32),
    ];
    caught(Rule::AttributeValue, || {
        for (state, mistake) in mistakes {
            assert_eq!(
                Side::open(Setup::rc(0).with(|s| mistake(&mut s.attr))).bring_up(),
                Some((state, EINVAL))
            );
        }
        let side = Side::open(Setup::rc(0));
        let mut too_deep = side.setup.with(|s| s.init.cap.max_send_wr = 32769).init;
        assert_eq!(refusal(call!(ibv_create_qp(side.pd, &raw mut too_deep))), EINVAL);
        assert_eq!(refusal(call!(ibv_reg_mr(side.pd, null_mut(), 4096, 0))), EFAULT);
    });
}

#[test]
fn a_long_psn_is_cut_to_24_bits() {
    caught(Rule::AttributeValue, || {
        let (a, b) = connected(Setup::rc(0).with(|s| s.attr.sq_psn = 1 << 24), Setup::rc(1));
        assert_eq!(a.run(WRITE, 8, b.peer()), SUCCESS);
    });
}

#[test]
fn steps_out_of_order_and_early_posts() {
    caught(Rule::QueuePairState, || {
        let side = Side::open(Setup::rc(0));
        assert_eq!(side.step(State::IBV_QPS_RTR), EINVAL);
        assert_eq!(side.receive(8), EINVAL);
        assert_eq!(
            [side.step(State::IBV_QPS_INIT), side.receive(8), side.step(State::IBV_QPS_RTR)],
            [0; 3]
        );
        assert_eq!(side.work(WRITE, 8, side.peer()).post(), EINVAL);
    });
}

#[test]
fn send_slots_are_freed_only_by_a_polled_completion() {
    caught(Rule::SendQueueFull, || {
        let (a, b) = rc_pair();
        let mut quiet = a.work(WRITE, 8, b.peer()).unsignalled();
        assert_eq!([(); 3].map(|()| quiet.post()), [0; 3]);
        assert_eq!(a.work(WRITE, 8, b.peer()).post(), 0);
        assert_eq!([(); 5].map(|()| quiet.post()), [0, 0, 0, 0, ENOMEM]);
        assert_eq!(a.wait().status, SUCCESS);
        assert_eq!([(); 5].map(|()| quiet.post()), [0, 0, 0, 0, ENOMEM]);
    });
}

#[test]
fn receive_slots_are_freed_only_by_a_polled_completion() {
    caught(Rule::ReceiveQueueFull, || {
        let (a, b) = rc_pair();
        assert_eq!([(); 8].map(|()| b.receive(8)), [0; 8]);
        assert_eq!(a.run(SEND, 8, b.peer()), SUCCESS);
        assert_eq!(b.receive(8), ENOMEM);
        b.wait();
        assert_eq!(b.receive(8), 0);
    });
}

#[test]
fn more_than_sixteen_outstanding_reads() {
    caught(Rule::OutstandingReads, || {
        let inbound = Side::open(Setup::rc(0).with(|s| s.attr.max_dest_rd_atomic = 17));
        assert_eq!(inbound.bring_up(), Some((State::IBV_QPS_RTR, EINVAL)));
        let outbound = Side::open(Setup::rc(0).with(|s| s.attr.max_rd_atomic = 17));
        assert_eq!(outbound.bring_up(), Some((State::IBV_QPS_RTS, EINVAL)));
    });
}

#[test]
fn more_reads_than_the_responder_takes() {
    caught(Rule::OutstandingReads, || {
        for (own_limit, third) in [(2, SUCCESS), (3, Status::IBV_WC_REM_INV_REQ_ERR)] {
            let requester = Setup::rc(0).with(|s| s.attr.max_rd_atomic = own_limit);
            let (a, b) = connected(requester, Setup::rc(1).with(|s| s.attr.max_dest_rd_atomic = 2));
            assert_eq!([(); 3].map(|()| a.work(READ, 8, b.peer()).post()), [0; 3]);
            assert_eq!([(); 3].map(|()| a.wait().status), [SUCCESS, SUCCESS, third]);
        }
    });
}

#[test]
fn too_much_inline_data_and_inline_reads() {
    caught(Rule::Inline, || {
        let (a, b) = rc_pair();
        let inline = |opcode, length| {
            a.work(opcode, length, b.peer()).with(|w| w.wr.send_flags |= INLINE).post()
        };
        assert_eq!([inline(WRITE, 64), inline(WRITE, 65), inline(READ, 8)], [0, ENOMEM, EINVAL]);
    });
}

#[test]
fn requests_that_the_queue_pair_or_device_cannot_take() {
    caught_on(two_rails().device(0, |device| device.atomics = false), Rule::WorkRequest, || {
        let (a, b) = rc_pair();
        assert_eq!(a.work(FETCH_ADD, 8, b.peer()).post(), EINVAL);
        assert_eq!(
            a.work(WRITE, 8, b.peer()).with(|w| w.list = vec![a.sge(0, 1); 3]).post(),
            EINVAL
        );
        assert_eq!(b.receive_into(0, &mut [b.sge(0, 1); 3]), EINVAL);
        let (a, b) = ud_pair();
        assert_eq!(a.work(WRITE, 8, b.peer()).post(), EINVAL);
    });
}

#[test]
fn an_empty_scatter_entry() {
    caught(Rule::WorkRequest, || {
        let (a, b) = rc_pair();
        assert_eq!(a.work(WRITE, 0, b.peer()).with(|w| w.list.push(a.sge(0, 0))).run(), SUCCESS);
    });
}

#[test]
fn an_overrun_completion_queue_is_unusable() {
    caught(Rule::CompletionOverrun, || {
        let (a, b) = connected(Setup::rc(0).with(|s| s.cq_entries = 2), Setup::rc(1));
        assert_eq!([(); 3].map(|()| a.work(WRITE, 8, b.peer()).post()), [0; 3]);
        assert_eq!(a.event(), Event::IBV_EVENT_CQ_ERR);
        assert!(a.poll().0 < 0);
    });
}

#[test]
fn local_memory_outside_a_live_region_of_the_domain() {
    type Mistake = fn(&Side, &Side, &mut ibv_sge);
    let mistakes: [Mistake; 4] = [
        |_, _, sge| sge.addr += BUFFER as u64 - 7,
        |a, _, sge| sge.lkey = at(a.mr).rkey,
        |_, b, sge| *sge = b.sge(0, 8),
        |a, _, _| assert_eq!(call!(ibv_dereg_mr(a.mr)), 0),
    ];
    caught(Rule::LocalKey, || {
        for mistake in mistakes {
            let (a, b) = rc_pair();
            let mut work =
                a.work(WRITE, 8, b.peer()).unsignalled().with(|w| mistake(&a, &b, &mut w.list[0]));
            assert_eq!(work.run(), Status::IBV_WC_LOC_PROT_ERR);
        }
        let (a, b) = rc_pair();
        assert_eq!(b.receive_into(0, &mut [a.sge(0, 8)]), 0);
        assert_eq!(a.run(SEND, 8, b.peer()), Status::IBV_WC_REM_OP_ERR);
        assert_eq!(b.wait().status, Status::IBV_WC_LOC_PROT_ERR);
    });
}

/// The requester gets a failed completion, the responder an event, and the memory is untouched.
#[track_caller]
fn assert_access_denied(a: &Side, b: &Side, opcode: Opcode, target: Peer) {
    a.write(0, &[1; 8]);
    assert_eq!(a.run(opcode, 8, target), Status::IBV_WC_REM_ACCESS_ERR);
    assert_eq!(b.event(), Event::IBV_EVENT_QP_ACCESS_ERR);
    assert_eq!([a.read(0, 8), b.read(0, 8), b.read(BUFFER - 8, 8)], [[1; 8], [0; 8], [0; 8]]);
}

#[test]
fn stale_local_and_foreign_remote_keys() {
    let keys: [fn(&Side, &Side) -> u32; 3] = [
        |_, b| at(b.mr).lkey,
        |a, _| at(a.mr).rkey,
        |_, b| {
            let region = b.register(ALL_ACCESS);
            let rkey = at(region).rkey;
            assert_eq!(call!(ibv_dereg_mr(region)), 0);
            rkey
        },
    ];
    caught(Rule::RemoteKey, || {
        for key in keys {
            let (a, b) = rc_pair();
            assert_access_denied(&a, &b, WRITE, Peer { rkey: key(&a, &b), ..b.peer() });
        }
    });
}

#[test]
fn remote_memory_past_either_end() {
    caught(Rule::RemoteBounds, || {
        for offset in [-1, BUFFER as i64 - 7] {
            let (a, b) = rc_pair();
            let address = b.peer().address.wrapping_add_signed(offset);
            assert_access_denied(&a, &b, WRITE, Peer { address, ..b.peer() });
        }
    });
}

#[test]
fn both_region_and_queue_pair_must_grant_access() {
    caught(Rule::AccessRights, || {
        for (opcode, right) in [(WRITE, 2), (READ, 4), (FETCH_ADD, 8)] {
            let (a, b) = rc_pair();
            assert_access_denied(
                &a,
                &b,
                opcode,
                Peer { rkey: at(b.register(ALL_ACCESS & !right)).rkey, ..b.peer() },
            );
            let (a, b) =
                connected(Setup::rc(0), Setup::rc(1).with(|s| s.attr.qp_access_flags &= !right));
            assert_access_denied(&a, &b, opcode, b.peer());
        }
        let (a, b) = rc_pair();
        assert_eq!(refusal(a.register(ALL_ACCESS & !LOCAL_WRITE)), EINVAL);
        let mut read = a.work(READ, 8, b.peer()).with(|w| w.list[0].lkey = at(a.register(0)).lkey);
        assert_eq!(read.run(), Status::IBV_WC_LOC_PROT_ERR);
    });
}

#[test]
fn misaligned_and_oversized_atomics() {
    caught(Rule::AtomicShape, || {
        let (a, b) = rc_pair();
        let misaligned = Peer { address: b.peer().address + 4, ..b.peer() };
        assert_eq!(a.run(FETCH_ADD, 8, misaligned), Status::IBV_WC_REM_INV_REQ_ERR);
        assert_eq!(b.event(), Event::IBV_EVENT_QP_REQ_ERR);
        let (a, b) = rc_pair();
        assert_eq!(a.run(FETCH_ADD, 16, b.peer()), Status::IBV_WC_LOC_LEN_ERR);
    });
}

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
fn destroying_a_parent_first() {
    caught(Rule::StillInUse, || {
        let a = Side::open(Setup::rc(0).with(|s| s.shared_receives = true));
        let parents = || {
            let (srq, cq) = (call!(ibv_destroy_srq(a.setup.init.srq)), call!(ibv_destroy_cq(a.cq)));
            [srq, cq, call!(ibv_destroy_comp_channel(a.channel)), call!(ibv_dealloc_pd(a.pd))]
        };
        assert_eq!(parents(), [EBUSY; 4]);
        assert_eq!([call!(ibv_destroy_qp(a.qp)), call!(ibv_dereg_mr(a.mr))], [0; 2]);
        assert_eq!(parents(), [0; 4]);
        assert_eq!(call!(ibv_close_device(a.context)), 0);
    });
}

#[test]
fn destroying_an_address_handle_before_its_completion_is_polled() {
    caught(Rule::StillInUse, || {
        let (a, b) = ud_pair();
        let ah = call!(ibv_create_ah(a.pd, &mut b.global_address() as _));
        assert_eq!(a.work(SEND, 8, b.peer()).with(|w| w.wr.wr.ud.ah = ah).post(), 0);
        assert_eq!(call!(ibv_destroy_ah(ah)), 0);
    });
}

#[test]
fn destroying_a_queue_whose_events_are_unacknowledged() {
    caught(Rule::UnacknowledgedEvents, || {
        let (a, b) = rc_pair();
        a.arm(false);
        assert_eq!(a.run(WRITE, 8, b.peer()), SUCCESS);
        a.completion_event();
        assert_eq!([call!(ibv_destroy_qp(a.qp)), call!(ibv_destroy_cq(a.cq))], [0, EBUSY]);
        call!(ibv_ack_cq_events(a.cq, 1));
        assert_eq!(call!(ibv_destroy_cq(a.cq)), 0);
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
