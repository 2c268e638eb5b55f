// Two threads greet each other through this host's best port.

use fabbench_fabric::verbs::{Config, RcTransport};
use fabbench_fabric::{Burst, Mailbox, Messaging, Result, ThreadMailbox, Transport, barrier};
use std::time::{Duration, Instant};

fn greet(mailbox: &mut ThreadMailbox) -> Result<()> {
    let (peers, deadline) = ([1 - mailbox.rank()], Instant::now() + mailbox.patience());
    let mut rc = RcTransport::connect(&Config::default(), mailbox, &peers)?;
    let (mut outgoing, mut incoming) = (rc.allocate(5)?, rc.allocate(5)?.lend());
    outgoing.copy_from_slice(b"hello");
    let received = rc.recv(0, &incoming, Burst::of(5))?;
    barrier(mailbox, &peers)?; // Both receives are posted.
    let sent = rc.send(0, &outgoing.lend(), Burst::of(5))?;
    rc.wait_received(received, deadline)?;
    rc.wait_sent(sent, deadline)?;
    assert_eq!(incoming.borrow_back()?, b"hello");
    barrier(mailbox, &peers) // Neither end leaves early.
}

pub fn main() -> Result<()> {
    ThreadMailbox::run(2, Duration::from_secs(60), greet).into_iter().collect()
}
