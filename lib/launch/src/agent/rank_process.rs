//! One rank, as its agent sees it.

use std::process::Command;
use std::{env, io};

use rustix::process::Signal;

use super::cleanup::{Cleaner, TemporaryFiles};
use super::mail::Router;
use crate::channel::Channel;
use crate::join::{CONTACT_VARIABLE, TOKEN_VARIABLE};
use crate::process::{Link, Process, printable};
use crate::wait::Watch;
use crate::wire::{Assignment, FromAgent, FromRank, Start};
use crate::{Cause, MAX_MESSAGE_BYTES, Mail};

const MAX_LINE_BYTES: usize = 4096;

pub struct RankProcess {
    rank: usize,
    process: Process,
    link: Channel,
    temporary_files: TemporaryFiles,
    /// If output is shown: the line that is not yet whole.
    unshown: Option<Vec<u8>>,
    closing: bool,
    /// Why the agent killed it, which says more than "SIGKILL".
    violation: Option<String>,
}

impl RankProcess {
    pub fn start(assignment: &Assignment, start: &Start) -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let unset_here = start.environment.iter().filter(|(name, _)| env::var_os(name).is_none());
        command.arg("rank").arg(&start.role).envs(unset_here.cloned());
        command.env_remove(TOKEN_VARIABLE).env_remove(CONTACT_VARIABLE);
        let (process, mut link) = Process::spawn_linked(command, Link::Input)?;
        link.send(assignment);
        Ok(Self {
            rank: assignment.rank,
            process,
            link,
            temporary_files: TemporaryFiles::default(),
            unshown: start.show_output.then(Vec::new),
            closing: false,
            violation: None,
        })
    }

    pub fn watch<'a, K: Copy>(
        &'a self,
        watch: &mut Watch<'a, K>,
        link: K,
        output: K,
        congested: bool,
    ) {
        if congested {
            self.link.watch_output(watch, link);
        } else {
            self.link.watch(watch, link);
            self.process.watch(watch, output);
        }
    }

    pub fn deliver(&mut self, frame: &[u8]) {
        if self.link.backlog() > MAX_MESSAGE_BYTES {
            self.kill_for("it stopped reading its messages".to_owned());
        } else {
            self.link.queue_bytes(frame);
        }
    }

    pub fn flush(&mut self) {
        if self.link.flush() && self.closing {
            self.close();
        }
    }

    pub fn relay(&mut self, launcher: &mut Channel, router: &mut Router, cleaner: &mut Cleaner) {
        self.link.fill();
        self.forward(launcher, router, |prefix| cleaner.add(prefix));
    }

    fn forward(
        &mut self,
        launcher: &mut Channel,
        router: &mut Router,
        mut on_prefix: impl FnMut(&[u8]),
    ) {
        loop {
            match self.link.take() {
                Ok(Some(FromRank::Message(bytes))) => {
                    launcher.queue(&FromAgent::Message(self.rank, bytes))
                }
                Ok(Some(FromRank::Mail { to, tag, text })) => {
                    router.route(&to, &Mail { from: self.rank, tag, text });
                }
                Ok(Some(FromRank::RemoveOnExit(prefix))) => {
                    on_prefix(&prefix);
                    self.temporary_files.add(prefix.into_vec());
                }
                Ok(None) => return,
                Err(error) => return self.kill_for(error.to_string()),
            }
        }
    }

    pub fn relay_output(&mut self, launcher: &mut Channel) {
        let printed = self.process.read_output();
        let Some(unshown) = &mut self.unshown else { return };
        unshown.extend(printed);
        let whole = match unshown.iter().rposition(|&byte| byte == b'\n') {
            _ if self.process.has_ended() => unshown.len(),
            Some(newline) => newline + 1,
            None if unshown.len() > MAX_LINE_BYTES => unshown.len(),
            None => 0,
        };
        if whole > 0 {
            launcher
                .queue(&FromAgent::Output(self.rank, printable(unshown.drain(..whole).as_slice())));
        }
    }

    pub fn report_last_output(&mut self, launcher: &mut Channel) {
        self.relay_output(launcher);
        launcher.queue(&FromAgent::LastOutput(self.rank, self.process.last_output()));
    }

    /// Closes the link, once the rank has been given all that was sent to it.
    pub fn close(&mut self) {
        self.closing = true;
        if self.link.backlog() == 0 {
            self.link.close_output();
        }
    }

    pub fn kill(&mut self) {
        self.process.signal_group(Signal::KILL);
    }

    fn kill_for(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
        self.kill();
    }

    /// If the rank has ended, passes on its last messages and then its end.
    pub fn report_if_ended(&mut self, launcher: &mut Channel, router: &mut Router) -> bool {
        if !self.process.has_ended() {
            return false;
        }
        // Any children of its own go with it.
        self.kill();
        while self.violation.is_none() && self.link.fill() {
            self.forward(launcher, router, |_| ());
        }
        self.relay_output(launcher);
        self.temporary_files = TemporaryFiles::default();
        let ending = self.process.ending().unwrap_or(Cause::Exited(-1));
        let cause = self.violation.take().map_or(ending, Cause::Garbled);
        launcher.queue(&FromAgent::Ended {
            rank: self.rank,
            cause,
            output: self.process.last_output(),
        });
        true
    }
}
