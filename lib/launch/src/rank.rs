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

use crate::LinkError;
use crate::channel::Channel;
use crate::wait::{Watch, after};
use crate::wire::{self, FromRank, Seat};

/// How long a rank waits on an agent that neither reads nor writes.
const AGENT_PATIENCE: Duration = Duration::from_secs(60);

/// A rank's place in its job, and its link to the launcher.
#[derive(Debug)]
pub struct RankLink {
    /// This rank's number, from 0.
    pub rank: usize,
    /// How many ranks the job has.
    pub size: usize,
    /// This rank's number among those on its host.
    pub local_rank: usize,
    /// How many ranks share its host.
    pub local_count: usize,
    /// Its host, as the user named it.
    pub host: String,
    /// Sends to the launcher.
    pub sender: Sender,
    /// Receives from the launcher.
    pub receiver: Receiver,
}

impl RankLink {
    /// Takes over the link that the agent passed as standard input, and ties this process's life
    /// to the agent's. Call it once, first, from the main thread.
    pub fn inherit() -> Result<Self, LinkError> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_write_timeout(Some(AGENT_PATIENCE)).map_err(|_| {
            io::Error::other("ranks are started by the launcher, and cannot be run by hand")
        })?;
        // Unlike a closed link, this also ends a rank that is stopped or spinning.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
            .map_err(io::Error::from)?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?).map_err(io::Error::from)?;
        let mut receiver = Receiver(Channel::reading(socket.try_clone()?.into()));
        let Seat { rank, size, local_rank, local_count, host } =
            receiver.next_frame(after(AGENT_PATIENCE))?;
        let sender = Sender(Arc::new(Mutex::new(socket)));
        Ok(Self { rank, size, local_rank, local_count, host, sender, receiver })
    }
}

/// Sends messages to the launcher. Clones may be used from any thread.
#[derive(Debug, Clone)]
pub struct Sender(Arc<Mutex<UnixStream>>);

impl Sender {
    /// Sends one message. It arrives even if this rank exits straight afterwards.
    pub fn send(&self, message: &impl Serialize) -> Result<(), LinkError> {
        self.write(&FromRank::Message(wire::encode(message)?))
    }

    /// Has the agent remove this user's files whose absolute path starts with `prefix` once this
    /// rank has ended, however it ends. The prefix must include the start of a file name.
    pub fn remove_on_exit(&self, prefix: impl AsRef<Path>) -> Result<(), LinkError> {
        self.write(&FromRank::RemoveOnExit(ByteBuf::from(prefix.as_ref().as_os_str().as_bytes())))
    }

    fn write(&self, envelope: &FromRank) -> Result<(), LinkError> {
        let frame = wire::frame(envelope);
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        socket.write_all(&frame).map_err(|error| {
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

/// Receives the launcher's messages, in order.
#[derive(Debug)]
pub struct Receiver(Channel);

impl Receiver {
    /// Sleeps until the next message. With a deadline in the past, takes one only if it is there.
    pub fn recv<M: DeserializeOwned>(&mut self, deadline: Instant) -> Result<M, LinkError> {
        wire::decode(&self.next_frame::<ByteBuf>(deadline)?)
    }

    fn next_frame<T: DeserializeOwned>(&mut self, deadline: Instant) -> Result<T, LinkError> {
        loop {
            if let Some(frame) = self.0.take()? {
                return Ok(frame);
            }
            if self.0.is_closed() {
                return Err(LinkError::Closed);
            }
            let mut watch = Watch::new();
            self.0.watch(&mut watch, ());
            if !watch.until(deadline).is_empty() {
                self.0.fill();
            } else if Instant::now() >= deadline {
                return Err(LinkError::TimedOut);
            }
        }
    }
}
