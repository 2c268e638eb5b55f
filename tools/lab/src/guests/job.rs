//! A command in a guest. Its text, streams and status pass through files in the scratch folder.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::machine::Machine;
use crate::process::{Output, read_log};
use crate::scratch::Scratch;

/// A command that runs in a guest. Dropping it before it ends kills its process group.
pub struct Job<'a> {
    machine: &'a Machine,
    name: String,
    stem: PathBuf,
}

impl<'a> Job<'a> {
    pub(super) fn start(machine: &'a Machine, scratch: &Scratch, command: &str) -> Result<Self> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let name = format!("job{}", STARTED.fetch_add(1, Ordering::Relaxed));
        let stem = scratch.write(&format!("{name}.command"), command)?;
        machine.tell(&format!("run {name}"))?;
        Ok(Self { machine, name, stem })
    }

    /// Sends a signal, named like `INT` or `STOP`, to the command's process group.
    pub fn signal(&self, signal: &str) -> Result<()> {
        let is_word = !signal.is_empty() && signal.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(is_word, "{signal:?} is not a signal's name");
        self.machine.tell(&format!("signal {} {signal}", self.name))
    }

    /// The files on this machine that grow with standard output and standard error.
    pub fn logs(&self) -> [PathBuf; 2] {
        ["stdout", "stderr"].map(|stream| self.stem.with_extension(stream))
    }

    /// Waits up to `timeout` for the status, and leaves the command running if there is none yet.
    pub fn status(&self, timeout: Duration) -> Result<Option<i32>> {
        self.machine.await_answer(timeout, || self.code())
    }

    /// Waits for the command to end. At the deadline it is killed, and the error shows its output.
    pub fn wait(self, deadline: Duration) -> Result<Output> {
        let code = self.status(deadline)?;
        let [stdout, stderr] = self.logs().map(read_log);
        let Some(code) = code else {
            bail!(
                "`{}` did not end on guest {} within {deadline:?}; it wrote:\n{stdout}{stderr}\n{}",
                read_log(&self.stem),
                self.machine.name,
                self.machine.console()
            );
        };
        Ok(Output { code, stdout, stderr })
    }

    fn code(&self) -> Option<i32> {
        let line = fs::read_to_string(self.stem.with_extension("status")).ok()?;
        line.strip_suffix('\n')?.parse().ok()
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if self.code().is_none() {
            let _ = self.signal("KILL");
        }
    }
}
