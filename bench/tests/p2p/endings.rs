//! Runs that are cut short: each ends, says why, keeps its finished rows and leaves no process.

use crate::support::{Ended, Running, children, eventually, fabbench, is_alive, signal};
use rustix::process::Signal;

/// Lets `latency` finish, then calls `strike` with (launcher, ranks) during a long `bw`.
fn cut_short(transport: &str, strike: impl FnOnce(u32, &[u32])) -> Ended {
    let arguments =
        "--test latency,bw --sizes 8 --iters 5000 --window 65536 --timeout 3s --format csv";
    let mut running =
        Running::start(&mut fabbench(&format!("p2p --transport {transport} {arguments}")));
    running.await_output("\nlatency,");
    let agent = children(running.child.id())[0];
    let mut ranks = children(agent);
    ranks.sort_unstable();
    strike(running.child.id(), &ranks);
    let ended = running.wait();
    eventually("every process to end", || {
        ranks.iter().chain([&agent]).all(|&process| !is_alive(process)).then_some(())
    });
    let saved = ended.saved();
    assert!(!saved.info.complete);
    assert_eq!((&*saved.rows[0].test, saved.rows[0].samples), ("latency", Some(5000)));
    ended
}

#[test]
fn a_killed_rank_is_named_before_the_peer_that_it_breaks() {
    for transport in ["shm", "tcp"] {
        cut_short(transport, |_, ranks| signal(ranks[1], Signal::KILL))
            .assert_failed(3, &["rank 1 on", "SIGKILL", "while"]);
    }
}

#[test]
fn a_stopped_rank_is_named() {
    cut_short("shm", |_, ranks| signal(ranks[0], Signal::STOP))
        .assert_failed(3, &["rank 0 on", "has not answered", "while"]);
}

#[test]
fn an_interrupt_keeps_the_rows() {
    cut_short("shm", |launcher, _| signal(launcher, Signal::INT))
        .assert_failed(3, &["interrupted"]);
}

#[test]
fn a_killed_launcher_keeps_the_rows() {
    assert_eq!(cut_short("tcp", |launcher, _| signal(launcher, Signal::KILL)).output.code, 128 + 9);
}
