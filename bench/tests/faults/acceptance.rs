//! What `accept` must do about each fault. Unlike the others, it goes on and names the part.

use crate::cases::{Case, Fault, Phase};
use crate::stage::{LAUNCHER_HOST, Stage};
use crate::strike::RUN_FOLDER;
use crate::verdict::{Ending, check_ending, expected};
use anyhow::{Context, Result, ensure};
use fabbench_lab::Output;
use fabbench_results::Run;
use serde_json::Value;
use std::fs;

/// The most timeouts that the first pass and the retests of one dead link wait for.
pub const MOST_TIMEOUTS: u32 = 16;

/// No speed is demanded, since the ranks share a CPU. A soak keeps the run going until it is struck.
pub fn arguments(case: Case, stage: &Stage) -> Result<String> {
    // Doctor's checks rightly fail a host that has only the usual 8 MiB of locked memory.
    for host in stage.hosts.iter().filter(|_| case.fault != Fault::LowMemlock) {
        stage.profile(host, "MAY_LOCK=1")?;
    }
    let spec = stage.cluster.out().join("spec.toml");
    fs::write(&spec, "min_percent_of_expected = 0\nmax_percent_below_peers = 100")?;
    let soak = if case.phase == Phase::Timed { "--soak 3s" } else { "" };
    Ok(format!("--duration 5ms --spec {} {soak}", spec.display()))
}

pub fn check(case: Case, stage: &Stage, output: &Output) -> Result<()> {
    let Ending::Failed(names, causes) = expected(case) else {
        return check_ending(case, output).and_then(|()| check_report(case, stage, output));
    };
    let all = format!("{}{}", output.stdout, output.stderr);
    ensure!(!all.contains("panicked"), "a panic");
    // The launcher's own troubles say nothing about the cluster.
    let is_local =
        matches!(case.fault, Fault::FullDisk | Fault::ReadOnlyFolder | Fault::Interrupted);
    let statuses: &[i32] = match case.phase {
        _ if is_local => &[3],
        Phase::Start => &[1, 3],
        _ => &[1],
    };
    ensure!(statuses.contains(&output.code), "not status {statuses:?}: {}", output.stdout);
    let causes = if case.fault == Fault::LinkDead { &["no data got through"] } else { causes };
    for words in [&names[..], causes] {
        ensure!(
            words.iter().any(|word| all.contains(word)),
            "it lacks {words:?}: {}",
            output.stdout
        );
    }
    check_report(case, stage, output)
}

/// A verdict is printed whole, and saved with its report.
fn check_report(case: Case, stage: &Stage, output: &Output) -> Result<()> {
    let has_begun = case.phase == Phase::Timed || output.success();
    if !has_begun || case.fault == Fault::LauncherKilled {
        return Ok(());
    }
    if case.fault != Fault::ClosedPipe {
        serde_json::from_str::<Value>(&output.stdout).context("broken JSON")?;
    }
    let folder = stage.path(LAUNCHER_HOST, RUN_FOLDER)?;
    let complete = Run::open(&folder)?.info.complete;
    ensure!(
        output.code == 1 || complete == output.success(),
        "the saved run's `complete` is wrong"
    );
    ensure!(case.fault == Fault::FullDisk || folder.join("report.html").is_file(), "no report");
    Ok(())
}
