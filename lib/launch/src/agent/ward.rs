//! One rank, as its agent sees it.

use std::process::Command;
use std::{env, io};

use rustix::process::Signal;

use super::leftovers::{Leftovers, Sweeper};
use crate::channel::Channel;
use crate::join::{INVITATION_VARIABLE, TOKEN_VARIABLE};
use crate::process::{Link, Process, printable};
use crate::wait::Watch;
use crate::wire::{FromRank, Orders, Seat, Up};
use crate::{Cause, MAX_MESSAGE_BYTES};

const LONGEST_LINE: usize = 4096;

pub struct Ward {
    rank: usize,
    process: Process,
    link: Channel,
    leftovers: Leftovers,
    /// If output is shown: the line that is not yet whole.
    unshown: Option<Vec<u8>>,
    closing: bool,
    /// Why the agent killed it, which says more than "SIGKILL".
    offence: Option<String>,
}

impl Ward {
    pub fn start(seat: &Seat, orders: &Orders) -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let unset_here = orders.environment.iter().filter(|(name, _)| env::var_os(name).is_none());
        command.arg("rank").arg(&orders.role).envs(unset_here.cloned());
        command.env_remove(TOKEN_VARIABLE).env_remove(INVITATION_VARIABLE);
        let (process, mut link) = Process::spawn_linked(command, Link::Input)?;
        link.send(seat);
        Ok(Self {
            rank: seat.rank,
            process,
            link,
            leftovers: Leftovers::default(),
            unshown: orders.show_output.then(Vec::new),
            closing: false,
            offence: None,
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
            self.punish("it stopped reading its messages".to_owned());
        } else {
            self.link.send_bytes(frame);
        }
    }

    pub fn relay(&mut self, launcher: &mut Channel, sweeper: &mut Sweeper) {
        self.link.flush();
        if self.closing {
            self.close();
        }
        self.link.fill();
        self.forward(launcher, |prefix| sweeper.add(prefix));
    }

    fn forward(&mut self, launcher: &mut Channel, mut insure: impl FnMut(&[u8])) {
        loop {
            match self.link.take() {
                Ok(Some(FromRank::Message(bytes))) => launcher.send(&Up::Message(self.rank, bytes)),
                Ok(Some(FromRank::RemoveOnExit(prefix))) => {
                    insure(&prefix);
                    self.leftovers.add(prefix.into_vec());
                }
                Ok(None) => return,
                Err(error) => return self.punish(error.to_string()),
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
            None if unshown.len() > LONGEST_LINE => unshown.len(),
            None => 0,
        };
        if whole > 0 {
            launcher.send(&Up::Output(self.rank, printable(unshown.drain(..whole).as_slice())));
        }
    }

    pub fn report_last_words(&mut self, launcher: &mut Channel) {
        self.relay_output(launcher);
        launcher.send(&Up::LastWords(self.rank, self.process.last_words()));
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

    fn punish(&mut self, offence: String) {
        self.offence.get_or_insert(offence);
        self.kill();
    }

    /// If the rank has ended, passes on its last messages and then its end.
    pub fn report_if_ended(&mut self, launcher: &mut Channel) -> bool {
        if !self.process.has_ended() {
            return false;
        }
        // Any children of its own go with it.
        self.kill();
        while self.offence.is_none() && self.link.fill() {
            self.forward(launcher, |_| ());
        }
        self.relay_output(launcher);
        self.leftovers = Leftovers::default();
        let ending = self.process.ending().unwrap_or(Cause::Exited(-1));
        let cause = self.offence.take().map_or(ending, Cause::Garbled);
        launcher.send(&Up::Ended { rank: self.rank, cause, output: self.process.last_words() });
        true
    }
}
