//! Running programs on this machine, with deadlines and without leaving any behind.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

/// The deadline for a step of setting up that normally takes well under a second.
pub(crate) const STEP: Duration = Duration::from_secs(60);

/// What a finished command left.
#[derive(Clone, Debug)]
pub struct Output {
    /// The exit status, or 128 plus the number of the signal that ended it.
    pub code: i32,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Output {
    /// Whether the status is 0.
    pub fn success(&self) -> bool {
        self.code == 0
    }

    /// Standard output if the status is 0, else an error that shows both streams.
    pub fn checked(self) -> Result<String> {
        ensure!(self.success(), "{self}");
        Ok(self.stdout)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}\n--- stdout\n{}--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}

/// Asks `probe` until it has an answer; `None` once the deadline has passed.
pub(crate) fn poll<T>(
    deadline: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = probe()?;
        if answer.is_some() || start.elapsed() >= deadline {
            return Ok(answer);
        }
        // Slower as time passes: each wake-up takes a core from whatever is being measured.
        let pause = start.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// What has been written to a log so far, which may be nothing.
pub(crate) fn read_log(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// A status as a shell reports it: 128 plus the signal's number, if one ended the process.
pub fn shell_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Runs a command to its end, or kills it at the deadline.
pub(crate) fn output(command: &mut Command, deadline: Duration) -> Result<Output> {
    // Files, not pipes: a background process that inherits them cannot hold up the wait.
    let logs = [NamedTempFile::new()?, NamedTempFile::new()?];
    command.stdin(Stdio::null()).stdout(logs[0].reopen()?).stderr(logs[1].reopen()?);
    let mut child = command.spawn().with_context(|| cannot_start(command))?;
    let status = poll(deadline, || Ok(child.try_wait()?))?;
    let [stdout, stderr] = logs.map(read_log);
    let Some(status) = status else {
        child.kill()?;
        child.wait()?;
        bail!("{command:?} did not end within {deadline:?}; it wrote:\n{stdout}{stderr}");
    };
    Ok(Output { code: shell_code(status), stdout, stderr })
}

/// Runs a command that must succeed, and returns its standard output.
pub(crate) fn check(command: &mut Command, deadline: Duration) -> Result<String> {
    output(command, deadline)?.checked().with_context(|| format!("{command:?} failed"))
}

fn cannot_start(command: &Command) -> String {
    let program = command.get_program().display();
    format!("cannot start {program}; `cargo xtask setup` installs what the lab needs")
}

/// A child that is killed when this is dropped or when this process dies, however it dies.
pub(crate) struct Tethered {
    pub(crate) child: Child,
    _parent_thread: mpsc::Sender<()>,
}

impl Tethered {
    pub(crate) fn spawn(
        program: impl AsRef<OsStr>,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Self> {
        let mut command = Command::new("setpriv");
        configure(command.args(["--pdeathsig", "KILL", "--"]).arg(program));
        let failure = cannot_start(&command);
        // The kernel sends that signal when the spawning *thread* ends, and guests may outlive
        // the test that booted them. So each child gets a thread that lasts as long as it must.
        let (spawned, child) = mpsc::channel();
        let (parent_thread, dropped) = mpsc::channel();
        thread::spawn(move || {
            let _ = spawned.send(command.spawn());
            let _ = dropped.recv();
        });
        Ok(Self { child: child.recv()?.context(failure)?, _parent_thread: parent_thread })
    }
}

impl Drop for Tethered {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A child that cleans up and exits when its standard input closes, as it does if we are killed.
pub(crate) struct Janitor(pub(crate) Child);

impl Janitor {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        // In a group of its own, it survives a Ctrl-C or a kill aimed at ours.
        command.stdin(Stdio::piped()).process_group(0);
        Ok(Self(command.spawn().with_context(|| cannot_start(command))?))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = poll(STEP, || Ok(self.0.try_wait()?));
    }
}
