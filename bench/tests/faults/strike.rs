//! How each fault is brought about.

use crate::cases::{Case, Fault, Launcher, Phase, Subcommand};
use crate::job::{Job, parent, within};
use crate::stage::{JOIN_PORT, LAUNCHER_HOST, Stage, command_line};
use crate::support::{DEADLINE, FABBENCH, children, signal};
use anyhow::Result;
use rustix::process::Signal;

/// On the launcher's host.
pub const RUN_FOLDER: &str = "run/disk/run";

/// What must be so before the job starts.
pub fn prepare(case: Case, stage: &mut Stage) -> Result<()> {
    let disk = |options| format!("mount --mkdir -t tmpfs -o {options} disk /run/disk");
    match case.fault {
        Fault::FullDisk => stage.shell(LAUNCHER_HOST, &disk("size=1m")).map(drop),
        Fault::ReadOnlyFolder => stage.shell(LAUNCHER_HOST, &disk("ro")).map(drop),
        Fault::ReadOnlyHome => {
            for host in stage.cluster.hosts() {
                stage.shell(host, "mount -t tmpfs -o ro,mode=700 home /run/home")?;
                stage.profile(host, "cd /run/home")?;
            }
            if case.launcher == Launcher::Ssh { stage.hide_the_program() } else { Ok(()) }
        }
        Fault::LowMemlock => stage.profile(case.victim(), "ulimit -l 2"),
        Fault::FewFiles => {
            // Spares a rank 0 on the same host, without which rank 1 would only wait.
            stage.profile(case.victim(), "case $* in *'--rank 0'*) ;; *) ulimit -n 8 ;; esac")
        }
        Fault::OtherVersion => {
            let edit = "LC_ALL=C sed 's/ (protocol [0-9]/ (protocol X/g'";
            let line = format!("{edit} {FABBENCH:?} >/run/other && chmod +x /run/other");
            stage.shell(case.victim(), &line)?;
            stage.profile(case.victim(), "PROGRAM=/run/other")
        }
        Fault::LinkDead => {
            stage.provider = "tcp";
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Holds a run in the phase: for its second test, so that one row is finished and one is not.
pub fn reach(case: Case, job: &mut Job) -> Result<()> {
    let [first, second, _] = case.subcommand.tests();
    let announcements = match (case.subcommand, case.phase) {
        (Subcommand::Accept, Phase::Start) => vec![],
        (Subcommand::Accept, _) => vec!["Testing".into()],
        (_, Phase::Start) => vec!["starting".into()],
        (_, Phase::Connect) => vec![format!("collecting {first}"), "connecting".into()],
        (_, Phase::WarmUp) => vec![format!("warming up {second}")],
        (_, Phase::Timed) => vec![format!("timing {second}")],
        (_, Phase::Collection) => vec![format!("collecting {second}")],
        (_, Phase::Teardown) => vec![format!("collecting {second}"), "disconnecting".into()],
    };
    announcements.iter().try_for_each(|announcement| job.hold_at(announcement))
}

pub fn strike(case: Case, stage: &Stage, job: &Job) -> Result<()> {
    let child_of_launcher = |words: &str| {
        within(DEADLINE, "the launcher to start something", || {
            Ok(children(job.launcher()?).into_iter().find(|&id| command_line(id).contains(words)))
        })
    };
    let launcher_at_work = || {
        // A rank started by hand that has yet to join rightly goes on waiting for rank 0.
        if case.launcher == Launcher::Join {
            job.last_rank()?;
        }
        parent(child_of_launcher("")?)
    };
    match case.fault {
        Fault::RankKilled => signal(job.last_rank()?, Signal::KILL),
        Fault::RankStopped => signal(job.last_rank()?, Signal::STOP),
        Fault::AgentKilled => signal(parent(job.last_rank()?)?, Signal::KILL),
        Fault::LauncherKilled => signal(launcher_at_work()?, Signal::KILL),
        Fault::Interrupted => signal(launcher_at_work()?, Signal::INT),
        Fault::SshDropped => {
            signal(child_of_launcher(&format!(" {} exec ", case.victim()))?, Signal::KILL);
        }
        Fault::LinkDead if case.transport.is_verbs() => stage.model.cut(),
        Fault::LinkDead => drop(stage.shell(case.victim(), &drop_all_but_control(stage)?)?),
        Fault::HostCutOff => stage.cluster.cut(case.victim())?,
        Fault::FullDisk => drop(stage.shell(LAUNCHER_HOST, "! cat /dev/zero >/run/disk/ballast")?),
        _ => {}
    }
    Ok(())
}

fn drop_all_but_control(stage: &Stage) -> Result<String> {
    let peer = stage.cluster.address(stage.hosts[0])?;
    let from = if stage.launcher == Launcher::Local {
        "iif lo".into()
    } else {
        format!("ip saddr {peer}")
    };
    Ok(format!(
        "nft 'add table inet cut; add chain inet cut input {{ type filter hook input priority 0; }}; \
         add rule inet cut input {from} tcp sport != {JOIN_PORT} drop'"
    ))
}

/// A host that is cut off learns that the job has ended only when it is back.
pub fn repair(case: Case, stage: &Stage) -> Result<()> {
    if case.fault == Fault::HostCutOff { stage.cluster.reconnect(case.victim()) } else { Ok(()) }
}
