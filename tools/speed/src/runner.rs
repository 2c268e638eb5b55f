//! Runs the tools' programs and reads what they print.

use anyhow::{Context, Result, ensure};
use fabbench_lab::workspace_root;
use fabbench_results::{Row, Run};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;

/// Seconds after which any one program is taken to hang.
const DEADLINE: &str = "300";

/// One MPI with its benchmarks.
pub struct Mpi {
    pub name: String,
    pub folder: PathBuf,
}

pub struct Runner {
    pub fabbench: PathBuf,
    mpis: Vec<Mpi>,
    scratch: TempDir,
}

impl Runner {
    pub fn new(fabbench: PathBuf, mpi_folders: &[PathBuf]) -> Result<Self> {
        let mpi = |folder: &PathBuf| {
            let version = output(Command::new(folder.join("mpirun")).arg("--version"))?;
            let name = version
                .lines()
                .next()
                .unwrap_or_default()
                .replace("mpirun", "")
                .replace(['(', ')'], "");
            Ok(Mpi { name: name.trim().to_owned(), folder: std::path::absolute(folder)? })
        };
        let runner = Self {
            fabbench,
            mpis: mpi_folders.iter().map(mpi).collect::<Result<_>>()?,
            scratch: tempfile::tempdir()?,
        };
        runner.compile("host", &[])?;
        Ok(runner)
    }

    /// The MPIs that have `program`. It is an error if none has.
    pub fn mpis_with(&self, program: &str) -> Result<Vec<&Mpi>> {
        let found: Vec<_> =
            self.mpis.iter().filter(|mpi| mpi.folder.join(program).exists()).collect();
        ensure!(!found.is_empty(), "no --mpi folder holds {program}");
        Ok(found)
    }

    /// Builds one of the programs in floors/.
    pub fn compile(&self, floor: &str, libraries: &[&str]) -> Result<PathBuf> {
        let (source, program) = (
            workspace_root().join(format!("tools/speed/floors/{floor}.c")),
            self.scratch.path().join(floor),
        );
        output(Command::new("cc").args(["-O2", "-o"]).arg(&program).arg(source).args(libraries))?;
        Ok(program)
    }

    /// (size, half a round trip in microseconds) from floors/host.c.
    pub fn floor(&self, kind: &str, sizes: &[u64]) -> Result<Vec<(u64, f64)>> {
        let text = output(
            Command::new(self.scratch.path().join("host"))
                .arg(kind)
                .args(sizes.iter().map(u64::to_string)),
        )?;
        let line = |line: &str| {
            line.split_once(' ').and_then(|(size, time)| size.parse().ok().zip(time.parse().ok()))
        };
        text.lines()
            .map(line)
            .collect::<Option<_>>()
            .with_context(|| format!("the floor printed {text}"))
    }

    /// A line of shell that runs fabbench and prints its rows.
    pub fn fabbench(&self, arguments: &str) -> String {
        format!("{:?} {arguments} --no-save --format csv", self.fabbench)
    }

    /// The rows in what fabbench, OSU, IMB or perftest printed.
    pub fn rows(&self, printed: &str) -> Result<Vec<Row>> {
        let log = self.scratch.path().join("log");
        std::fs::write(&log, printed)?;
        Ok(Run::open(&log).with_context(|| format!("it printed:\n{printed}"))?.rows)
    }
}

impl Mpi {
    /// A line of shell that runs two ranks of one of its programs.
    pub fn run(&self, options: &str, program_and_arguments: &str) -> String {
        self.launch(options, &format!("{:?}/{program_and_arguments}", self.folder))
    }

    /// The same for any command.
    pub fn launch(&self, options: &str, command: &str) -> String {
        let as_root = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";
        format!("{as_root} {:?} -np 2 {options} {command}", self.folder.join("mpirun"))
    }
}

/// A command that runs one line of shell, under a deadline.
pub fn shell(line: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args([DEADLINE, "sh", "-c", line]);
    command
}

/// What a command printed, if it succeeded.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot start {command:?}"))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout)
}

/// Starts `server`, and once it listens, runs `client` and returns what that printed.
pub fn serve_and_run(server: &mut Command, client: &mut Command) -> Result<String> {
    let mut server =
        server.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    while server.try_wait()?.is_none() && output(Command::new("ss").arg("-Hltn"))?.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let printed = output(client);
    server.wait()?;
    printed
}
