//! A job that can be held at any phase.
//!
//! Its standard error is a socket that queues one line. While a line of `--verbose` stays unread,
//! the launcher goes through that phase and then blocks, so even the shortest can be struck.

use crate::cases::{Launcher, Subcommand};
use crate::stage::{LAUNCHER_HOST, Stage, command_line};
use crate::support::{DEADLINE, Running, children, status};
use anyhow::{Context, Result, bail, ensure};
use fabbench_lab::{Output, shell_code};
use rustix::net::RecvFlags;
use rustix::thread::move_into_link_name_space;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const PAUSE: Duration = Duration::from_millis(20);

pub struct Job<'a> {
    stage: &'a Stage,
    /// The launcher, or the `salloc` around it.
    child: Child,
    follower: Option<Running>,
    log: UnixDatagram,
    heard: String,
    folder: TempDir,
}

impl<'a> Job<'a> {
    pub fn start(stage: &'a Stage, arguments: &str) -> Result<Self> {
        Self::start_printing_to(stage, arguments, None)
    }

    pub fn start_printing_to(stage: &'a Stage, arguments: &str, to: Option<Stdio>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (log, stderr) = one_line_socket(stage, &folder.path().join("stderr"))?;
        let file = File::create(folder.path().join("stdout"))?;
        let verbose = if stage.subcommand == Subcommand::Accept { "" } else { "--verbose" };
        let (mut launcher, mut follower) = stage.commands(&format!("{verbose} {arguments}"))?;
        launcher.stdin(Stdio::null()).stdout(to.unwrap_or(file.into())).stderr(stderr);
        let (child, follower) = (launcher.spawn()?, follower.as_mut().map(Running::start));
        Ok(Self { stage, child, follower, log, heard: String::new(), folder })
    }

    /// Lets the job go on until it announces `phase`.
    pub fn hold_at(&mut self, phase: &str) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < DEADLINE {
            let ended = self.child.try_wait()?.is_some();
            match self.line(RecvFlags::PEEK) {
                Some(line) if line.contains(&format!("s] {phase}")) || line.starts_with(phase) => {
                    return Ok(());
                }
                Some(_) => drop(self.release()),
                None if ended => break,
                None => {}
            }
        }
        bail!("it never got to {phase:?}:\n{}", self.heard)
    }

    /// Reads one line, if one comes soon.
    pub fn release(&mut self) -> bool {
        self.line(RecvFlags::empty()).map(|line| self.heard += &line).is_some()
    }

    fn line(&self, flags: RecvFlags) -> Option<String> {
        let mut line = [0; 16 << 10];
        let (length, _) = rustix::net::recv(&self.log, &mut line, flags).ok()?;
        Some(String::from_utf8_lossy(&line[..length]).into_owned())
    }

    /// Lets the job run to its end, which must come by the deadline.
    pub fn finish(&mut self, deadline: Duration) -> Result<Output> {
        let start = Instant::now();
        loop {
            let ended = self.child.try_wait()?;
            if let (false, Some(status)) = (self.release(), ended) {
                let stdout = fs::read_to_string(self.folder.path().join("stdout"))?;
                return Ok(Output { code: shell_code(status), stdout, stderr: self.heard.clone() });
            }
            ensure!(start.elapsed() < deadline, "no end within {deadline:?}:\n{}", self.heard);
        }
    }

    pub fn launcher(&self) -> Result<u32> {
        match self.stage.launcher {
            Launcher::Srun => {
                within(DEADLINE, "salloc's command", || Ok(children(self.child.id()).pop()))
            }
            _ => Ok(self.child.id()),
        }
    }

    /// Rank 1, once it has started.
    pub fn last_rank(&self) -> Result<u32> {
        let [first, second] = self.stage.hosts;
        let follower = self.follower.as_ref().map(|follower| follower.child.id());
        let count = if first == second && follower.is_none() { 2 } else { 1 };
        let ending = format!(" rank {}", self.stage.subcommand.name());
        within(DEADLINE, "rank 1 to start", || {
            let mut ranks = self.stage.processes(second)?;
            ranks.retain(|&id| command_line(id).ends_with(&ending));
            ranks.retain(|&id| follower.is_none_or(|agent| parent(id).ok() == Some(agent)));
            // An agent's children are listed in the order of their birth.
            let Some(&one) = ranks.first().filter(|_| ranks.len() == count) else {
                return Ok(None);
            };
            let born = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent(one)?))?;
            Ok(born.split_whitespace().flat_map(str::parse).rfind(|id| ranks.contains(id)))
        })
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn parent(process: u32) -> Result<u32> {
    Ok(status(process, "PPid").context("it has ended")?.parse()?)
}

/// Polls until `found` gives something.
pub fn within<T>(
    deadline: Duration,
    what: &str,
    mut found: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = found()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < deadline, "waited {deadline:?} for {what}");
        thread::sleep(PAUSE.max(start.elapsed() / 10));
    }
}

/// A socket takes the length of its queue from the network namespace that it is made in.
fn one_line_socket(stage: &Stage, path: &Path) -> Result<(UnixDatagram, OwnedFd)> {
    const QUEUE_LENGTH: &str = "/proc/sys/net/unix/max_dgram_qlen";
    let network = File::open(format!("/proc/{}/ns/net", stage.resident(LAUNCHER_HOST)?))?;
    let on_the_host = || {
        move_into_link_name_space(network.as_fd(), None)?;
        let usual = fs::read(QUEUE_LENGTH)?;
        fs::write(QUEUE_LENGTH, "0")?;
        let reader = UnixDatagram::bind(path);
        fs::write(QUEUE_LENGTH, usual).and(reader)
    };
    let reader = thread::scope(|scope| scope.spawn(on_the_host).join().unwrap())?;
    reader.set_read_timeout(Some(PAUSE))?;
    let writer = UnixDatagram::unbound()?;
    writer.connect(path)?;
    Ok((reader, writer.into()))
}
