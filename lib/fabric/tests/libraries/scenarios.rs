//! What both libraries must do beyond the conformance suite.

use crate::ranks::{Rank, TIMEOUT};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{Burst, Mailbox, Messaging, Transport, conformance, exchange, send_mail};
use std::time::{Duration, Instant};

fn deadline() -> Instant {
    Instant::now() + TIMEOUT
}

/// A barrier that keeps the library moving.
pub fn barrier(transport: &mut impl Transport, rank: &mut Rank, peers: &[usize]) {
    peers.iter().for_each(|&peer| send_mail(rank, peer, &()).unwrap());
    for &peer in peers {
        while rank.take(peer, Duration::ZERO).unwrap().is_none() {
            transport.progress().unwrap();
            std::thread::yield_now();
        }
    }
}

/// Each part connects afresh, which is itself a test.
pub fn for_a_pair<T: Messaging>(config: &T::Config, rank: &mut Rank) {
    assert!(!conformance::messaging::<T>(config, rank).unwrap().is_empty());
    wrong_lengths::<T>(config, rank);
    endless_receives::<T>(config, rank);
    without_allocating::<T>(config, rank);
}

fn wrong_lengths<T: Messaging>(config: &T::Config, rank: &mut Rank) {
    let peer = [1 - rank.rank()];
    for (sent, expected) in [(8, 9), (9, 8)] {
        let mut transport = T::connect(config, rank, &peer).unwrap();
        let [source, sink] = [(); 2].map(|()| transport.allocate(16).unwrap().lend());
        if rank.rank() == 0 {
            let received = transport.recv(0, &sink, Burst::of(expected)).unwrap();
            send_mail(rank, 1, &()).unwrap();
            let error = transport.wait_received(received, deadline()).unwrap_err();
            assert!(error.cause().contains("met a receive for"), "{error}");
        } else {
            rank.take(0, TIMEOUT).unwrap().unwrap();
            transport.send(0, &source, Burst::of(sent)).unwrap();
        }
        barrier(&mut transport, rank, &peer);
    }
}

/// Receives that never complete hold their buffer until the endpoint has closed, and no longer.
fn endless_receives<T: Messaging>(config: &T::Config, rank: &mut Rank) {
    let peer = [1 - rank.rank()];
    let mut transport = T::connect(config, rank, &peer).unwrap();
    let [source, mut sink] = [(); 2].map(|()| transport.allocate(8).unwrap().lend());
    let mut received = transport.recv(0, &sink, Burst::of(8).times(1 << 60)).unwrap();
    let sent = transport.send(0, &source, Burst::of(8).times(1000)).unwrap();
    received.count = sent.count;
    assert_eq!(received.count, 1000);
    transport.wait_received(received, deadline()).unwrap();
    transport.wait_sent(sent, deadline()).unwrap();
    barrier(&mut transport, rank, &peer);
    assert!(sink.borrow_back().is_err());
    drop(transport);
    assert!(sink.reclaim().is_ok());
}

fn without_allocating<T: Messaging>(config: &T::Config, rank: &mut Rank) {
    let peer = [1 - rank.rank()];
    let mut transport = T::connect(config, rank, &peer).unwrap();
    let [source, sink] = [(); 2].map(|()| transport.allocate(20_000).unwrap().lend());
    let counted = allocation_counter::measure(|| {
        for burst in [Burst::of(8), Burst::of(20_000), Burst::of(100).times(300)] {
            let received = transport.recv(0, &sink, burst).unwrap();
            let sent = transport.send(0, &source, burst).unwrap();
            transport.wait_received(received, deadline()).unwrap();
            transport.wait_sent(sent, deadline()).unwrap();
        }
    });
    assert_eq!(counted.count_total, 0);
    barrier(&mut transport, rank, &peer);
}

/// Every rank sends its number to every other, from memory that the shm transport allocated.
pub fn all_to_all<T: Messaging>(config: &T::Config, rank: &mut Rank) {
    const LEN: usize = 100_000;
    let peers: Vec<_> = (0..rank.count).rev().filter(|&peer| peer != rank.rank()).collect();
    let mut shm = Shm::connect(&shm::Config::default(), rank, &peers).unwrap();
    let mut transport = T::connect(config, rank, &peers).unwrap();
    let [source, mut sink] = [LEN, peers.len() * LEN].map(|len| {
        let mut buffer = shm.allocate(len).unwrap();
        buffer.fill(rank.rank() as u8);
        transport.register(&mut buffer).unwrap();
        buffer.lend()
    });
    let post = |link| {
        let received = transport.recv(link, &sink, Burst::of(LEN).at(link * LEN)).unwrap();
        (received, transport.send(link, &source, Burst::of(LEN)).unwrap())
    };
    for (received, sent) in (0..peers.len()).map(post).collect::<Vec<_>>() {
        transport.wait_received(received, deadline()).unwrap();
        transport.wait_sent(sent, deadline()).unwrap();
    }
    barrier(&mut transport, rank, &peers);
    let expected: Vec<_> = peers.iter().flat_map(|&peer| vec![peer as u8; LEN]).collect();
    assert!(sink.borrow_back().unwrap() == expected);
}

/// The files in `/dev/shm` whose paths start with one of `prefixes`.
pub fn files(prefixes: &[String]) -> usize {
    let paths = std::fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| prefixes.iter().any(|p| path.to_string_lossy().starts_with(p))).count()
}

/// Rank 0 closes while rank 1 makes no calls at all.
pub fn when_the_peer_is_stopped<T: Messaging>(
    config: &T::Config,
    rank: &mut Rank,
    prefixes: &[String],
) {
    let peer = [1 - rank.rank()];
    let mut transport = T::connect(config, rank, &peer).unwrap();
    assert_eq!(files(prefixes), 0, "a connected rank needs no file");
    exchange(rank, &peer, |_| ()).unwrap();
    if rank.rank() == 0 {
        let source = transport.allocate(1 << 20).unwrap().lend();
        transport.send(0, &source, Burst::of(1 << 20)).unwrap();
        drop(transport);
        assert!(source.reclaim().is_ok());
    } else {
        std::mem::forget(transport);
    }
    exchange(rank, &peer, |_| ()).unwrap();
}
