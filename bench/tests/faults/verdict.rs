//! What must hold after every case.

use crate::cases::{Case, Fault, Launcher, Phase};
use crate::job::within;
use crate::stage::{LAUNCHER_HOST, Stage, command_line};
use crate::strike::RUN_FOLDER;
use anyhow::{Context, Result, ensure};
use fabbench_lab::Output;
use fabbench_results::Run;
use serde_json::Value;
use std::time::Duration;

/// Less than the silence after which a rank would end by itself, which would hide a leak.
const CLEARING_UP: Duration = Duration::from_secs(25);

pub enum Ending {
    Fine,
    Killed,
    /// Status 3, and a message with one of these names and one of these causes.
    Failed(Vec<&'static str>, &'static [&'static str]),
}

pub fn expected(case: Case) -> Ending {
    let mut victim = vec![case.victim()];
    if (case.launcher, case.phase) == (Launcher::Join, Phase::Start) {
        // Until a rank has joined, nobody knows its host.
        victim.push("rank 1");
    }
    let causes: &[&str] = match case.fault {
        Fault::RankKilled => &["was killed by SIGKILL"],
        Fault::RankStopped => &["it is stopped"],
        Fault::AgentKilled => &["was cut off"],
        Fault::SshDropped => &["ssh was killed"],
        Fault::HostCutOff if case.phase == Phase::Start => {
            &["cut off", "timed out", "no progress", "did not connect"]
        }
        Fault::HostCutOff => &["cut off"],
        Fault::LowMemlock if case.transport.is_verbs() => &["memlock limit allows 2048"],
        Fault::FewFiles => &["ulimit -n"],
        Fault::OtherVersion => &["(protocol X"],
        Fault::LinkDead => {
            let causes =
                &["link is probably down", "RETRY_EXC", "routes and firewalls", "cannot reach"];
            return Ending::Failed(case.launcher.hosts(case.transport).into(), causes);
        }
        Fault::FullDisk => return Ending::Failed(vec![LAUNCHER_HOST], &["No space left"]),
        Fault::ReadOnlyFolder => return Ending::Failed(vec![LAUNCHER_HOST], &["Read-only"]),
        Fault::Interrupted => return Ending::Failed(vec!["while"], &["interrupted"]),
        Fault::LauncherKilled => return Ending::Killed,
        Fault::ClosedPipe | Fault::ReadOnlyHome | Fault::LowMemlock => return Ending::Fine,
    };
    Ending::Failed(victim, causes)
}

pub fn message(output: &Output) -> &str {
    output.stderr.split_once("\nerror: ").map_or("", |(_, message)| message.trim())
}

pub fn check_ending(case: Case, output: &Output) -> Result<()> {
    ensure!(!output.stderr.contains("panicked"), "a panic");
    match expected(case) {
        Ending::Fine => ensure!(output.success(), "it should have gone on"),
        // salloc does not pass on the status of a command that was killed.
        Ending::Killed if case.launcher == Launcher::Srun => {}
        Ending::Killed => ensure!(output.code == 128 + 9, "it survived"),
        Ending::Failed(names, causes) => {
            ensure!(output.code == 3, "not status 3");
            let message = message(output);
            for words in [&names[..], causes] {
                ensure!(words.iter().any(|word| message.contains(word)), "it lacks {words:?}");
            }
        }
    }
    Ok(())
}

/// Finished rows are saved and printed, and both say whether the run is whole.
pub fn check_rows(case: Case, stage: &Stage, output: &Output) -> Result<()> {
    let fine = matches!(expected(case), Ending::Fine);
    let finished = match case.phase {
        _ if fine => 3,
        Phase::Start => 0,
        Phase::Teardown => 2,
        _ => 1,
    };
    let mut saved = 0;
    if finished > 0 {
        let run = Run::open(&stage.path(LAUNCHER_HOST, RUN_FOLDER)?)?;
        let tests: Vec<_> = run.rows.iter().map(|row| row.test.as_str()).collect();
        ensure!(tests.starts_with(&case.subcommand.tests()[..finished]), "it kept {tests:?}");
        ensure!(run.rows.iter().all(|row| row.p50_us > Some(0.0)), "a row has no figure");
        ensure!(run.info.complete == fine, "the saved run's `complete` is wrong");
        saved = tests.len();
    }
    if !matches!(case.fault, Fault::LauncherKilled | Fault::ClosedPipe) {
        let printed: Value = serde_json::from_str(&output.stdout).context("broken JSON")?;
        ensure!(printed["rows"].as_array().map(Vec::len) >= Some(saved), "a row was not printed");
        ensure!(printed["run"]["complete"] == fine, "the printed `complete` is wrong");
    }
    Ok(())
}

pub fn check_nothing_stays(stage: &Stage) -> Result<()> {
    let mut left = Vec::new();
    within(CLEARING_UP, "every process to end", || {
        left = stage.all_processes()?;
        Ok(left.is_empty().then_some(()))
    })
    .with_context(|| format!("{:?} stay", Vec::from_iter(left.into_iter().map(command_line))))?;
    let files = stage.shared_memory_files()?;
    ensure!(files.is_empty(), "{files:?} stay");
    Ok(())
}
