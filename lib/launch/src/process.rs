//! A child process in a group of its own, and the last of what it printed.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::event::PollFlags;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

use crate::Cause;
use crate::channel::Channel;
use crate::wait::{Poller, Watch};

const TAIL_BYTES: usize = 2048;
const READ_BYTES: usize = 64 << 10;

/// What a child's control link replaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Input,
    InputAndOutput,
}

#[derive(Debug)]
pub struct Process {
    /// Absent once reaped, when its id may belong to someone else.
    child: Option<Child>,
    output: Option<PipeReader>,
    tail: VecDeque<u8>,
    ending: Option<Cause>,
}

impl Process {
    pub fn spawn_linked(mut command: Command, link: Link) -> io::Result<(Self, Channel)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (channel, theirs) = (Channel::socket(ours)?, OwnedFd::from(theirs));
        let stdout = (link == Link::InputAndOutput).then(|| theirs.try_clone()).transpose()?;
        command.stdin(theirs);
        Ok((Self::spawn(command, stdout)?, channel))
    }

    /// Captures standard error, and standard output too unless `stdout` is given.
    fn spawn(mut command: Command, stdout: Option<OwnedFd>) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        let stdout = match stdout {
            Some(stdout) => Stdio::from(stdout),
            None => writer.try_clone()?.into(),
        };
        // Its own group keeps the terminal's Ctrl-C away, and lets one signal reach its children.
        let child = command.stdout(stdout).stderr(writer).process_group(0).spawn()?;
        Ok(Self { child: Some(child), output: Some(reader), tail: VecDeque::new(), ending: None })
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: K) {
        if let Some(output) = &self.output {
            watch.add(key, output.as_fd(), PollFlags::IN);
        }
    }

    pub fn register(&self, poller: &Poller, key: u64) -> io::Result<()> {
        self.output.iter().try_for_each(|output| poller.add_input(output, key))
    }

    /// What it has printed since the last call, up to a pipe's worth.
    pub fn read_output(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let Some(output) = &self.output else { return bytes };
        if output.take(READ_BYTES as u64).read_to_end(&mut bytes).is_ok_and(|n| n < READ_BYTES) {
            self.output = None;
        }
        self.remember(&bytes);
        bytes
    }

    pub fn remember(&mut self, printed: &[u8]) {
        self.tail.extend(&printed[printed.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    pub fn forget_output(&mut self) {
        self.read_output();
        self.tail.clear();
    }

    pub fn last_output(&mut self) -> String {
        self.read_output();
        printable(self.tail.make_contiguous()).trim().to_owned()
    }

    /// Whether it has ended. Until `ending` is called, its group can still be signalled.
    pub fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let look = |child| rustix::process::waitid(WaitId::Pid(Pid::from_child(child)), options);
        !matches!(self.child.as_ref().map(look), Some(Ok(None)))
    }

    /// How it ended, if it has.
    pub fn ending(&mut self) -> Option<Cause> {
        if let Some(status) = self.child.as_mut().and_then(|child| child.try_wait().ok()?) {
            (self.child, self.ending) = (None, Some(status.into()));
        }
        self.ending.clone()
    }

    pub fn signal_group(&self, signal: Signal) {
        if let Some(child) = &self.child {
            let _ = rustix::process::kill_process_group(Pid::from_child(child), signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
        if let Some(mut child) = self.child.take() {
            // A process stuck in a driver ignores even SIGKILL, so nobody may wait for this.
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

/// Another program's output, without anything that a terminal would act on.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// Raises the open-file limit, if need be and as far as allowed, to hold this many children.
pub fn raise_file_limit(children: usize) {
    let wanted = 2 * children as u64 + 512;
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < wanted) {
        let current = Some(maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// The error, with the remedy if it is a limit that the user can raise.
pub fn explain(error: &io::Error) -> String {
    match rustix::io::Errno::from_io_error(error) {
        Some(rustix::io::Errno::MFILE) => format!("{error}; raise the open-file limit (ulimit -n)"),
        Some(rustix::io::Errno::AGAIN) => format!("{error}; raise the process limit (ulimit -u)"),
        _ => error.to_string(),
    }
}
