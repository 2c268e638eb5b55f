//! The side channel over which ranks exchange addresses before their links exist.

mod tcp;

pub use tcp::TcpMailbox;

use crate::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

/// Reliable, ordered and private delivery of short texts between ranks, apart from the fabric.
pub trait Mailbox {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// How long any one step of connecting may take.
    fn patience(&self) -> Duration;

    /// Sends a message without waiting for `peer`.
    fn post(&mut self, peer: usize, text: String) -> Result<()>;

    /// Sends each text to each of the ranks beside it, in order. A mailbox that serves many ranks
    /// overrides this to carry a text only once.
    fn post_all(&mut self, batch: &[(Vec<usize>, String)]) -> Result<()> {
        batch.iter().try_for_each(|(peers, text)| {
            peers.iter().try_for_each(|&peer| self.post(peer, text.clone()))
        })
    }

    /// The next message from `peer`, if it comes within `wait`.
    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>>;
}

fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::new(ErrorKind::InvalidInput, error))
}

/// Sends `value` to `peer`.
pub fn send_mail(mailbox: &mut dyn Mailbox, peer: usize, value: &impl Serialize) -> Result<()> {
    mailbox.post(peer, encode(value)?)
}

/// Waits for a value from `peer`, for as long as [`Mailbox::patience`] allows.
pub fn receive_mail<T: DeserializeOwned>(mailbox: &mut dyn Mailbox, peer: usize) -> Result<T> {
    let timeout = mailbox.patience();
    let text = mailbox.take(peer, timeout)?.ok_or_else(|| {
        Error::new(ErrorKind::TimedOut, format_args!("no message from rank {peer} in {timeout:?}"))
    })?;
    serde_json::from_str(&text).map_err(|error| {
        let cause = format_args!("rank {peer} sent an unexpected message: {error}");
        Error::new(ErrorKind::Connect, cause)
    })
}

/// Sends `offer(link)` to the far end of each link and returns what each far end offered.
///
/// For a value that is the same on every link, [`allgather`] costs less.
pub fn exchange<T: Serialize + DeserializeOwned>(
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
    mut offer: impl FnMut(usize) -> T,
) -> Result<Vec<T>> {
    let message = |(link, &peer)| Ok((vec![peer], encode(&offer(link))?));
    mailbox.post_all(&peers.iter().enumerate().map(message).collect::<Result<Vec<_>>>()?)?;
    peers.iter().map(|&peer| receive_mail(mailbox, peer)).collect()
}

/// Publishes `value` once to all of `peers`, and returns the value of each, in the same order.
/// Each peer must make the same call with this rank among its own peers.
pub fn allgather<T: Serialize + DeserializeOwned + Clone>(
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
    value: &T,
) -> Result<Vec<T>> {
    let ranks = Vec::from_iter(BTreeSet::from_iter(peers.iter().copied()));
    mailbox.post_all(&[(ranks.clone(), encode(value)?)])?;
    let values = ranks.into_iter().map(|rank| Ok((rank, receive_mail(mailbox, rank)?)));
    let values: BTreeMap<usize, T> = values.collect::<Result<_>>()?;
    Ok(peers.iter().map(|peer| values[peer].clone()).collect())
}

/// Waits until each of `peers` has made the same call.
pub fn barrier(mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<()> {
    allgather(mailbox, peers, &()).map(drop)
}

/// Picks a few of `peers`, which are in order, to test a network with: the nearest lower one, or else
/// the nearest higher one, and those that pick this rank. Each of `peers` must make the same call.
pub(crate) fn partners(mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Vec<usize>> {
    let rank = mailbox.rank();
    let Some(&own) = peers.iter().rfind(|&&peer| peer < rank).or(peers.first()) else {
        return Ok(Vec::new());
    };
    let theirs = allgather(mailbox, peers, &own)?;
    let linked = peers.iter().zip(theirs).filter(|&(&peer, its)| peer == own || its == rank);
    Ok(linked.map(|(&peer, _)| peer).collect())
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

fn has_ended(peer: usize) -> Error {
    Error::new(ErrorKind::Connect, format_args!("rank {peer} has ended"))
}

impl Mailbox for ThreadMailbox {
    fn rank(&self) -> usize {
        self.rank
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn post(&mut self, peer: usize, text: String) -> Result<()> {
        self.outboxes
            .get(peer)
            .and_then(|outbox| outbox.send(text).ok())
            .ok_or_else(|| has_ended(peer))
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        take_from(self.inboxes.get(peer).ok_or_else(|| has_ended(peer))?, peer, wait)
    }
}

fn take_from(inbox: &Receiver<String>, peer: usize, wait: Duration) -> Result<Option<String>> {
    match inbox.recv_timeout(wait) {
        Ok(text) => Ok(Some(text)),
        Err(RecvTimeoutError::Timeout) => Ok(None),
        Err(RecvTimeoutError::Disconnected) => Err(has_ended(peer)),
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
