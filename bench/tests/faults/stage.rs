//! Fresh hosts for one case, so that whatever is found on them afterwards is the job's.

use crate::cases::{Launcher, Subcommand, Transport};
use crate::support::{DEADLINE, FABBENCH, has_library, placeholder, status};
use anyhow::{Context, Result};
use fabbench_lab::Cluster;
use fabbench_model::{Fabric, Fault, Host};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

pub const LAUNCHER_HOST: &str = "node01";
pub const JOIN_PORT: u16 = 7471;
pub const TOKEN: &str = "the-secret-of-this-job";
const ON_HOST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/on-host.sh");

pub struct Stage {
    pub cluster: Cluster,
    pub model: Fabric,
    pub subcommand: Subcommand,
    pub launcher: Launcher,
    /// Of ranks 0 and 1.
    pub hosts: [&'static str; 2],
    /// libfabric's.
    pub provider: &'static str,
    transport: Transport,
    /// How the launcher reaches the program on other hosts.
    reach: [&'static str; 2],
    /// What ran before any job.
    daemons: Vec<u32>,
}

impl Stage {
    pub const NEEDS: &str = "root, sshd, Slurm, libfabric and libpsm2 (cargo xtask setup)";

    pub fn available() -> bool {
        Cluster::slurm_available() && has_library("libfabric.so.1") && has_library("libpsm2.so.2")
    }

    pub fn new(transport: Transport, launcher: Launcher) -> Result<Self> {
        let hosts = launcher.hosts(transport);
        let count = hosts[1].trim_start_matches("node").parse()?;
        let start = if launcher == Launcher::Srun { Cluster::with_slurm } else { Cluster::start };
        let mut stage = Self {
            cluster: start(count)?,
            model: Fabric::new(),
            subcommand: Subcommand::P2p,
            launcher,
            hosts,
            provider: if hosts[0] == hosts[1] { "shm" } else { "tcp" },
            transport,
            reach: ["--remote-binary", ON_HOST],
            daemons: Vec::new(),
        };
        for host in Vec::from_iter(stage.cluster.hosts().into_iter().map(str::to_owned)) {
            stage.equip(&host)?;
        }
        stage.daemons = stage.everywhere(|host| stage.cluster.processes(host))?;
        Ok(stage)
    }

    fn equip(&mut self, host: &str) -> Result<()> {
        self.profile(host, &format!("PROGRAM={FABBENCH:?}"))?;
        if self.hosts.contains(&host) && self.transport.is_verbs() {
            let adapter = Host { honours_memlock: true, ..Host::new(host) };
            for (name, value) in self.model.add(adapter.fault(Fault::LostOnceCut)).env() {
                self.profile(host, &format!("export {name}={value:?}"))?;
            }
        }
        if self.hosts.contains(&host) && self.transport == Transport::Psm2 {
            // The host has a mount namespace of its own already.
            let line = format!("{:?} --unshared printenv HFI_SYSFS_PATH", placeholder());
            self.profile(host, &format!("export HFI_SYSFS_PATH={}", self.shell(host, &line)?))?;
        }
        Ok(())
    }

    /// Adds a line to what runs before fabbench on a host.
    pub fn profile(&self, host: &str, line: &str) -> Result<()> {
        let path = self.path(host, "run/profile")?;
        Ok(writeln!(File::options().create(true).append(true).open(path)?, "{line}")?)
    }

    /// Moves the program to where only the launcher sees it, so that ssh must bring a copy.
    pub fn hide_the_program(&mut self) -> Result<()> {
        self.shell(LAUNCHER_HOST, &format!("cp {FABBENCH:?} /run/own"))?;
        self.reach = ["--ssh", r#"sh -c 'exec ssh $0 ". /run/profile; export TMPDIR=/run; $1"'"#];
        self.profile(LAUNCHER_HOST, "PROGRAM=/run/own")
    }

    pub fn shell(&self, host: &str, line: &str) -> Result<String> {
        self.cluster.run(host, &format!("PATH=$PATH:/usr/sbin; {line}"), DEADLINE)?.checked()
    }

    /// A process that stays on the host, through which its files and network are reached.
    pub fn resident(&self, host: &str) -> Result<u32> {
        let is_sshd = |&id: &u32| status(id, "Name").is_some_and(|name| name == "sshd");
        let before_any_job = |id: &u32| self.daemons.is_empty() || self.daemons.contains(id);
        let processes = self.cluster.processes(host)?;
        processes.into_iter().filter(before_any_job).find(is_sshd).context("no sshd")
    }

    /// One of a host's own files, from outside.
    pub fn path(&self, host: &str, from_root: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root/{from_root}", self.resident(host)?).into())
    }

    /// The subcommand, as the launcher and as any rank that must be started by hand.
    pub fn commands(&self, arguments: &str) -> Result<(Command, Option<Command>)> {
        let ([first, second], cpu) = (self.hosts, next_cpu()?);
        let name = self.subcommand.name();
        let fabbench = |host, starter: &str, place: &str| {
            let mut command = self.cluster.command(host, "env")?;
            command.args(starter.split_whitespace()).arg(ON_HOST);
            let transport = format!("{:?}", self.transport).to_lowercase();
            let line = format!("{name} --transport {transport} --cpu {cpu} {place} {arguments}");
            command.args(line.split_whitespace());
            if self.transport == Transport::Ofi {
                command.args(["--provider", self.provider]);
            }
            if matches!(self.launcher, Launcher::Ssh | Launcher::Srun) {
                command.args(self.reach);
            }
            anyhow::Ok(command)
        };
        let joining = |host, rank| {
            let place = format!("--join {first}:{JOIN_PORT} --ranks 2 --rank {rank}");
            fabbench(host, &format!("FABBENCH_TOKEN={TOKEN}"), &place)
        };
        let launcher = match self.launcher {
            Launcher::Local => fabbench(LAUNCHER_HOST, "", ""),
            Launcher::Ssh => fabbench(LAUNCHER_HOST, "", &format!("--hosts {first},{second}")),
            Launcher::Srun => {
                let nodes = if first == second { 1 } else { 2 };
                fabbench(LAUNCHER_HOST, &format!("salloc -Q -N{nodes} -w {first},{second}"), "")
            }
            Launcher::Join => joining(LAUNCHER_HOST, 0),
        };
        Ok((launcher?, (self.launcher == Launcher::Join).then(|| joining(second, 1)).transpose()?))
    }

    /// The processes on a host that jobs have started.
    pub fn processes(&self, host: &str) -> Result<Vec<u32>> {
        let mut processes = self.cluster.processes(host)?;
        processes.retain(|id| !self.daemons.contains(id));
        Ok(processes)
    }

    pub fn all_processes(&self) -> Result<Vec<u32>> {
        self.everywhere(|host| self.processes(host))
    }

    pub fn shared_memory_files(&self) -> Result<Vec<PathBuf>> {
        self.everywhere(|host| {
            fs::read_dir(self.path(host, "dev/shm")?)?.map(|file| Ok(file?.path())).collect()
        })
    }

    fn everywhere<T>(&self, find: impl Fn(&str) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let found: Result<Vec<_>> = self.cluster.hosts().into_iter().map(find).collect();
        Ok(found?.into_iter().flatten().collect())
    }
}

/// Both ranks of a job get one CPU, which makes them yield, so that jobs can run side by side.
fn next_cpu() -> Result<usize> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let turn = JOBS.fetch_add(1, Ordering::Relaxed) % allowed.count() as usize;
    (0..).filter(|&cpu| allowed.is_set(cpu)).nth(turn).context("no CPU")
}

/// A process's arguments, joined by spaces. Empty once it has ended.
pub fn command_line(process: u32) -> String {
    let line = fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&line).replace('\0', " ").trim_end().to_owned()
}
