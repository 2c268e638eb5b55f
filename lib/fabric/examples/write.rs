// Each of two hosts writes into the other's memory. Give both the same FABBENCH_TOKEN, then run
// `write 0 0.0.0.0:7471` on host a and `write 1 a:7471` on host b.

use fabbench_fabric::verbs::{Config, RcTransport};
use fabbench_fabric::*;
use std::time::{Duration, Instant};

pub fn write(mailbox: &mut TcpMailbox) -> Result<Buffer> {
    let (peers, deadline) = ([1 - mailbox.rank()], Instant::now() + mailbox.patience());
    let mut rc = RcTransport::connect(&Config::default(), mailbox, &peers)?;
    let (mut source, target) = (rc.allocate(5)?.lend(), rc.expose(Buffer::new(5)?)?);
    source.borrow_back()?.copy_from_slice(b"hello");
    let notice = rc.recv(0, &source, Burst::of(0))?;
    let remote = exchange(mailbox, &peers, |_| target.remote())?[0];
    let sent = rc.access(0, Access::WriteNotify, &source, Burst::of(5), &remote)?;
    rc.wait_sent(sent, deadline)?;
    rc.wait_received(notice, deadline)?; // The peer's write has arrived.
    barrier(mailbox, &peers).and_then(|()| target.revoke()) // Neither end leaves early.
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |number| std::env::args().nth(number).ok_or("usage: write RANK ADDRESS");
    let (rank, address) = (argument(1)?.parse()?, argument(2)?);
    let written = write(&mut TcpMailbox::join(rank, &address, Duration::from_secs(60))?)?;
    println!("{}", str::from_utf8(&written)?);
    Ok(())
}
