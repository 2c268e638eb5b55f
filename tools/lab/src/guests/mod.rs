//! QEMU guests on Debian kernels, joined by soft-RoCE or soft-iWARP.

mod driver;
mod job;
mod kernel;
mod machine;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub use self::driver::Driver;
pub use self::job::Job;
pub use self::kernel::Kernel;
use self::machine::{Machine, QEMU, Spec};
use crate::process::Output;
use crate::scratch::Scratch;

const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
/// Some twenty times the usual, for a loaded machine.
const BOOT: Duration = Duration::from_secs(240);

/// Running guests named `a`, `b`, `c`, ..., each with one RDMA device, by default `rxe0`, and an sshd.
///
/// Guest number N has the fabric link `eth0` (192.0.2.N, MTU 4200) and the management link `eth1`
/// (198.51.100.N), to which its name resolves. Guests see this machine's files read-only, with
/// their own `/tmp`, `/run` and home. They can be shared between threads and kept in a `static`,
/// and they end when dropped or when this process dies.
///
/// ```no_run
/// use fabbench_lab::{Guests, Kernel};
/// use std::time::Duration;
///
/// let deadline = Duration::from_secs(60);
/// let guests = Guests::boot(&[Kernel::V6_1, Kernel::V6_12])?;
/// let kernel = guests.run("a", "ssh b uname -r", deadline)?.checked()?;
/// assert!(kernel.starts_with("6.12."));
/// # anyhow::Ok(())
/// ```
pub struct Guests {
    machines: Vec<Machine>,
    out: PathBuf,
    scratch: Scratch,
}

impl Guests {
    /// What to tell `fabbench_testkit` that a test needs when [`available`](Self::available) is false.
    pub const NEEDS: &str = "QEMU and the lab's kernels (cargo xtask setup)";

    /// Whether guests can boot here without a download. It only looks for files.
    pub fn available() -> bool {
        crate::all_exist(&[QEMU, "/usr/sbin/sshd", "/usr/bin/rdma", "/etc/libibverbs.d/rxe.driver"])
            && Kernel::ALL.into_iter().all(Kernel::is_cached)
    }

    /// Boots one guest per kernel given, up to eight.
    pub fn boot(kernels: &[Kernel]) -> Result<Self> {
        Self::builder(kernels).boot()
    }

    /// Boots guest `a` alone, with two CPUs and `rxe0` on a dummy link: quicker than a pair.
    pub fn single(kernel: Kernel) -> Result<Self> {
        Self::boot(&[kernel])
    }

    /// Like [`boot`](Self::boot), with more to choose.
    pub fn builder(kernels: &[Kernel]) -> GuestsBuilder {
        let mut visible = vec![crate::workspace_root().to_owned()];
        visible.extend(env::current_exe().into_iter().chain(env::current_dir()));
        GuestsBuilder { kernels: kernels.to_vec(), driver: Driver::default(), out: None, visible }
    }

    /// The guests' names, in order.
    pub fn hosts(&self) -> &'static [&'static str] {
        &NAMES[..self.machines.len()]
    }

    /// The folder that this machine and all guests can write, at the same path everywhere.
    /// Commands start in it, under its other name, `/run/out`.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// Runs a bash command as root. Passing the deadline is an error; a failing status is not.
    pub fn run(&self, host: &str, command: &str, deadline: Duration) -> Result<Output> {
        self.spawn(host, command)?.wait(deadline)
    }

    /// Starts a bash command as root, and returns without waiting.
    pub fn spawn(&self, host: &str, command: &str) -> Result<Job<'_>> {
        Job::start(self.machine(host)?, &self.scratch, command)
    }

    /// What a guest's kernel, sshd and QEMU have printed.
    pub fn console(&self, host: &str) -> Result<String> {
        Ok(self.machine(host)?.console())
    }

    fn machine(&self, host: &str) -> Result<&Machine> {
        let machine = self.machines.iter().find(|machine| machine.name == host);
        machine.with_context(|| format!("no guest {host:?}; there are {:?}", self.hosts()))
    }
}

/// Choices for [`Guests`].
pub struct GuestsBuilder {
    kernels: Vec<Kernel>,
    driver: Driver,
    out: Option<PathBuf>,
    visible: Vec<PathBuf>,
}

impl GuestsBuilder {
    /// Uses this driver in place of soft-RoCE.
    pub fn driver(mut self, driver: Driver) -> Self {
        self.driver = driver;
        self
    }

    /// Uses this folder as [`Guests::out`] and keeps it, in place of a temporary one.
    pub fn out(mut self, folder: impl Into<PathBuf>) -> Self {
        self.out = Some(folder.into());
        self
    }

    /// Shows a folder under this machine's `/tmp` in the guests' own `/tmp`. The checkout, the
    /// running program and the current folder are always shown, as is everything outside `/tmp`.
    pub fn show(mut self, path: impl Into<PathBuf>) -> Self {
        self.visible.push(path.into());
        self
    }

    /// Boots the guests, first fetching any kernel that is not cached.
    pub fn boot(self) -> Result<Guests> {
        let guests = self.kernels.len();
        ensure!((1..=NAMES.len()).contains(&guests), "the lab has 1 to {} guests", NAMES.len());
        let driver = self.driver;
        ensure!(
            driver != Driver::Siw || self.kernels.iter().all(|kernel| kernel.has_siw()),
            "siw is built for Linux 6.1 only; give every guest that kernel"
        );
        let scratch = Scratch::new()?;
        let out = self.prepare(&scratch)?;
        // Across a link, a second CPU makes latency many times worse.
        let cpus = if guests == 1 { 2 } else { 1 };
        let mut machines = Vec::new();
        for ((number, name), kernel) in (1..).zip(NAMES).zip(self.kernels) {
            let spec = Spec {
                name,
                number,
                guests,
                kernel,
                driver,
                cpus,
                scratch: scratch.path(),
                out: &out,
            };
            machines.push(Machine::start(&spec, BOOT)?);
        }
        machines.iter().try_for_each(|machine| machine.await_boot(BOOT))?;
        Ok(Guests { machines, out, scratch })
    }

    /// Writes what the guests read as they boot, and returns the output folder.
    fn prepare(&self, scratch: &Scratch) -> Result<PathBuf> {
        let out = match &self.out {
            Some(folder) => fs::create_dir_all(folder)
                .and_then(|()| folder.canonicalize())
                .with_context(|| format!("cannot make the folder {}", folder.display()))?,
            None => scratch.open_folder("out")?,
        };
        let addresses = (1..).map(|number| Ipv4Addr::new(198, 51, 100, number));
        let hosts: Vec<_> = NAMES.into_iter().take(self.kernels.len()).zip(addresses).collect();
        scratch.introduce(&hosts)?;
        scratch.write("mounts.sh", include_str!("../../scripts/mounts.sh"))?;
        scratch.write("agent.sh", include_str!("../../scripts/agent.sh"))?;
        scratch.write("out-path", out.as_os_str().as_encoded_bytes())?;
        let visible: BTreeSet<_> =
            self.visible.iter().filter_map(|path| top_in_tmp(path)).collect();
        let lines: String = visible.iter().map(|path| format!("{}\n", path.display())).collect();
        scratch.write("visible", lines)?;
        Ok(out)
    }
}

/// The folder directly under `/tmp` that holds `path`, if there is one.
fn top_in_tmp(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    let top = path.ancestors().find(|folder| folder.parent() == Some(Path::new("/tmp")))?;
    top.is_dir().then(|| top.to_owned())
}
