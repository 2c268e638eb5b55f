//! A timed link is never faster than its rate and its delay allow. A busy machine may make it slower.

use std::time::{Duration, Instant};

use fabbench_model::{Host, isolated};

use crate::support::*;

const DELAY: Duration = Duration::from_millis(5);
/// The model measures its clock's rate, which leaves a small error.
const NEARLY: f64 = 0.99;

fn timed() -> Host {
    let mut host = two_rails().timed(100, DELAY);
    host.ports_mut().for_each(|port| port.bytes_per_second = Some(100_000_000));
    host
}

#[track_caller]
fn takes_at_least(least: Duration, work: impl FnOnce()) {
    let start = Instant::now();
    work();
    assert!(
        start.elapsed() >= least.mul_f64(NEARLY),
        "{:?} is less than {least:?}",
        start.elapsed()
    );
}

fn nothing_is_early() {
    let (a, b) = rc_pair();
    for opcode in [WRITE, READ, FETCH_ADD] {
        takes_at_least(2 * DELAY, || assert_eq!(a.run(opcode, 8, b.peer()), SUCCESS));
    }
    takes_at_least(2 * DELAY, || {
        takes_at_least(DELAY, || {
            assert_eq!((b.receive(8), a.work(SEND, 8, b.peer()).post()), (0, 0));
            assert_eq!(b.wait().byte_len, 8);
        });
        assert_eq!(a.wait().status, SUCCESS);
    });
    takes_at_least(2 * DELAY + Duration::from_millis(40), || {
        assert_eq!([(); 4].map(|()| a.work(WRITE, 1_000_000, b.peer()).post()), [0; 4]);
        assert_eq!([(); 4].map(|()| a.wait().status), [SUCCESS; 4]);
    });
    // The first word follows a stream, and the later ones are a ping-pong's. No verb is called while they travel.
    for mark in 1..=3 {
        a.write(0, &[mark; 8]);
        takes_at_least(DELAY, || {
            let start = Instant::now();
            assert_eq!(a.work(WRITE, 8, b.peer()).unsignalled().post(), 0);
            while b.read(0, 8) != [mark; 8] {
                assert!(start.elapsed().as_secs() < 30, "the word never landed");
            }
        });
        std::thread::sleep(2 * DELAY);
    }
}

#[test]
fn nothing_is_early_with_data() {
    isolated(timed(), nothing_is_early).assert_clean();
}

#[test]
fn nothing_is_early_without_data() {
    isolated(timed().without_data(), nothing_is_early).assert_clean();
}

#[test]
fn without_data_a_send_waits_for_its_receive_and_fills_no_buffer() {
    isolated(two_rails().without_data(), || {
        let (a, b) = rc_pair();
        a.write(0, &[1; 100]);
        assert_eq!(a.work(SEND, 100, b.peer()).with(|w| w.wr.wr_id = 5).post(), 0);
        assert_eq!([a.poll().0, b.poll().0, b.receive(100)], [0; 3]);
        assert_eq!((b.wait().byte_len, a.wait().wr_id, b.read(0, 100)), (100, 5, vec![0; 100]));
    })
    .assert_clean();
}

#[test]
fn without_data_only_as_many_reads_as_allowed_share_a_round_trip() {
    isolated(timed().without_data(), || {
        let (a, b) = connected(Setup::rc(0).with(|s| s.attr.max_rd_atomic = 2), Setup::rc(1));
        takes_at_least(3 * 2 * DELAY, || {
            assert_eq!([(); 6].map(|()| a.work(READ, 8, b.peer()).post()), [0; 6]);
            assert_eq!([(); 6].map(|()| a.wait().status), [SUCCESS; 6]);
        });
    })
    .assert_clean();
}
