//! Keys, bounds and access rights.

use fabbench_model::Rule;
use libc::EINVAL;

use super::caught;
use crate::support::*;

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
fn a_misaligned_atomic() {
    caught(Rule::AtomicShape, || {
        let (a, b) = rc_pair();
        let misaligned = Peer { address: b.peer().address + 4, ..b.peer() };
        assert_eq!(a.run(FETCH_ADD, 8, misaligned), Status::IBV_WC_REM_INV_REQ_ERR);
        assert_eq!(b.event(), Event::IBV_EVENT_QP_REQ_ERR);
    });
}
