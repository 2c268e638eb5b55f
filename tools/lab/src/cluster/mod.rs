//! Hosts in network namespaces on one bridge.

mod links;
mod namespace;
mod slurm;

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::links::Rate;
use self::links::Sending;
use self::namespace::Namespace;
use crate::process::{Output, STEP, check, output};
use crate::scratch::Scratch;
use crate::{all_exist, locked};

const MOST_HOSTS: usize = 99;
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Running hosts named `node01`, `node02`, ..., each with an sshd. Needs root.
///
/// Host number N has one link, `eth0` (192.0.2.N, MTU 1500), which reaches only the other hosts.
/// Hosts share this machine's files and process ids, but each has its own `/run`, `/dev/shm` and
/// home. Everything on them is killed when the cluster is dropped or this process dies.
///
/// ```no_run
/// use fabbench_lab::{Cluster, Rate};
/// use std::time::Duration;
///
/// let cluster = Cluster::start(4)?;
/// cluster.shape("node02", Rate::mbit(100))?;
/// let name = cluster.run("node01", "ssh node02 hostname", Duration::from_secs(60))?;
/// assert_eq!(name.stdout, "node02\n");
/// # anyhow::Ok(())
/// ```
pub struct Cluster {
    hosts: Vec<Host>,
    switch: Namespace,
    out: PathBuf,
    scratch: Scratch,
}

struct Host {
    name: String,
    address: Ipv4Addr,
    /// `None` once the host is killed.
    namespace: Mutex<Option<Namespace>>,
    sending: Mutex<Sending>,
}

impl Cluster {
    /// What a test needs when [`available`](Self::available) is false.
    pub const NEEDS: &str = "root, network namespaces and sshd (cargo xtask setup)";
    /// What a test needs when [`slurm_available`](Self::slurm_available) is false.
    pub const NEEDS_SLURM: &str = "root, network namespaces, sshd and Slurm (cargo xtask setup)";

    /// Whether a cluster can start here.
    pub fn available() -> bool {
        static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
            all_exist(&["/usr/sbin/sshd", "/usr/bin/ssh", "/sbin/tc", "/usr/sbin/nft"])
                && check(Command::new("unshare").args(["--net", "--mount", "true"]), STEP).is_ok()
        });
        *AVAILABLE
    }

    /// Whether a cluster with Slurm can start here.
    pub fn slurm_available() -> bool {
        all_exist(&slurm::PROGRAMS) && Self::available()
    }

    /// Starts from 1 to 99 hosts.
    pub fn start(hosts: usize) -> Result<Self> {
        Self::start_in(Scratch::new()?, names(hosts)?)
    }

    /// Starts hosts that also form one Slurm partition, each claiming 8 CPUs.
    pub fn with_slurm(hosts: usize) -> Result<Self> {
        ensure!(Self::slurm_available(), "this cluster needs {}", Self::NEEDS_SLURM);
        let (scratch, names) = (Scratch::new()?, names(hosts)?);
        slurm::configure(&scratch, &names)?;
        let cluster = Self::start_in(scratch, names)?;
        slurm::start(&cluster)?;
        Ok(cluster)
    }

    fn start_in(scratch: Scratch, names: Vec<String>) -> Result<Self> {
        ensure!(Self::available(), "a cluster needs {}", Self::NEEDS);
        let numbers = (1..=u8::MAX).take(names.len());
        let table: Vec<_> =
            names.iter().map(String::as_str).zip(numbers.clone().map(address)).collect();
        scratch.introduce(&table)?;
        // Fixed entries, since all namespaces share an ARP cache that 33 hosts would overflow.
        let neighbour =
            |n| format!("neighbour add {} lladdr 52:54:00:00:00:{n:02x} dev eth0\n", address(n));
        scratch.write("neighbours", numbers.map(neighbour).collect::<String>())?;
        scratch.write("host.sh", include_str!("../../scripts/host.sh"))?;

        let switch = start_switch(&scratch)?;
        let start = |(number, name)| Host::start(&scratch, &switch, number, name);
        let hosts = (1..).zip(names).map(start).collect::<Result<Vec<_>>>()?;
        hosts.iter().try_for_each(|host| host.with_namespace(Namespace::await_ready))?;
        Ok(Self { hosts, switch, out: scratch.open_folder("out")?, scratch })
    }

    /// The hosts' names, in order.
    pub fn hosts(&self) -> Vec<&str> {
        self.hosts.iter().map(|host| host.name.as_str()).collect()
    }

    /// The address to which a host's name resolves.
    pub fn address(&self, host: &str) -> Result<Ipv4Addr> {
        Ok(self.host(host)?.address)
    }

    /// A temporary folder, in which commands start.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// Runs a bash command as root. Passing the deadline is an error; a failing status is not.
    /// What the command leaves in the background runs until its host ends.
    pub fn run(&self, host: &str, command: &str, deadline: Duration) -> Result<Output> {
        let done = output(self.command(host, "bash")?.args(["-c", command]), deadline);
        done.with_context(|| format!("on {host}"))
    }

    /// A command that runs on a host. Its child's process id is the program's own, so it can be
    /// signalled; arguments, environment, folder and streams are set as usual.
    pub fn command(&self, host: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.host(host)?.with_namespace(|inside| Ok(inside.command(program)))?;
        command.current_dir(&self.out).env("HOME", "/run/home").env_remove("XDG_CACHE_HOME");
        Ok(command)
    }

    /// The ids of the processes on a host, its daemons included.
    pub fn processes(&self, host: &str) -> Result<Vec<u32>> {
        self.host(host)?.with_namespace(|inside| inside.processes())
    }

    /// Kills everything on a host and removes it. Its connections are closed, unless it has been
    /// [`cut`](Self::cut) first.
    pub fn kill(&self, host: &str) -> Result<()> {
        *locked(&self.host(host)?.namespace) = None;
        Ok(())
    }

    fn administer(&self, host: &str, line: &str) -> Result<()> {
        let done =
            check(self.command(host, "sh")?.args(["-c", line]).env("PATH", SYSTEM_PATH), STEP);
        done.map(drop).with_context(|| format!("cannot set up {host}"))
    }

    fn host(&self, name: &str) -> Result<&Host> {
        let host = self.hosts.iter().find(|host| host.name == name);
        host.with_context(|| format!("no host {name:?}; there are {:?}", self.hosts()))
    }
}

impl Host {
    fn start(scratch: &Scratch, switch: &Namespace, number: u8, name: String) -> Result<Self> {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--mount", "--uts", "--ipc", "bash", "host.sh"]).arg(scratch.path());
        unshare.args([&name, &number.to_string(), &switch.pid().to_string()]);
        let namespace = Mutex::new(Some(Namespace::start(scratch, &name, &mut unshare)?));
        Ok(Self { name, address: address(number), namespace, sending: Mutex::default() })
    }

    fn with_namespace<T>(&self, action: impl FnOnce(&mut Namespace) -> Result<T>) -> Result<T> {
        let mut namespace = locked(&self.namespace);
        action(namespace.as_mut().with_context(|| format!("{} was killed", self.name))?)
    }
}

fn names(hosts: usize) -> Result<Vec<String>> {
    ensure!((1..=MOST_HOSTS).contains(&hosts), "a cluster has 1 to {MOST_HOSTS} hosts");
    Ok((1..=hosts).map(|number| format!("node{number:02}")).collect())
}

fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, number)
}

fn start_switch(scratch: &Scratch) -> Result<Namespace> {
    let bridge = "ip link add switch up type bridge && : >switch.ready && read -r _";
    let mut unshare = Command::new("unshare");
    let mut switch =
        Namespace::start(scratch, "switch", unshare.args(["--net", "sh", "-c", bridge]))?;
    switch.await_ready()?;
    Ok(switch)
}
