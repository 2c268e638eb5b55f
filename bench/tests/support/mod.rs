//! Runs the fabbench binary and reads what it saved.

use fabbench_lab::{Output, shell_code, workspace_root};
use fabbench_model::{Fabric, Host};
use fabbench_results::{Row, Run};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const FABBENCH: &str = env!("CARGO_BIN_EXE_fabbench");
/// Far beyond what any test needs, so that only a hang meets it.
pub const DEADLINE: Duration = Duration::from_secs(300);

/// `fabbench` with arguments that hold no spaces.
pub fn fabbench(arguments: &str) -> Command {
    let mut command = Command::new(FABBENCH);
    command.args(arguments.split_whitespace());
    command
}

/// Runs a command in a folder of its own, where a run is saved by default.
pub fn run(command: &mut Command) -> Ended {
    Running::start(command).wait()
}

/// Runs fabbench with these hosts of the adapter model behind `--ssh`.
pub fn run_on_model(hosts: impl IntoIterator<Item = Host>, arguments: &str) -> (Ended, Fabric) {
    let mut fabric = Fabric::new();
    for host in hosts {
        fabric.add(host);
    }
    (run(fabbench(arguments).arg("--ssh").arg(fabric.ssh())), fabric)
}

/// Whether the loader knows a library, such as `libfabric.so.1`.
pub fn has_library(name: &str) -> bool {
    let listed = Command::new("/sbin/ldconfig").arg("-p").output();
    listed.is_ok_and(|listed| String::from_utf8_lossy(&listed.stdout).contains(name))
}

/// Runs its arguments where libpsm2 starts without an adapter, and `/dev/shm` is private.
pub fn placeholder() -> Command {
    Command::new(workspace_root().join("tools/test-support/psm2/with-psm2-placeholder"))
}

/// Whether libpsm2 can run under the [`placeholder`].
pub fn has_psm2() -> bool {
    has_library("libpsm2.so.2") && run(placeholder().arg("true")).output.success()
}

/// Polls until `found` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Running {
    pub child: Child,
    folder: Option<TempDir>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(file("stdout"))
            .stderr(file("stderr"));
        Self { child: command.spawn().unwrap(), folder: Some(folder) }
    }

    pub fn read(&self, stream: &str) -> String {
        let path = self.folder.as_ref().unwrap().path().join(stream);
        String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        eventually(text, || {
            let ended = self.child.try_wait().unwrap();
            let found = self.read("stdout").contains(text);
            assert!(found || ended.is_none(), "it ended early: {}", self.read("stderr"));
            found.then_some(())
        });
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let code = shell_code(eventually("fabbench to end", || self.child.try_wait().unwrap()));
        let output = Output { code, stdout: self.read("stdout"), stderr: self.read("stderr") };
        Ended { output, folder: self.folder.take().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ended {
    pub output: Output,
    pub folder: TempDir,
}

impl Ended {
    pub fn run_folder(&self) -> PathBuf {
        let runs = fs::read_dir(self.folder.path().join("fabbench-results"));
        runs.unwrap_or_else(|_| panic!("nothing was saved: {}", self.output))
            .next()
            .unwrap()
            .unwrap()
            .path()
    }

    /// The saved run, whether or not it is complete.
    pub fn saved(&self) -> Run {
        Run::open(&self.run_folder()).unwrap()
    }

    /// The rows of a run that must have gone well.
    #[track_caller]
    pub fn rows(&self) -> Vec<Row> {
        assert_eq!(self.output.code, 0, "{}", self.output);
        let run = self.saved();
        assert!(run.info.complete && !run.rows.is_empty(), "{}", self.output);
        run.rows
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, phrases: &[&str]) {
        assert_failed(&self.output, code, phrases);
    }

    /// The same for standard output.
    #[track_caller]
    pub fn assert_printed(&self, code: i32, phrases: &[&str]) {
        assert_eq!(self.output.code, code, "{}", self.output);
        for phrase in phrases {
            assert!(self.output.stdout.contains(phrase), "no {phrase:?} in {}", self.output);
        }
    }
}

#[track_caller]
pub fn assert_failed(output: &Output, code: i32, phrases: &[&str]) {
    assert_eq!(output.code, code, "{output}");
    for phrase in phrases {
        assert!(output.stderr.contains(phrase), "no {phrase:?} in {output}");
    }
}

pub fn children(process: u32) -> Vec<u32> {
    let has_parent =
        |id: &u32| status(*id, "PPid").is_some_and(|parent| parent == process.to_string());
    let mut ids: Vec<u32> = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    ids.retain(has_parent);
    ids
}

/// A field of `/proc/PID/status`, while the process exists.
pub fn status(process: u32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn is_alive(process: u32) -> bool {
    status(process, "State").is_some_and(|state| !state.starts_with('Z'))
}

pub fn signal(process: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(process as i32).unwrap(), signal)
        .unwrap();
}
