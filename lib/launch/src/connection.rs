//! The launcher's connection to one agent.

use std::env;
use std::io;
use std::process::Command;

use rustix::process::Signal;

use crate::channel::Channel;
use crate::process::{Link, Process};
use crate::ssh::Ssh;
use crate::wait::Watch;

#[derive(Debug)]
pub struct Connection {
    pub link: Channel,
    /// The agent itself or its ssh client. Absent for an agent that connected by TCP.
    pub process: Option<Process>,
    /// What to call `process` in messages.
    program: String,
    /// Whether `process` is known to have ended.
    ended: bool,
    /// The signal that ends `process` at once.
    fatal: Signal,
}

/// Which of a connection's descriptors is ready.
#[derive(Clone, Copy)]
pub enum Side {
    Link,
    Output,
}

impl Connection {
    pub fn local() -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("agent");
        Self::spawn(command, Link::InputAndOutput, "the agent")
    }

    pub fn through(ssh: &Ssh, host: &str) -> io::Result<Self> {
        let mut peer = Self::spawn(ssh.command(host), Link::InputAndOutput, ssh.name())?;
        peer.link.send_bytes(ssh.script.as_bytes());
        Ok(peer)
    }

    /// Not an agent, but watched and ended like one. Given SIGTERM, it cancels its step.
    pub fn srun(command: Command) -> io::Result<Self> {
        Ok(Self { fatal: Signal::TERM, ..Self::spawn(command, Link::Input, "srun")? })
    }

    pub fn accepted(link: Channel) -> Self {
        Self { link, process: None, program: String::new(), ended: false, fatal: Signal::KILL }
    }

    fn spawn(command: Command, link: Link, program: &str) -> io::Result<Self> {
        let (process, link) = Process::spawn_linked(command, link)?;
        Ok(Self { process: Some(process), program: program.to_owned(), ..Self::accepted(link) })
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: impl Fn(Side) -> K) {
        self.link.watch(watch, key(Side::Link));
        if let Some(process) = &self.process {
            process.watch(watch, key(Side::Output));
        }
    }

    pub fn service(&mut self, side: Side) {
        match (side, &mut self.process) {
            (Side::Output, Some(process)) => drop(process.read_output()),
            _ => drop((self.link.flush(), self.link.fill())),
        }
    }

    /// Looks, after a SIGCHLD, whether it was this connection's process, and if so reads what it left.
    pub fn notice_exit(&mut self) -> bool {
        self.ended = self.process.as_mut().is_some_and(|process| process.ending().is_some());
        while self.ended && self.link.fill() {}
        self.ended
    }

    /// How the connection ended, if it has. A closed link alone does not say why, so where there is
    /// a process this waits for its status.
    pub fn ending(&mut self) -> Option<String> {
        match &mut self.process {
            Some(process) if self.ended => Some(format!("{} {}", self.program, process.ending()?)),
            Some(_) => None,
            None => self.link.is_closed().then(|| "its agent closed the connection".to_owned()),
        }
    }

    pub fn last_output(&mut self) -> String {
        self.process.as_mut().map(Process::last_output).unwrap_or_default()
    }

    pub fn kill(&self) {
        self.link.close_output();
        if let Some(process) = &self.process {
            process.signal_group(self.fatal);
        }
    }
}
