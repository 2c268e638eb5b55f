//! Setting up, filling and destroying queues.

use std::ptr::null_mut;

use fabbench_model::Rule;
use libc::{EBUSY, EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};

use super::{caught, caught_on};
use crate::support::*;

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
        assert_eq!(side.work(WRITE, 8, side.peer()).post(), ENOMEM);
    });
}

#[test]
fn send_slots_are_freed_only_by_a_polled_completion() {
    caught(Rule::SendQueueFull, || {
        let (a, b) = rc_pair();
        // libmlx5 rounds the queue up, and says by how much.
        let depth = a.setup.init.cap.max_send_wr as usize;
        let mut quiet = a.work(WRITE, 8, b.peer()).unsignalled();
        assert_eq!([(); 3].map(|()| quiet.post()), [0; 3]);
        assert_eq!(a.work(WRITE, 8, b.peer()).post(), 0);
        assert!((4..depth).all(|_| quiet.post() == 0));
        assert_eq!(quiet.post(), ENOMEM);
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
        let most = a.setup.init.cap.max_inline_data;
        assert_eq!([inline(WRITE, most), inline(WRITE, most + 1), inline(READ, 8)], [0, ENOMEM, 0]);
        assert_eq!([(); 2].map(|()| a.wait().status), [SUCCESS, Status::IBV_WC_LOC_QP_OP_ERR]);
    });
}

#[test]
fn requests_that_the_queue_pair_or_device_cannot_take() {
    caught_on(two_rails().device(0, |device| device.atomics = false), Rule::WorkRequest, || {
        let (a, b) = rc_pair();
        assert_eq!(a.work(FETCH_ADD, 8, b.peer()).post(), EOPNOTSUPP);
        assert_eq!(
            a.work(WRITE, 8, b.peer()).with(|w| w.list = vec![a.sge(0, 1); 3]).post(),
            ENOMEM
        );
        assert_eq!(b.receive_into(0, &mut [b.sge(0, 1); 3]), EINVAL);
        let (a, b) = ud_pair();
        assert_eq!(a.run(WRITE, 8, b.peer()), Status::IBV_WC_LOC_QP_OP_ERR);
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
        let (a, b) = connected(Setup::rc(0).with(|s| s.cq_entries = 3), Setup::rc(1));
        assert_eq!([(); 4].map(|()| a.work(WRITE, 8, b.peer()).post()), [0; 4]);
        assert_eq!(a.event(), Event::IBV_EVENT_CQ_ERR);
        assert_eq!([(); 4].map(|()| a.poll().0), [1, 1, 1, 0]);
        assert_eq!((a.work(WRITE, 8, b.peer()).post(), a.poll().0), (0, 0));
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
    caught_on(two_rails().roce(), Rule::StillInUse, || {
        let (a, b) = connected_by_gids(Setup::ud(0), Setup::ud(1), [0, 0]);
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
