//! Real Slurm on a cluster. The first host also runs the controller and munge.

use std::fs;

use anyhow::{Context, Result};

use super::Cluster;
use crate::process::{STEP, poll, read_log};
use crate::scratch::Scratch;

pub(super) const PROGRAMS: [&str; 4] =
    ["/usr/sbin/munged", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/bin/srun"];

const CONTROLLER: &str = "mungekey --create --keyfile=/run/munge.key && \
    munged --force --key-file=/run/munge.key --socket=/run/lab/munge.socket \
        --pid-file=/run/munge.pid --seed-file=/run/munge.seed --log-file=/run/munge.log && \
    slurmctld";

/// Writes the folder that the hosts see as `/etc/slurm`.
pub(super) fn configure(scratch: &Scratch, hosts: &[String]) -> Result<()> {
    fs::create_dir(scratch.path().join("slurm"))?;
    let settings = include_str!("../../scripts/slurm.conf");
    scratch.write("slurm/slurm.conf", format!("{settings}NodeName={}\n", hosts.join(",")))?;
    // The hosts have no cgroups, and this plugin alone does not look for any as it loads.
    scratch.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n").map(drop)
}

/// Starts the daemons, and waits until every host can take a job.
pub(super) fn start(cluster: &Cluster) -> Result<()> {
    let log = || read_log(cluster.scratch.path().join("slurm.log"));
    start_daemons(cluster).with_context(|| format!("Slurm did not start:\n{}", log()))
}

fn start_daemons(cluster: &Cluster) -> Result<()> {
    let hosts = cluster.hosts();
    let ask = |query| cluster.run(hosts[0], query, STEP);
    cluster.administer(hosts[0], CONTROLLER)?;
    poll(STEP, || Ok(ask("ss -Hltn sport = 6817")?.checked()?.contains("LISTEN").then_some(())))?
        .context("the controller does not listen")?;
    hosts.iter().try_for_each(|host| cluster.administer(host, "slurmd"))?;
    let all_idle = || Ok((ask("sinfo --noheader --format=%T")?.stdout == "idle\n").then_some(()));
    poll(STEP, all_idle)?.context("not every host became idle")
}
