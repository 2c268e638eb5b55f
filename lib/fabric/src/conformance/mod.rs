//! Checks that a transport keeps the traits' promises, on whatever device it runs.
//!
//! Ranks 0 and 1 each call the same suite. They may be threads, processes or on different hosts.

mod datagram;
mod messaging;
mod rma;

pub use datagram::datagram;
pub use messaging::messaging;
pub use rma::rma;

use crate::{
    Burst, Error, ErrorKind, Lent, Mailbox, Result, Transport, receive_letter, send_letter,
};
use std::time::{Duration, Instant};

/// One rank's end of two links to the other rank.
struct Rig<'a, T> {
    transport: T,
    mailbox: &'a mut dyn Mailbox,
}

/// A named check, which both ranks run together.
type Check<T> = (&'static str, fn(&mut Rig<'_, T>) -> Result<()>);

/// Connects, runs the checks in order, and returns their names.
fn run<T: Transport>(
    config: &T::Config,
    mailbox: &mut dyn Mailbox,
    checks: &[Check<T>],
) -> Result<Vec<&'static str>> {
    let peer = usize::from(mailbox.rank() == 0);
    let mut rig = Rig { transport: T::connect(config, mailbox, &[peer, peer])?, mailbox };
    for (name, check) in checks {
        check(&mut rig).and_then(|()| rig.barrier()).map_err(|error| {
            Error::new(error.kind(), format_args!("check \"{name}\" failed: {error}"))
        })?;
    }
    Ok(checks.iter().map(|(name, _)| *name).collect())
}

impl<T: Transport> Rig<'_, T> {
    fn rank(&self) -> usize {
        self.mailbox.rank()
    }

    fn peer(&self) -> usize {
        usize::from(self.rank() == 0)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.mailbox.patience()
    }

    /// Meets the other rank, which may need this one to keep polling until it gets there.
    fn barrier(&mut self) -> Result<()> {
        let peer = self.peer();
        send_letter(self.mailbox, peer, &())?;
        crate::transport::poll_until(self.deadline(), "the other rank's part", || {
            let arrived = self.mailbox.take(peer, Duration::ZERO)?.is_some();
            Ok(arrived || self.transport.progress().map(|()| false)?)
        })
    }

    /// Gives the other rank a value and takes its one.
    fn swap<V: serde::Serialize + serde::de::DeserializeOwned>(&mut self, value: &V) -> Result<V> {
        let peer = self.peer();
        send_letter(self.mailbox, peer, value)?;
        receive_letter(self.mailbox, peer)
    }

    /// A zeroed buffer after `bursts` have brought the other rank's pattern into it.
    fn peers_bytes(&self, capacity: usize, bursts: &[Burst]) -> Vec<u8> {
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
    fn holding(&mut self, bytes: &[u8]) -> Result<Lent> {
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
