//! A set of namespaces, kept alive by one process until it is dropped or this process dies.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::process::{Janitor, STEP, poll, read_log};
use crate::scratch::Scratch;

pub(super) struct Namespace {
    holder: Janitor,
    log: PathBuf,
}

impl Namespace {
    /// Runs `unshare` with a program that makes `NAME.ready` and then waits for its input to close.
    pub(super) fn start(scratch: &Scratch, name: &str, unshare: &mut Command) -> Result<Self> {
        let log = scratch.path().join(format!("{name}.log"));
        let file = File::create(&log)?;
        unshare.env("PATH", super::SYSTEM_PATH).current_dir(scratch.path());
        Ok(Self { holder: Janitor::spawn(unshare.stdout(file.try_clone()?).stderr(file))?, log })
    }

    pub(super) fn await_ready(&mut self) -> Result<()> {
        let ready = self.log.with_extension("ready");
        let outcome = poll(STEP, || match self.holder.0.try_wait()? {
            Some(status) => bail!("it ended with {status}"),
            None => Ok(ready.exists().then_some(())),
        });
        outcome.and_then(|ready| ready.context("it took too long")).with_context(|| {
            let name = self.log.file_stem().unwrap_or_default().display();
            let sshd = read_log(self.log.with_extension("sshd"));
            format!("{name} did not come up:\n{}{sshd}", read_log(&self.log))
        })
    }

    pub(super) fn pid(&self) -> u32 {
        self.holder.0.id()
    }

    /// Each step replaces the last, so the child that is spawned becomes `program` itself.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        // Entering a mount namespace forgets the current folder unless it is named.
        let enter = r#"exec nsenter --target "$0" --net --mount --uts --ipc --wdns="$PWD" -- "$@""#;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", enter]).arg(self.pid().to_string()).arg(program);
        command
    }

    /// The processes in the network namespace, other than its holder.
    pub(super) fn processes(&self) -> Result<Vec<u32>> {
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net"));
        let own = network(self.pid())?;
        let entries = fs::read_dir("/proc")?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(pids
            .filter(|&pid| pid != self.pid() && network(pid).is_ok_and(|it| it == own))
            .collect())
    }
}
