//! The transports that need nothing but the kernel.

use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::tcp::{self, Tcp};
use fabbench_fabric::{
    Buffer, Burst, ErrorKind, Mailbox, Messaging, ThreadMailbox, Transport, conformance, exchange,
};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);

fn conforms<T: Messaging<Config: Sync>>(config: T::Config) {
    for passed in
        ThreadMailbox::run(2, PATIENCE, |mailbox| conformance::messaging::<T>(&config, mailbox))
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
        let errors = ThreadMailbox::run(2, PATIENCE, |mailbox| {
            let peer = [1 - mailbox.rank()];
            let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peer).unwrap();
            let (source, sink) =
                (shm.allocate(200).unwrap().lend(), shm.allocate(200).unwrap().lend());
            shm.send(0, &source, Burst::of(sent)).unwrap();
            let received = shm.recv(0, &sink, Burst::of(expected)).unwrap();
            shm.wait_received(received, Instant::now() + PATIENCE).unwrap_err().to_string()
        });
        assert_eq!(
            errors[0],
            format!("a message of {sent} bytes met a receive for {expected} bytes")
        );
    }
}

#[test]
fn shm_refuses_memory_that_peers_cannot_map_and_more_than_its_capacity() {
    ThreadMailbox::run(2, PATIENCE, |mailbox| {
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
    ThreadMailbox::run(2, PATIENCE, |mailbox| {
        let peer = [1 - mailbox.rank()];
        let mut tcp = Tcp::connect(&tcp::Config::loopback(), mailbox, &peer).unwrap();
        exchange(mailbox, &peer, |_| ()).unwrap();
        if mailbox.rank() == 0 {
            let sink = tcp.allocate(8).unwrap().lend();
            let received = tcp.recv(0, &sink, Burst::of(8)).unwrap();
            let error = tcp.wait_received(received, Instant::now() + PATIENCE).unwrap_err();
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
        let described = ThreadMailbox::run(1, PATIENCE, |mailbox| {
            Tcp::connect(&config, mailbox, &[]).unwrap().describe()
        });
        assert_eq!((&*described[0].settings["batch"], described[0].notes.len()), ("64", notes));
    }
}

#[test]
fn dropping_shm_gives_back_only_the_buffers_that_the_peer_has_copied() {
    ThreadMailbox::run(2, PATIENCE, |mailbox| {
        let (peer, deadline) = ([1 - mailbox.rank()], Instant::now() + PATIENCE);
        let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peer).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| shm.allocate(100).unwrap().lend());
        if mailbox.rank() == 0 {
            second.borrow_back().unwrap().fill(7);
            shm.send(0, &first, Burst::of(100)).unwrap();
            shm.send(0, &second, Burst::of(100)).unwrap();
            exchange(mailbox, &peer, |_| ()).unwrap();
            drop(shm);
            assert!(first.borrow_back().is_ok() && second.borrow_back().is_err());
            drop((first, second));
            exchange(mailbox, &peer, |_| ()).unwrap();
        } else {
            for buffer in [&first, &second] {
                let received = shm.recv(0, buffer, Burst::of(100)).unwrap();
                shm.wait_received(received, deadline).unwrap();
                if received.count == 1 {
                    // The sender drops its end between these two.
                    exchange(mailbox, &peer, |_| ()).unwrap();
                    exchange(mailbox, &peer, |_| ()).unwrap();
                }
            }
            assert_eq!(second.borrow_back().unwrap(), [7; 100]);
        }
    });
}
