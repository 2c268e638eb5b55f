//! The side channel over which ranks swap addresses before their links exist.

use crate::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

/// Reliable, ordered and private delivery of short texts between ranks, apart from the fabric.
pub trait Mailbox {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// How long any one step of connecting may take.
    fn patience(&self) -> Duration;

    /// Sends a letter without waiting for `peer`.
    fn post(&mut self, peer: usize, letter: String) -> Result<()>;

    /// The next letter from `peer`, if it comes within `wait`.
    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>>;
}

/// Sends `value` to `peer`.
pub fn send_letter(mailbox: &mut dyn Mailbox, peer: usize, value: &impl Serialize) -> Result<()> {
    let letter =
        serde_json::to_string(value).map_err(|error| Error::new(ErrorKind::InvalidInput, error))?;
    mailbox.post(peer, letter)
}

/// Waits for a value from `peer`, for as long as the mailbox's patience.
pub fn receive_letter<T: DeserializeOwned>(mailbox: &mut dyn Mailbox, peer: usize) -> Result<T> {
    let patience = mailbox.patience();
    let letter = mailbox.take(peer, patience)?.ok_or_else(|| {
        Error::new(ErrorKind::TimedOut, format_args!("no word from rank {peer} in {patience:?}"))
    })?;
    serde_json::from_str(&letter).map_err(|error| {
        Error::new(ErrorKind::Connect, format_args!("rank {peer} is out of step: {error}"))
    })
}

/// Sends `offer(link)` to the far end of each link and returns what each far end offered.
///
/// With `()` as the offer, this is a barrier among neighbours.
pub fn exchange<T: Serialize + DeserializeOwned>(
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
    mut offer: impl FnMut(usize) -> T,
) -> Result<Vec<T>> {
    for (link, &peer) in peers.iter().enumerate() {
        send_letter(mailbox, peer, &offer(link))?;
    }
    peers.iter().map(|&peer| receive_letter(mailbox, peer)).collect()
}

/// A mailbox for ranks that are threads of one process.
pub struct ThreadMailbox {
    rank: usize,
    patience: Duration,
    outboxes: Vec<Sender<String>>,
    inboxes: Vec<Receiver<String>>,
}

impl ThreadMailbox {
    /// Runs `work` on a thread per rank, and returns the results in rank order.
    ///
    /// # Panics
    /// If `work` does.
    pub fn run<R: Send>(
        ranks: usize,
        patience: Duration,
        work: impl Fn(&mut Self) -> R + Sync,
    ) -> Vec<R> {
        let empty = |rank| Self { rank, patience, outboxes: Vec::new(), inboxes: Vec::new() };
        let mut mailboxes: Vec<Self> = (0..ranks).map(empty).collect();
        for from in 0..ranks {
            for to in 0..ranks {
                let (outbox, inbox) = channel();
                mailboxes[from].outboxes.push(outbox);
                mailboxes[to].inboxes.push(inbox);
            }
        }
        std::thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> =
                mailboxes.into_iter().map(|mut own| scope.spawn(move || work(&mut own))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|p| std::panic::resume_unwind(p)))
                .collect()
        })
    }
}

fn gone(peer: usize) -> Error {
    Error::new(ErrorKind::Connect, format_args!("rank {peer} has ended"))
}

impl Mailbox for ThreadMailbox {
    fn rank(&self) -> usize {
        self.rank
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn post(&mut self, peer: usize, letter: String) -> Result<()> {
        self.outboxes
            .get(peer)
            .and_then(|outbox| outbox.send(letter).ok())
            .ok_or_else(|| gone(peer))
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        match self.inboxes.get(peer).ok_or_else(|| gone(peer))?.recv_timeout(wait) {
            Ok(letter) => Ok(Some(letter)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(gone(peer)),
        }
    }
}

/// A secret that proves a peer on a channel that others can reach too.
pub(crate) type Token = [u8; 16];

pub(crate) fn new_token() -> Result<Token> {
    let mut token = Token::default();
    rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())
        .map_err(|errno| Error::os(ErrorKind::Unavailable, "cannot get random bytes", errno))?;
    Ok(token)
}
