use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

pub const FIXTURE: &str = env!("CARGO_BIN_EXE_launch-fixture");
pub const TOKEN: &str = "0123456789abcdef";

/// Adds `launch ARGUMENTS`, and hides any scheduler under which the tests run.
pub fn launching(mut command: Command, arguments: &str) -> Command {
    command.arg("launch").args(shell_words::split(arguments).unwrap());
    for name in [
        "SLURM_JOB_ID",
        "SLURM_PROCID",
        "PBS_NODEFILE",
        "LSB_DJOB_HOSTFILE",
        "LSB_MCPU_HOSTS",
        "XDG_CACHE_HOME",
    ] {
        command.env_remove(name);
    }
    command
}

pub fn launch(arguments: &str) -> Command {
    launching(Command::new(FIXTURE), arguments)
}

pub fn run(command: &mut Command) -> Ended {
    Running::start(command).end()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(50);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn await_gone(pids: &[u32]) {
    eventually("every process ends", || !pids.iter().copied().any(is_running));
}

pub fn files_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// A launcher in its own process group, as a shell would start it.
pub struct Running {
    child: Child,
    folder: TempDir,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err")).process_group(0);
        Self { child: command.spawn().unwrap(), folder }
    }

    /// Starts a `--hold` job and waits until all its orders have been answered.
    pub fn ready(command: &mut Command) -> Self {
        let mut running = Self::start(command);
        running.await_ready();
        running
    }

    pub fn await_ready(&mut self) {
        eventually("the job starts", || {
            let ended = self.child.try_wait().unwrap().is_some();
            let ready = self.read("out").contains("ready\n");
            assert!(ready || !ended, "it ended early: {}", self.read("err"));
            ready
        });
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The ids printed after `word`: "pid" for ranks, "agent" or "child".
    pub fn pids(&self, word: &str) -> Vec<u32> {
        let out = self.read("out");
        let words: Vec<_> = out.split_whitespace().collect();
        words
            .windows(2)
            .filter(|pair| pair[0] == word)
            .map(|pair| pair[1].parse().unwrap())
            .collect()
    }

    /// Waits for the launcher, and then for every process that it reported.
    pub fn end(mut self) -> Ended {
        eventually("the launcher ends", || self.child.try_wait().unwrap().is_some());
        await_gone(&["pid", "agent", "child"].map(|word| self.pids(word)).concat());
        Ended {
            status: self.child.wait().unwrap().code(),
            out: self.read("out"),
            err: self.read("err"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ended {
    #[track_caller]
    pub fn lines(&self, prefix: &str) -> Vec<&str> {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.out.lines().filter_map(|line| line.strip_prefix(prefix)).collect()
    }

    /// Each rank as "HOST RANK/SIZE local RANK/COUNT".
    #[track_caller]
    pub fn places(&self) -> Vec<&str> {
        self.lines("rank ").iter().map(|line| line.split(" pid").next().unwrap()).collect()
    }

    #[track_caller]
    pub fn replies(&self) -> Vec<&str> {
        self.lines("reply ")
    }

    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, Some(status), "{self:#?}");
        for word in words {
            assert!(self.err.contains(word), "{word:?} is not in:\n{}", self.err);
        }
    }
}
