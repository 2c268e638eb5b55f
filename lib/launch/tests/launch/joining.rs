//! Ranks started by hand, over loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

/// Listens on a loopback address that no other test uses.
fn listen() -> TcpListener {
    static NEXT: AtomicU8 = AtomicU8::new(2);
    let host = format!("127.0.0.{}", NEXT.fetch_add(1, Ordering::Relaxed));
    TcpListener::bind((host, 0)).unwrap()
}

/// An address whose port is free.
pub fn address() -> String {
    listen().local_addr().unwrap().to_string()
}

pub fn rank(address: &str, rank: usize, arguments: &str) -> Command {
    let mut command = launch(&format!("--join {address} --rank {rank} {arguments}"));
    command.env("FABBENCH_TOKEN", TOKEN);
    command
}

fn connect(address: &str) -> TcpStream {
    let mut stream = None;
    eventually("rank 0 listens", || {
        stream = TcpStream::connect(address).ok();
        stream.is_some()
    });
    stream.unwrap()
}

#[test]
fn ranks_join_in_any_order_and_only_rank_0_prints() {
    let (address, folder) = (address(), TempDir::new().unwrap());
    let file = folder.path().join("token");
    fs::write(&file, format!("\u{feff}{TOKEN}\r\n")).unwrap();
    let early = Running::start(
        rank(&address, 2, "--ranks 3 --token-file").arg(file).env_remove("FABBENCH_TOKEN"),
    );
    let leader = Running::start(&mut rank(&address, 0, "--ranks 3 --say '1:env FABBENCH_TOKEN'"));
    for follower in [run(&mut rank(&address, 1, "--ranks 3")), early.end()] {
        assert_eq!((follower.status, follower.out + &follower.err), (Some(0), String::new()));
    }
    let ended = leader.end();
    assert!(ended.places()[2].ends_with("2/3 local 2/3"));
    assert_eq!(ended.replies(), ["unset"]);
}

#[test]
fn strays_and_misconfigured_ranks_neither_join_nor_end_the_job() {
    let address = address();
    let mut leader = Running::start(&mut rank(&address, 0, "--ranks 2 --hold"));
    let _silent: Vec<_> = (0..200).map(|_| connect(&address)).collect();
    let (mut garbage, mut heard) = (connect(&address), Vec::new());
    garbage.write_all(&[0xff; 64]).unwrap();
    assert_eq!(garbage.read_to_end(&mut heard).unwrap(), 32, "only a challenge");
    let mut stranger = rank(&address, 1, "--ranks 2 --timeout 0.3");
    run(stranger.env("FABBENCH_TOKEN", "another job's secret"))
        .assert_failed(3, &["cannot join rank 0"]);
    run(&mut rank(&address, 1, "--ranks 5")).assert_failed(3, &["--ranks 2", "--ranks 5"]);

    let follower = Running::start(&mut rank(&address, 1, "--ranks 2"));
    leader.await_ready();
    assert!(TcpStream::connect(&address).is_err(), "the port closes once all are in");
    signal(follower.pid(), Signal::KILL);
    leader.end().assert_failed(3, &["rank 1 on", "closed the connection"]);
}

#[test]
fn a_rank_does_not_serve_a_listener_that_lacks_the_token() {
    let listener = listen();
    let address = listener.local_addr().unwrap().to_string();
    let follower = Running::start(&mut rank(&address, 1, "--ranks 2"));
    let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
    stream.write_all(&[0; 64]).unwrap();
    stream.read_to_end(&mut heard).unwrap();
    assert_eq!(heard.len(), 64, "only a challenge and a proof");
    assert!(!String::from_utf8_lossy(&heard).contains(TOKEN));
    drop(follower);
}

#[test]
fn each_side_names_the_other_when_it_never_comes() {
    let address = address();
    let alone = |number| run(&mut rank(&address, number, "--ranks 2 --timeout 0.1"));
    alone(0).assert_failed(3, &["next step"]);
    alone(1).assert_failed(3, &["rank 1 cannot join rank 0", "next step"]);
}

#[test]
fn followers_end_with_a_killed_leader() {
    let address = address();
    let follower = Running::start(&mut rank(&address, 1, "--ranks 2"));
    let leader = Running::ready(&mut rank(&address, 0, "--ranks 2 --hold"));
    signal(leader.pid(), Signal::KILL);
    leader.end();
    follower.end().assert_failed(3, &["lost contact with the launcher"]);
}

#[test]
fn a_second_job_is_refused_only_where_the_ranks_joined() {
    assert_eq!(run(&mut launch("--again")).status, Some(0));
    let address = address();
    let _follower = Running::start(&mut rank(&address, 1, "--ranks 2"));
    run(&mut rank(&address, 0, "--ranks 2 --again")).assert_failed(3, &["serve a single run"]);
}
