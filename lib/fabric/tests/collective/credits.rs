//! The credit layer, over a transport that fails any message that RC would have to send again.

use crate::transports::verify_all;
use crate::{TIMEOUT, seeded};
use fabbench_fabric::collective::Credited;
use fabbench_fabric::collective::credited::{EAGER_BYTES, SLOTS};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    ThreadMailbox, Transport, conformance,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

const LARGE: usize = 2 * EAGER_BYTES;

/// A receive queue that is `SLOTS` deep, and is refilled only as completions are polled.
#[derive(Default)]
struct Queue {
    posted: AtomicU64,
    polled: AtomicU64,
}

/// All queues, by owner, peer, and how many earlier links join the two.
type Queues = Mutex<HashMap<(usize, usize, usize), Arc<Queue>>>;

struct Strict {
    shm: Shm,
    /// Each link's own queue and its peer's.
    queues: Vec<[Arc<Queue>; 2]>,
}

impl Transport for Strict {
    type Config = Arc<Queues>;

    fn connect(all: &Arc<Queues>, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let rank = mailbox.rank();
        let ends = |(link, &peer): (usize, &usize)| {
            let nth = peers[..link].iter().filter(|&&earlier| earlier == peer).count();
            [(rank, peer, nth), (peer, rank, nth)]
                .map(|key| Arc::clone(all.lock().unwrap().entry(key).or_default()))
        };
        let queues = peers.iter().enumerate().map(ends).collect();
        Ok(Self { shm: Shm::connect(&shm::Config::default(), mailbox, peers)?, queues })
    }

    fn describe(&self) -> Description {
        self.shm.describe()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.shm.allocate(len)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.shm.register(buffer)
    }

    fn progress(&mut self) -> Result<()> {
        self.shm.progress()
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.shm.poll_sent(sent)
    }
}

// SAFETY: every report is that of the transport inside.
unsafe impl Messaging for Strict {
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        let queue = &self.queues[link][1];
        let ready = queue.posted.load(SeqCst).min(queue.polled.load(SeqCst) + SLOTS);
        let sent = self.shm.send(link, buffer, burst)?;
        if sent.count > ready {
            return Err(Error::new(ErrorKind::Transfer, "receiver not ready"));
        }
        Ok(sent)
    }

    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        let received = self.shm.recv(link, buffer, burst)?;
        self.queues[link][0].posted.store(received.count, SeqCst);
        Ok(received)
    }

    fn poll_received(&mut self, received: Received) -> Result<bool> {
        let done = self.shm.poll_received(received)?;
        if done {
            self.queues[received.link][0].polled.fetch_max(received.count, SeqCst);
        }
        Ok(done)
    }
}

/// Both ranks send all the messages, and only then post one receive at a time.
fn receive_late<T: Messaging<Config = Arc<Queues>>>(runs: &[(usize, u64)]) -> Result<()> {
    let queues = Arc::default();
    let lens: Vec<usize> = runs.iter().flat_map(|&(len, n)| vec![len; n as usize]).collect();
    let bytes = |at: usize, len| (at..at + len).map(|at| (at % 251) as u8);
    let both_posted = std::sync::Barrier::new(2);
    let verdicts = ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let deadline = Instant::now() + TIMEOUT;
        let peers = [1 - mailbox.rank()];
        let mut transport = T::connect(&queues, mailbox, &peers)?;
        let mut source = transport.allocate(lens.len() + LARGE)?;
        source.iter_mut().zip(bytes(0, usize::MAX)).for_each(|(byte, value)| *byte = value);
        let (source, mut sink) = (source.lend(), transport.allocate(LARGE)?.lend());
        let sent = runs.iter().try_fold(Sent::default(), |sent, &(len, count)| {
            transport.send(
                0,
                &source,
                Burst::of(len).at(sent.count as usize).times(count).spaced(1),
            )
        });
        both_posted.wait();
        let sent = sent?;
        for (number, &len) in lens.iter().enumerate() {
            let received = transport.recv(0, &sink, Burst::of(len))?;
            transport.wait_received(received, deadline)?;
            assert!(sink.borrow_back()?[..len].iter().copied().eq(bytes(number, len)));
        }
        transport.wait_sent(sent, deadline)
    });
    verdicts.into_iter().collect()
}

#[test]
fn without_credits_a_late_receive_is_caught() {
    assert_eq!(receive_late::<Strict>(&[(8, 1)]).unwrap_err().cause(), "receiver not ready");
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn with_credits_receives_may_be_as_late_as_they_like(
        runs in vec((select(&[0, 1, 128, 129, EAGER_BYTES, EAGER_BYTES + 1, LARGE][..]), 1..60_u64), 1..8),
    ) {
        receive_late::<Credited<Strict>>(&runs).unwrap();
    }
}

#[test]
fn credits_conform() {
    let queues = Arc::default();
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        conformance::messaging::<Credited<Strict>>(&queues, mailbox).unwrap()
    });
}

#[test]
fn no_collective_finds_a_receiver_not_ready() {
    let queues = Arc::default();
    verify_all::<Credited<Strict>>(5, |_| Arc::clone(&queues));
}

#[test]
fn small_messages_that_nobody_receives_do_not_hold_up_a_large_one_the_other_way() {
    let queues = Arc::default();
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let (peer, deadline) = (1 - mailbox.rank(), Instant::now() + TIMEOUT);
        let mut transport = Credited::<Strict>::connect(&queues, mailbox, &[peer]).unwrap();
        let [small, large] = [8, LARGE].map(|len| transport.allocate(len).unwrap().lend());
        if peer == 1 {
            let sent = transport.send(0, &small, Burst::of(8).times(10 * SLOTS)).unwrap();
            let received = transport.recv(0, &large, Burst::of(LARGE)).unwrap();
            transport.wait_received(received, deadline).unwrap();
            transport.wait_sent(sent, deadline).unwrap();
        } else {
            let sent = transport.send(0, &large, Burst::of(LARGE)).unwrap();
            transport.wait_sent(sent, deadline).unwrap();
            let received = transport.recv(0, &small, Burst::of(8).times(10 * SLOTS)).unwrap();
            transport.wait_received(received, deadline).unwrap();
        }
    });
}

#[test]
fn the_count_of_posts_never_wraps() {
    let queues = Arc::default();
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let peer = [1 - mailbox.rank()];
        let mut transport = Credited::<Strict>::connect(&queues, mailbox, &peer).unwrap();
        let buffer = transport.allocate(LARGE).unwrap().lend();
        let endless = transport.recv(0, &buffer, Burst::of(0).times(u64::MAX)).unwrap();
        let refusal = transport.recv(0, &buffer, Burst::of(LARGE)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
        assert!(!transport.poll_received(endless).unwrap());
    });
}
