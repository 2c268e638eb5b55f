//! Checks that a transport keeps the traits' promises, on whatever device it runs.
//!
//! Ranks 0 and 1 each call the same suite. They may be threads, processes or on different hosts.

mod datagram;
mod messaging;
mod rma;
#[cfg(test)]
mod tests;

pub use datagram::{datagram, datagram_checks};
pub use messaging::{messaging, messaging_checks};
pub use rma::{rma, rma_checks};

use crate::{Burst, Error, ErrorKind, Lent, Mailbox, Result, Transport, receive_mail, send_mail};
use std::time::{Duration, Instant};

/// One rank's end of two links to the other rank.
struct Context<'a, T> {
    transport: &'a mut T,
    mailbox: &'a mut dyn Mailbox,
    outcome: Outcome,
}

/// How a check that did not fail has ended.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    /// The promise was kept.
    Passed,
    /// The device lacks an optional operation, for this reason, so nothing was checked.
    Unsupported(String),
}

/// A check, which both ranks run together.
pub struct Check<T> {
    /// The promise that it checks.
    pub name: &'static str,
    body: fn(&mut Context<'_, T>) -> Result<()>,
}

impl<T: Transport> Check<T> {
    fn new(name: &'static str, body: fn(&mut Context<'_, T>) -> Result<()>) -> Self {
        Self { name, body }
    }

    /// Runs this rank's half, on links from [`connect`]. After an error they are of no more use.
    pub fn run(&self, transport: &mut T, mailbox: &mut dyn Mailbox) -> Result<Outcome> {
        let mut context = Context { transport, mailbox, outcome: Outcome::Passed };
        (self.body)(&mut context)?;
        context.barrier().map(|()| context.outcome)
    }
}

/// Makes the two links to the other rank that checks run on.
pub fn connect<T: Transport>(config: &T::Config, mailbox: &mut dyn Mailbox) -> Result<T> {
    let peer = usize::from(mailbox.rank() == 0);
    T::connect(config, mailbox, &[peer, peer])
}

/// Connects, runs the checks in order, and returns their names.
fn run<T: Transport>(
    config: &T::Config,
    mailbox: &mut dyn Mailbox,
    checks: &[Check<T>],
) -> Result<Vec<&'static str>> {
    let mut transport = connect(config, mailbox)?;
    for check in checks {
        check.run(&mut transport, mailbox).map_err(|error| {
            Error::new(error.kind(), format_args!("check \"{}\" failed: {error}", check.name))
        })?;
    }
    Ok(checks.iter().map(|check| check.name).collect())
}

impl<T: Transport> Context<'_, T> {
    fn rank(&self) -> usize {
        self.mailbox.rank()
    }

    fn peer(&self) -> usize {
        usize::from(self.rank() == 0)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.mailbox.patience()
    }

    /// Waits for the other rank, and keeps polling, since that rank may need it.
    fn barrier(&mut self) -> Result<()> {
        let peer = self.peer();
        send_mail(self.mailbox, peer, &())?;
        crate::transport::poll_until(self.deadline(), "the barrier with the other rank", || {
            let arrived = self.mailbox.take(peer, Duration::ZERO)?.is_some();
            Ok(arrived || self.transport.progress().map(|()| false)?)
        })
    }

    /// Gives the other rank a value and takes its one.
    fn exchange<V: serde::Serialize + serde::de::DeserializeOwned>(
        &mut self,
        value: &V,
    ) -> Result<V> {
        let peer = self.peer();
        send_mail(self.mailbox, peer, value)?;
        receive_mail(self.mailbox, peer)
    }

    /// A zeroed buffer after `bursts` have brought the other rank's pattern into it.
    fn expected_bytes(&self, capacity: usize, bursts: &[Burst]) -> Vec<u8> {
        let (theirs, mut bytes) = (pattern(self.peer(), capacity), vec![0; capacity]);
        for burst in bursts {
            for start in (0..burst.count as usize).map(|index| burst.offset + index * burst.stride)
            {
                bytes[start..][..burst.len].copy_from_slice(&theirs[start..][..burst.len]);
            }
        }
        bytes
    }

    /// A registered copy of `bytes`.
    fn buffer_with(&mut self, bytes: &[u8]) -> Result<Lent> {
        let mut buffer = self.transport.allocate(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer.lend())
    }
}

/// Bytes that are never zero, and that differ by position and by `seed`.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + at / 251 + seed * 31) % 255 + 1) as u8).collect()
}

fn ensure(holds: bool, otherwise: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Transfer, otherwise)) }
}
