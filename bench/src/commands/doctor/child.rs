//! Runs one probe in a child process, and ends it if it stalls.

use super::probe::{ANSWER_MARK, Answer, Task};
use crate::protocol::probe::EndResult;
use fabbench_doctor::{Probe, ProbeResult, ProbeStatus};
use fabbench_launch::Cause;
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Discovery that has slept this long is waiting for something that will not come. Time spent on
/// a CPU, in its queue or on a disk does not count, so a loaded host is not accused.
const MOST_SLEEP: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const OUTPUT_TAIL_BYTES: u64 = 64 << 10;
const QUOTED_CHARACTERS: usize = 200;

/// Runs a task. `mail` joins the two ends of a transfer.
pub fn run(task: &Task, mail: Option<UnixStream>) -> EndResult {
    supervise(task, mail).unwrap_or_else(|error| {
        let why = format!("cannot run a child process: {error}");
        EndResult { result: ProbeResult::not_run(task.probe.clone(), why), peer_gave_up: false }
    })
}

fn supervise(task: &Task, mail: Option<UnixStream>) -> io::Result<EndResult> {
    let output = File::from(memfd_create("probe", MemfdFlags::CLOEXEC)?);
    let started = Instant::now();
    let mut child = spawn(task, mail, &output)?;
    let (status, asleep) = watch(&mut child, task)?;
    let seconds = started.elapsed().as_secs_f64();
    let (answer, printed) = read_output(&output)?;
    let (status, peer_gave_up) = answer.unwrap_or_else(|| match status {
        Some(status) => {
            (ProbeStatus::Crashed(format!("its process {}", Cause::from(status))), false)
        }
        None => (ProbeStatus::Stalled, false),
    });
    let (probe, asleep_seconds) = (task.probe.clone(), asleep.as_secs_f64());
    let result = ProbeResult { probe, status, seconds, asleep_seconds, printed };
    Ok(EndResult { result, peer_gave_up })
}

fn spawn(task: &Task, mail: Option<UnixStream>, output: &File) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["probe", &serde_json::to_string(task)?]);
    // Otherwise PSM catches signals and leaves backtrace files.
    command.env("IPATH_NO_BACKTRACE", "1").env_remove("HFI_BACKTRACE");
    if task.probe == Probe::AllProviders {
        command.env_remove("FI_PROVIDER");
    }
    command.stdin(mail.map_or(Stdio::null(), |socket| OwnedFd::from(socket).into()));
    command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()
}

/// Waits for the child, and returns its status (`None` if it had to be ended) and how long it slept.
fn watch(child: &mut Child, task: &Task) -> io::Result<(Option<ExitStatus>, Duration)> {
    // The end of a transfer sleeps, rightly, while it waits for the other. So does a GPU's driver.
    let most_sleep = if matches!(task.probe, Probe::Loopback(_) | Probe::GpuMemory { .. }) {
        task.timeout
    } else {
        MOST_SLEEP
    };
    let (started, mut asleep) = (Instant::now(), Duration::ZERO);
    while started.elapsed() < task.timeout && asleep < most_sleep {
        let polled = Instant::now();
        std::thread::sleep(POLL_INTERVAL);
        if let Some(status) = child.try_wait()? {
            return Ok((Some(status), asleep));
        }
        if is_asleep(child) {
            // A long gap means that this process was held up, and says little about the child.
            asleep += polled.elapsed().min(10 * POLL_INTERVAL);
        }
    }
    child.kill()?;
    // A process stuck inside a driver outlives even this, so the wait is short.
    let killed = Instant::now();
    while child.try_wait()?.is_none() && killed.elapsed() < 40 * POLL_INTERVAL {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok((None, asleep))
}

fn is_asleep(child: &Child) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap_or_default();
    stat.rsplit_once(") ").is_none_or(|(_, state)| state.starts_with('S'))
}

/// The probe's answer, and the last line that the library printed.
fn read_output(output: &File) -> io::Result<(Option<Answer>, Option<String>)> {
    let size = output.metadata()?.len();
    let mut tail = vec![0; size.min(OUTPUT_TAIL_BYTES) as usize];
    output.read_exact_at(&mut tail, size.saturating_sub(OUTPUT_TAIL_BYTES))?;
    let text = String::from_utf8_lossy(&tail);
    let answer =
        text.lines().find_map(|line| serde_json::from_str(line.strip_prefix(ANSWER_MARK)?).ok());
    let printed = text
        .lines()
        .map(str::trim)
        .rfind(|line| !line.is_empty() && !line.starts_with(ANSWER_MARK));
    Ok((answer, printed.map(|line| line.chars().take(QUOTED_CHARACTERS).collect())))
}

/// Of the two ends of a transfer, the one whose result explains the other's.
pub fn first_cause([first, second]: [EndResult; 2]) -> ProbeResult {
    let order = |end: &EndResult| match &end.result.status {
        ProbeStatus::Succeeded(_) => (4, None),
        ProbeStatus::Failed(_) if end.peer_gave_up => (3, None),
        ProbeStatus::Failed(refusal) => (2, refusal.failed_bytes),
        ProbeStatus::Stalled => (1, None),
        ProbeStatus::Crashed(_) | ProbeStatus::LoadFailed(_) | ProbeStatus::NotRun(_) => (0, None),
    };
    if order(&second) < order(&first) { second.result } else { first.result }
}
