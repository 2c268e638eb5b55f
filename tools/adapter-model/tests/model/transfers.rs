//! Programs that keep the rules get their data, and nothing is recorded against them.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fabbench_model::{Kind, isolated};

use crate::support::*;

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|i| (i % 251) as u8 + 1).collect()
}

#[test]
fn a_send_is_gathered_and_scattered() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        a.write(0, b"hello, world");
        assert_eq!(b.receive_into(41, &mut [b.sge(0, 3), b.sge(100, 50)]), 0);
        let mut send = a.work(Opcode::IBV_WR_SEND_WITH_IMM, 0, b.peer());
        (send.list, send.wr.__bindgen_anon_1.imm_data) = (vec![a.sge(7, 5), a.sge(0, 5)], 99);
        assert_eq!(send.run(), SUCCESS);
        let wc = b.wait();
        assert_eq!((wc.wr_id, wc.opcode, wc.byte_len), (41, ibv_wc_opcode::IBV_WC_RECV, 10));
        // SAFETY: both views of the union are integers.
        let immediate = unsafe { wc.__bindgen_anon_1.imm_data };
        assert_eq!((wc.wc_flags, immediate), (ibv_wc_flags::IBV_WC_WITH_IMM.0, 99));
        assert_eq!([b.read(0, 4), b.read(100, 8)].concat(), b"wor\0ldhello\0");
    })
    .assert_clean();
}

#[test]
fn writes_and_reads_move_exactly_their_bytes() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        for length in [0, 1, 2, 4097, 70_000] {
            a.write(0, &pattern(length + 1));
            assert_eq!(b.receive_into(0, &mut []), 0);
            assert_eq!(a.run(Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, length as u32, b.peer()), SUCCESS);
            let wc = b.wait();
            assert_eq!(
                (wc.opcode, wc.byte_len),
                (ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM, length as u32)
            );
            a.write(0, &vec![0; length + 1]);
            assert_eq!(a.run(READ, length as u32 + 1, b.peer()), SUCCESS);
            assert_eq!(a.read(0, length + 1), [pattern(length), vec![0]].concat());
        }
    })
    .assert_clean();
}

#[test]
fn atomics_return_the_old_value() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        let swap = Opcode::IBV_WR_ATOMIC_CMP_AND_SWP;
        for (opcode, operand, before, after) in
            [(FETCH_ADD, 5, 0u64, 5u64), (swap, 4, 5, 5), (swap, 5, 5, 77)]
        {
            let mut work = a.work(opcode, 8, b.peer());
            (work.wr.wr.atomic.compare_add, work.wr.wr.atomic.swap) = (operand, 77);
            assert_eq!(work.run(), SUCCESS);
            assert_eq!([a.read(0, 8), b.read(0, 8)], [before.to_ne_bytes(), after.to_ne_bytes()]);
        }
    })
    .assert_clean();
}

#[test]
fn inline_data_is_copied_when_posted_and_needs_no_key() {
    isolated(two_rails().port(0, |port| port.bytes_per_second = Some(400)), || {
        let (a, b) = rc_pair();
        a.write(0, b"original");
        let mut write = a
            .work(WRITE, 8, b.peer())
            .with(|w| (w.list[0].lkey, w.wr.send_flags) = (0, w.wr.send_flags | INLINE));
        assert_eq!(write.post(), 0);
        a.write(0, b"replaced");
        assert_eq!((a.wait().status, b.read(0, 8)), (SUCCESS, b"original".to_vec()));
    })
    .assert_clean();
}

#[test]
fn datagrams_start_forty_bytes_in_and_are_dropped_without_a_receive() {
    let report = isolated(two_rails(), || {
        let (mut a, b) = ud_pair();
        a.write(0, b"datagram");
        assert_eq!((a.run(SEND, 8, b.peer()), b.poll().0), (SUCCESS, 0));
        for global in [false, true] {
            a.setup.attr.ah_attr = ibv_ah_attr { is_global: global.into(), ..b.global_address() };
            b.receive(48);
            assert_eq!(a.run(SEND, 8, b.peer()), SUCCESS);
            let wc = b.wait();
            assert_eq!((wc.byte_len, wc.src_qp, wc.slid), (48, a.peer().qp_num, 1));
            assert_eq!(wc.wc_flags == ibv_wc_flags::IBV_WC_GRH.0, global);
            assert_eq!(
                (b.read(8, 2) == [0xfe, 0x80], b.read(40, 8)),
                (global, b"datagram".to_vec())
            );
        }
    });
    report.assert_clean();
    assert_eq!(report.count(Kind::DatagramDropped), 1);
}

#[test]
fn a_shared_receive_queue_serves_several_pairs() {
    isolated(two_rails(), || {
        let (first, b) = connected(Setup::rc(0), Setup::rc(1).with(|s| s.shared_receives = true));
        let mut twin = Side { qp: call!(ibv_create_qp(b.pd, &mut { b.setup.init } as _)), ..b };
        let mut second = Side::open(Setup::rc(0));
        second.connect(twin.peer());
        twin.connect(second.peer());
        for (wr_id, (from, to)) in (0..).zip([(&second, &twin), (&first, &b)]) {
            assert_eq!(b.receive_into(wr_id, &mut [b.sge(0, 8)]), 0);
            assert_eq!(from.run(SEND, 8, to.peer()), SUCCESS);
            let wc = b.wait();
            assert_eq!((wc.wr_id, wc.qp_num), (wr_id, to.peer().qp_num));
        }
        assert_eq!(b.step(State::IBV_QPS_ERR), 0);
        assert_eq!(b.event(), Event::IBV_EVENT_QP_LAST_WQE_REACHED);
    })
    .assert_clean();
}

#[test]
fn a_channel_fires_once_per_arming_and_only_for_what_was_asked() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        let fires = |flags: ibv_send_flags| {
            b.receive(8);
            assert_eq!(
                a.work(SEND, 8, b.peer()).with(|w| w.wr.send_flags |= flags.0).run(),
                SUCCESS
            );
            readable(at(b.channel).fd, Duration::ZERO).then(|| b.completion_event()).is_some()
        };
        let (plain, solicited) = (ibv_send_flags(0), ibv_send_flags::IBV_SEND_SOLICITED);
        b.arm(false);
        assert_eq!([plain, plain].map(fires), [true, false]);
        b.arm(true);
        assert_eq!([plain, solicited, solicited].map(fires), [false, true, false]);
    })
    .assert_clean();
}

#[test]
fn the_error_state_flushes_everything_and_a_reset_recovers() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        assert_eq!([a.receive(8), a.step(State::IBV_QPS_ERR), a.receive(8)], [0; 3]);
        assert_eq!(a.work(WRITE, 8, b.peer()).unsignalled().post(), 0);
        assert_eq!([(); 3].map(|()| a.wait().status), [Status::IBV_WC_WR_FLUSH_ERR; 3]);
        assert_eq!((a.step(State::IBV_QPS_RESET), a.bring_up()), (0, None));
        assert_eq!(a.run(WRITE, 8, b.peer()), SUCCESS);
    })
    .assert_clean();
}

/// Connects to the other end of the socket, and waits until that is connected too.
fn meet(rail: usize, mut socket: &UnixStream) -> (Side, Peer) {
    let mut side = Side::open(Setup::rc(rail));
    let mut swap = |mine: u64| {
        let mut theirs = [0; 8];
        socket
            .write_all(&mine.to_ne_bytes())
            .and_then(|()| socket.read_exact(&mut theirs))
            .unwrap();
        u64::from_ne_bytes(theirs)
    };
    let me = side.peer();
    let [lid, qp_num, address, rkey] =
        [me.lid.into(), me.qp_num.into(), me.address, me.rkey.into()].map(&mut swap);
    let peer = Peer { lid: lid as u16, qp_num: qp_num as u32, address, rkey: rkey as u32 };
    side.connect(peer);
    swap(0);
    (side, peer)
}

/// Connects to a child process, which runs `work` and then sleeps until the socket closes.
fn with_child(work: fn(&Side, Peer)) -> (Side, Peer, i32, UnixStream) {
    let (near, mut far) = UnixStream::pair().unwrap();
    // SAFETY: the only other thread is the harness's, which is waiting and holds no lock.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        drop(near);
        // A stopped child would otherwise outlive a failed test.
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let (side, peer) = meet(1, &far);
        work(&side, peer);
        std::process::exit(far.read(&mut [0]).map_or(1, |_| 0));
    }
    let (side, peer) = meet(0, &near);
    (side, peer, child, near)
}

/// Sends the child a signal, and waits until it has stopped or died.
fn halt(child: i32, signal: i32) {
    // SAFETY: the process is this one's own child.
    let results =
        unsafe { [libc::kill(child, signal), libc::waitpid(child, &mut 0, libc::WUNTRACED)] };
    assert_eq!(results, [0, child]);
}

#[test]
fn a_process_stopped_in_the_middle_of_its_traffic_blocks_nobody() {
    isolated(two_rails(), || {
        let (a, peer, child, _socket) =
            with_child(|b, peer| while b.run(WRITE, 8, peer) == SUCCESS {});
        for _ in 0..20 {
            thread::sleep(Duration::from_millis(1));
            halt(child, libc::SIGSTOP);
            assert_eq!(a.run(READ, 8, peer), SUCCESS);
            // SAFETY: as in `halt`.
            assert_eq!(unsafe { libc::kill(child, libc::SIGCONT) }, 0);
        }
        halt(child, libc::SIGKILL);
        assert_eq!([call!(ibv_destroy_qp(a.qp)), call!(ibv_dereg_mr(a.mr))], [0; 2]);
    })
    .assert_clean();
}

#[test]
fn a_blocked_process_is_reached_and_a_killed_one_is_not() {
    isolated(two_rails(), || {
        let (a, peer, child, _socket) = with_child(|_, _| ());
        a.write(0, &pattern(100_000));
        assert_eq!(a.run(WRITE, 100_000, peer), SUCCESS);
        a.write(0, &[0; 100_000]);
        assert_eq!((a.run(READ, 100_000, peer), a.read(0, 100_000)), (SUCCESS, pattern(100_000)));
        halt(child, libc::SIGKILL);
        assert_eq!(a.run(SEND, 8, peer), RETRY_EXCEEDED);
    })
    .assert_clean();
}

/// Whether a reader that polls a write's last byte finds, within the time, an earlier byte not yet there.
fn last_byte_misleads(a: &Side, b: &Side, target: Peer, within: Duration) -> bool {
    // SAFETY: the bytes are inside a buffer that is never freed, and only the adapter writes them.
    let [earlier, last] = [2, 1]
        .map(|back| unsafe { AtomicU8::from_ptr(at(b.mr).addr.cast::<u8>().add(BUFFER - back)) });
    let start = Instant::now();
    (1..=255).cycle().take_while(|_| start.elapsed() < within).any(|mark| {
        a.write(BUFFER - 2, &[mark; 2]);
        let watching = AtomicBool::new(false);
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                watching.store(true, SeqCst);
                while last.load(SeqCst) != mark {
                    // Waking interrupts the copy even where both threads share a core.
                    thread::sleep(Duration::from_micros(10));
                }
                earlier.load(SeqCst) != mark
            });
            while !watching.load(SeqCst) {
                thread::yield_now();
            }
            assert_eq!(a.run(WRITE, BUFFER as u32, target), SUCCESS);
            reader.join().unwrap()
        })
    })
}

fn claims_order(side: &Side) -> i32 {
    Verbs::load().unwrap().ibv_query_qp_data_in_order.unwrap().with((side.qp, WRITE, 0))
}

#[test]
fn polling_the_last_byte_is_caught_unless_the_device_promises_order() {
    isolated(two_rails().device(0, |device| device.writes_in_order = true), || {
        let (ordered, unordered) = rc_pair();
        assert_eq!([claims_order(&ordered), claims_order(&unordered)], [1, 0]);
        assert!(!last_byte_misleads(
            &unordered,
            &ordered,
            ordered.peer(),
            Duration::from_millis(200)
        ));
        ordered.write(BUFFER - 2, &[0; 2]);
        let relaxed =
            ordered.register(ALL_ACCESS | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0);
        let target = Peer { rkey: at(relaxed).rkey, ..ordered.peer() };
        assert!(last_byte_misleads(&unordered, &ordered, target, Duration::from_secs(60)));
        unordered.write(BUFFER - 2, &[0; 2]);
        assert!(last_byte_misleads(
            &ordered,
            &unordered,
            unordered.peer(),
            Duration::from_secs(60)
        ));
    })
    .assert_clean();
}

#[test]
fn an_aligned_word_lands_whole() {
    isolated(two_rails(), || {
        let (a, b) = rc_pair();
        // SAFETY: the word is inside a buffer that is never freed, and only the adapter writes it.
        let (word, done) =
            (unsafe { AtomicU64::from_ptr(at(b.mr).addr.cast()) }, AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    let bytes = word.load(SeqCst).to_ne_bytes();
                    assert_eq!(bytes, [bytes[0]; 8]);
                }
            });
            let (peer, marks) = (b.peer(), (0..=255).cycle().take(20_000));
            let statuses = marks.map(|mark| (a.write(0, &[mark; 8]), a.run(WRITE, 8, peer)).1);
            let failures = statuses.filter(|&status| status != SUCCESS).count();
            done.store(true, SeqCst);
            assert_eq!(failures, 0);
        });
    })
    .assert_clean();
}

#[test]
fn a_test_sees_which_regions_have_relaxed_ordering() {
    let report = isolated(two_rails(), || {
        let relaxed = ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
        at(Side::open(Setup::rc(0)).register(LOCAL_WRITE | relaxed));
    });
    let count = |relaxed_ordering, remote_write| {
        report.count(Kind::Registered { relaxed_ordering, remote_write })
    };
    assert_eq!([count(false, true), count(true, false), count(true, true)], [1, 1, 0]);
}

#[test]
fn a_roce_datagram_starts_with_its_ip_header() {
    isolated(two_rails().roce(), || {
        let (a, b) = connected_by_gids(Setup::ud(0), Setup::ud(1), [5, 5]);
        assert_eq!((b.receive(48), a.run(SEND, 8, b.peer())), (0, SUCCESS));
        assert_eq!(b.wait().wc_flags, ibv_wc_flags::IBV_WC_GRH.0);
        assert_eq!((b.read(20, 1), b.read(32, 8)), (vec![0x45], vec![10, 0, 0, 1, 10, 0, 0, 2]));
    })
    .assert_clean();
}
