//! The transports that need nothing but the kernel.

use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::tcp::{self, Tcp};
use fabbench_fabric::{
    Buffer, Burst, ErrorKind, Mailbox, Messaging, TcpMailbox, ThreadMailbox, Transport, allgather,
    barrier, conformance,
};
use std::collections::HashSet;
use std::net::TcpListener;
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(60);

fn conforms<T: Messaging<Config: Sync>>(config: T::Config) {
    for passed in
        ThreadMailbox::run(2, TIMEOUT, |mailbox| conformance::messaging::<T>(&config, mailbox))
    {
        assert!(!passed.unwrap().is_empty());
    }
}

#[test]
fn shm_conforms() {
    conforms::<Shm>(shm::Config::default());
}

#[test]
fn tcp_conforms_with_and_without_batching() {
    conforms::<Tcp>(tcp::Config::loopback());
    conforms::<Tcp>(tcp::Config { batch: 1, ..tcp::Config::loopback() });
}

#[test]
fn shm_reports_a_receive_of_the_wrong_length() {
    for (sent, expected) in [(8, 9), (8, 100), (100, 8), (100, 101)] {
        let errors = ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            let peer = [1 - mailbox.rank()];
            let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peer).unwrap();
            let (source, sink) =
                (shm.allocate(200).unwrap().lend(), shm.allocate(200).unwrap().lend());
            shm.send(0, &source, Burst::of(sent)).unwrap();
            let received = shm.recv(0, &sink, Burst::of(expected)).unwrap();
            shm.wait_received(received, Instant::now() + TIMEOUT).unwrap_err().to_string()
        });
        assert_eq!(
            errors[0],
            format!("a message of {sent} bytes met a receive for {expected} bytes")
        );
    }
}

#[test]
fn shm_refuses_memory_that_peers_cannot_map_and_more_than_its_capacity() {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let peer = [1 - mailbox.rank()];
        let mut shm = Shm::connect(&shm::Config { capacity: 1 << 16 }, mailbox, &peer).unwrap();
        let private = Buffer::new(100).unwrap().lend();
        assert_eq!(
            shm.send(0, &private, Burst::of(100)).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        shm.allocate(1 << 16).unwrap();
        assert_eq!(shm.allocate(1).unwrap_err().kind(), ErrorKind::Exhausted);
    });
}

#[test]
fn tcp_reports_a_peer_that_has_gone_and_keeps_a_forgotten_buffer() {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let peer = [1 - mailbox.rank()];
        let mut tcp = Tcp::connect(&tcp::Config::loopback(), mailbox, &peer).unwrap();
        barrier(mailbox, &peer).unwrap();
        if mailbox.rank() == 0 {
            let sink = tcp.allocate(8).unwrap().lend();
            let received = tcp.recv(0, &sink, Burst::of(8)).unwrap();
            let error = tcp.wait_received(received, Instant::now() + TIMEOUT).unwrap_err();
            assert!(error.to_string().contains("connection to rank 1 broke"), "{error}");
            std::mem::forget(tcp);
            assert!(sink.reclaim().is_err());
        }
    });
}

#[test]
fn tcp_says_when_it_lowers_the_batch() {
    for (batch, notes) in [(64, 0), (65, 1)] {
        let config = tcp::Config { batch, ..tcp::Config::loopback() };
        let described = ThreadMailbox::run(1, TIMEOUT, |mailbox| {
            Tcp::connect(&config, mailbox, &[]).unwrap().describe()
        });
        assert_eq!((&*described[0].settings["batch"], described[0].notes.len()), ("64", notes));
    }
}

#[test]
fn dropping_shm_gives_back_only_the_buffers_that_the_peer_has_copied() {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let (peer, deadline) = ([1 - mailbox.rank()], Instant::now() + TIMEOUT);
        let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peer).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| shm.allocate(100).unwrap().lend());
        if mailbox.rank() == 0 {
            second.borrow_back().unwrap().fill(7);
            shm.send(0, &first, Burst::of(100)).unwrap();
            shm.send(0, &second, Burst::of(100)).unwrap();
            barrier(mailbox, &peer).unwrap();
            drop(shm);
            assert!(first.borrow_back().is_ok() && second.borrow_back().is_err());
            drop((first, second));
            barrier(mailbox, &peer).unwrap();
        } else {
            for buffer in [&first, &second] {
                let received = shm.recv(0, buffer, Burst::of(100)).unwrap();
                shm.wait_received(received, deadline).unwrap();
                if received.count == 1 {
                    // The sender drops its end between these two.
                    barrier(mailbox, &peer).unwrap();
                    barrier(mailbox, &peer).unwrap();
                }
            }
            assert_eq!(second.borrow_back().unwrap(), [7; 100]);
        }
    });
}

/// The KiB that this process has mapped of the files in which `addresses` lie.
fn resident_kib(addresses: &[usize]) -> usize {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut inode, mut wanted, mut sizes) = ("", HashSet::new(), Vec::new());
    for words in smaps.lines().map(|line| Vec::from_iter(line.split_whitespace())) {
        if let Some((start, end)) = words[0].split_once('-') {
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).unwrap());
            inode = words[4];
            wanted.extend(addresses.iter().filter(|it| (start..end).contains(it)).map(|_| inode));
        } else if words[0] == "Rss:" {
            sizes.push((inode, words[1].parse::<usize>().unwrap()));
        }
    }
    sizes.iter().filter(|(inode, _)| wanted.contains(inode)).map(|(_, kib)| kib).sum()
}

#[test]
fn with_many_links_shm_maps_a_few_pages_of_each_peer_and_its_short_rings_wrap() {
    const RANKS: usize = 40;
    let block = rustix::param::page_size();
    let resident = ThreadMailbox::run(RANKS, TIMEOUT, |mailbox| {
        let (rank, deadline) = (mailbox.rank(), Instant::now() + TIMEOUT);
        let peers = Vec::from_iter((0..RANKS).filter(|&peer| peer != rank));
        let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peers).unwrap();
        let [mut source, mut sink] = [(); 2].map(|()| shm.allocate(RANKS * block).unwrap().lend());
        let blocks = source.borrow_back().unwrap().chunks_mut(block);
        blocks.enumerate().for_each(|(to, bytes)| bytes.fill((rank + 3 * to) as u8));
        let burst = |peer: usize| Burst::of(block).at(peer * block).times(100);
        let post = |(link, &peer)| {
            (
                shm.send(link, &source, burst(peer)).unwrap(),
                shm.recv(link, &sink, burst(peer)).unwrap(),
            )
        };
        for (sent, received) in Vec::from_iter(peers.iter().enumerate().map(post)) {
            shm.wait_received(received, deadline).unwrap();
            shm.wait_sent(sent, deadline).unwrap();
        }
        let sink = sink.borrow_back().unwrap();
        for &from in &peers {
            assert_eq!(sink[from * block..][..block], vec![(from + 3 * rank) as u8; block]);
        }
        let addresses = allgather(mailbox, &peers, &sink.as_ptr().addr()).unwrap();
        let resident = (rank == 0).then(|| resident_kib(&addresses));
        barrier(mailbox, &peers).unwrap();
        resident
    });
    // The owner has two blocks and a ring for each peer. The peer maps one block and the ring.
    let pages_a_pair = resident[0].unwrap() as f64 * 1024.0 / (block * RANKS * RANKS) as f64;
    assert!((3.0..7.0).contains(&pages_a_pair), "{pages_a_pair} pages for each pair");
}

#[test]
fn a_tcp_mailbox_admits_only_its_secret_and_posts_without_waiting() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let join =
        |rank, secret, timeout| TcpMailbox::join_with_secret(rank, &address, secret, timeout);
    let (secret, long) = ("0123456789abcdef", "\"é\n".repeat(1 << 18));
    let talk = |rank: usize| {
        let mut mailbox = join(rank, secret, TIMEOUT).unwrap();
        mailbox.post(1 - rank, long.clone()).unwrap();
        assert!(mailbox.take(1 - rank, TIMEOUT).unwrap() == Some(long.clone()));
        barrier(&mut mailbox, &[1 - rank]).unwrap();
        mailbox
    };
    assert_eq!(join(0, "short", TIMEOUT).err().unwrap().kind(), ErrorKind::InvalidInput);
    std::thread::scope(|scope| {
        let listener = scope.spawn(|| drop(talk(0)));
        let refusal = join(1, "another job's secret", Duration::from_secs(1)).err().unwrap();
        assert!(refusal.to_string().contains("cannot meet rank 0"), "{refusal}");
        let mut mailbox = talk(1);
        listener.join().unwrap();
        assert!(mailbox.take(0, TIMEOUT).unwrap_err().to_string().contains("rank 0 has ended"));
    });
}

#[test]
fn with_many_links_shm_reads_messages_from_anywhere_in_a_peers_buffer() {
    const LEN: usize = 5000;
    let offsets = (0..60).map(|message| message * 7919 % 97 * 10_007);
    let content = |at: usize| (at % 251) as u8;
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let (peers, deadline) = ([1 - mailbox.rank(); 17], Instant::now() + TIMEOUT);
        let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peers).unwrap();
        let [mut source, mut sink] = [1 << 20, LEN].map(|len| shm.allocate(len).unwrap().lend());
        source
            .borrow_back()
            .unwrap()
            .iter_mut()
            .zip(0..)
            .for_each(|(byte, at)| *byte = content(at));
        for offset in offsets.clone() {
            shm.send(16, &source, Burst::of(LEN).at(offset)).unwrap();
            let received = shm.recv(16, &sink, Burst::of(LEN)).unwrap();
            shm.wait_received(received, deadline).unwrap();
            assert_eq!(
                sink.borrow_back().unwrap(),
                Vec::from_iter((offset..offset + LEN).map(content))
            );
        }
    });
}
