//! A rank's end of the control link.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::channel::Channel;
use crate::wait::{Watch, after};
use crate::wire::{self, Assignment, FromRank, ToRank};
use crate::{LinkError, MAX_MESSAGE_BYTES, Mail};

/// How long a rank waits on an agent that neither reads nor writes.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

/// A rank's place in its job, and its link to the launcher.
#[derive(Debug)]
pub struct RankLink {
    /// This rank's number, from 0.
    pub rank: usize,
    /// How many ranks the job had once this one was started.
    pub size: usize,
    /// This rank's number among those on its host.
    pub local_rank: usize,
    /// How many ranks share its host.
    pub local_count: usize,
    /// Its host, as the user named it.
    pub host: String,
    /// Sends to the launcher and to other ranks.
    pub sender: Sender,
    /// Receives from the launcher and from other ranks.
    pub receiver: Receiver,
}

impl RankLink {
    /// Takes over the link that the agent passed as standard input, and ties this process's life
    /// to the agent's. Call it once, first, from the main thread.
    pub fn inherit() -> Result<Self, LinkError> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_write_timeout(Some(AGENT_TIMEOUT)).map_err(|_| {
            io::Error::other("ranks are started by the launcher, and cannot be run by hand")
        })?;
        // Unlike a closed link, this also ends a rank that is stopped or spinning.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
            .map_err(io::Error::from)?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?).map_err(io::Error::from)?;
        let mut receiver =
            Receiver { link: Channel::reading(socket.try_clone()?.into()), held: None };
        let Assignment { rank, size, local_rank, local_count, host } =
            receiver.next_frame(after(AGENT_TIMEOUT))?;
        let sender = Sender(Arc::new(Mutex::new(socket)));
        Ok(Self { rank, size, local_rank, local_count, host, sender, receiver })
    }
}

/// Sends messages to the launcher and mail to other ranks. Clones may be used from any thread.
#[derive(Debug, Clone)]
pub struct Sender(Arc<Mutex<UnixStream>>);

impl Sender {
    /// Sends one message. It arrives even if this rank exits straight afterwards.
    pub fn send(&self, message: &impl Serialize) -> Result<(), LinkError> {
        self.write(&wire::frame(&FromRank::Message(wire::encode(message)?)))
    }

    /// Sends each text to the ranks beside it, without waiting for them. A text crosses each
    /// connection only once. Mail for a rank that has ended, or never was, is dropped.
    pub fn post(&self, tag: u64, batch: &[(Vec<usize>, String)]) -> Result<(), LinkError> {
        let mut frames = Vec::new();
        for (ranks, text) in batch {
            if text.len() > MAX_MESSAGE_BYTES {
                return Err(LinkError::TooLarge(text.len()));
            }
            let to = ranks.iter().copied().collect();
            frames.extend(wire::frame(&FromRank::Mail { to, tag, text: text.clone() }));
        }
        self.write(&frames)
    }

    /// Has the agent remove this user's files whose absolute path starts with `prefix` once this
    /// rank has ended, however it ends. The prefix must include the start of a file name.
    pub fn remove_on_exit(&self, prefix: impl AsRef<Path>) -> Result<(), LinkError> {
        let prefix = ByteBuf::from(prefix.as_ref().as_os_str().as_bytes());
        self.write(&wire::frame(&FromRank::RemoveOnExit(prefix)))
    }

    fn write(&self, frames: &[u8]) -> Result<(), LinkError> {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        socket.write_all(frames).map_err(|error| {
            // Half a frame may have gone out, so nothing can follow it.
            let _ = socket.shutdown(std::net::Shutdown::Write);
            match error.kind() {
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => LinkError::Closed,
                ErrorKind::WouldBlock => LinkError::TimedOut,
                _ => error.into(),
            }
        })
    }
}

/// What a rank receives.
#[derive(Debug, PartialEq, Eq)]
pub enum Incoming<M> {
    /// A message from the launcher.
    Launcher(M),
    /// One or more messages from other ranks. These may overtake the launcher's.
    Mail(Vec<Mail>),
}

/// Receives the launcher's messages, in order, and mail.
#[derive(Debug)]
pub struct Receiver {
    link: Channel,
    /// A message that was found behind some mail.
    held: Option<ToRank>,
}

impl Receiver {
    /// Sleeps until something comes. With a deadline in the past, takes only what is there.
    pub fn next<M: DeserializeOwned>(
        &mut self,
        deadline: Instant,
    ) -> Result<Incoming<M>, LinkError> {
        let mut batch = match self.held.take().map_or_else(|| self.next_frame(deadline), Ok)? {
            ToRank::Message(bytes) => return wire::decode(&bytes).map(Incoming::Launcher),
            ToRank::Mail(mail) => vec![mail],
        };
        loop {
            match self.link.take()? {
                Some(ToRank::Mail(mail)) => batch.push(mail),
                other => {
                    self.held = other;
                    return Ok(Incoming::Mail(batch));
                }
            }
        }
    }

    /// Like [`Receiver::next`], for a rank that expects no mail and drops any.
    pub fn recv<M: DeserializeOwned>(&mut self, deadline: Instant) -> Result<M, LinkError> {
        loop {
            if let Incoming::Launcher(message) = self.next(deadline)? {
                return Ok(message);
            }
        }
    }

    fn next_frame<T: DeserializeOwned>(&mut self, deadline: Instant) -> Result<T, LinkError> {
        loop {
            if let Some(frame) = self.link.take()? {
                return Ok(frame);
            }
            if self.link.is_closed() {
                return Err(LinkError::Closed);
            }
            let mut watch = Watch::new();
            self.link.watch(&mut watch, ());
            if !watch.until(deadline).is_empty() {
                self.link.fill();
            } else if Instant::now() >= deadline {
                return Err(LinkError::TimedOut);
            }
        }
    }
}
