//! Verbs, against perftest.

use super::figures;
use crate::comparison::Comparison;
use crate::runner::Runner;
use crate::verdict::Target::EverySize;
use crate::verdict::{FABBENCH, Goal};
use anyhow::{Context, Result};
use fabbench_lab::{Guests, Kernel};
use std::rc::Rc;
use std::time::Duration;

const PERFTEST: &str = "perftest";
const DEADLINE: Duration = Duration::from_secs(300);

pub fn rxe(runner: &Runner) -> Result<Comparison<'_>> {
    let guests = Rc::new(Guests::builder(&Kernel::ALL).show(&runner.fabbench).boot()?);
    let mut comparison = Comparison::default();
    let mut add = |measure: String, ours: String, theirs: Vec<String>| {
        let (lab, own_measure) = (Rc::clone(&guests), measure.clone());
        let line = runner.fabbench(&format!("p2p --hosts a,b {ours}"));
        comparison
            .add(FABBENCH, move || figures(&own_measure, &runner.rows(&on_first(&lab, &line)?)?));
        for command in theirs {
            let (lab, measure) = (Rc::clone(&guests), measure.clone());
            comparison.add(PERFTEST, move || {
                figures(&measure, &runner.rows(&perftest(&lab, &command)?)?)
            });
        }
    };
    let mut goals = Vec::new();
    for op in ["send", "write", "read", "atomic"] {
        let measure = format!("{op} median us");
        goals.push(Goal::new(
            format!("Two guests, median {op} latency"),
            &measure,
            EverySize(1.0 / 1.1),
        ));
        add(measure, format!("--test ib_{op}_lat"), vec![format!("ib_{op}_lat")]);
    }
    for op in ["send", "write", "read"] {
        let measure = format!("{op} k/s");
        goals.push(Goal::new(
            format!("Two guests, {op} bandwidth at 8 B, 4 KiB and 1 MiB"),
            &measure,
            EverySize(1.0),
        ));
        let theirs = [(8, 5000), (4096, 5000), (1 << 20, 30)]
            .map(|(size, count)| format!("ib_{op}_bw -s {size} -n {count} -N"));
        add(
            measure,
            format!("--test bw --op {op} --sizes 8,4K,1M --duration 400ms"),
            theirs.into(),
        );
    }
    goals.push(Goal::new("Two guests, 8 B write rate", "write k/s", EverySize(1.3)).at(8..=8));
    comparison.goals = goals;
    Ok(comparison)
}

/// With no emulated wire between the ranks, more of the time is the tool's.
pub fn rxe_loopback(runner: &Runner) -> Result<Comparison<'_>> {
    let guest = Rc::new(Guests::builder(&[Kernel::V6_1]).show(&runner.fabbench).boot()?);
    let (mut comparison, measure, lab) = (Comparison::default(), "write k/s", Rc::clone(&guest));
    let line = runner.fabbench("p2p --test bw --op write --sizes 8");
    comparison.add(FABBENCH, move || figures(measure, &runner.rows(&on_first(&lab, &line)?)?));
    comparison.add(PERFTEST, move || {
        figures(measure, &runner.rows(&perftest(&guest, "ib_write_bw -s 8")?)?)
    });
    comparison.goals.push(Goal::new(
        "Soft-RoCE within one guest, 8 B write rate",
        measure,
        EverySize(1.3),
    ));
    Ok(comparison)
}

/// What a command printed on the first guest. A failure comes with what the kernels said.
fn on_first(guests: &Guests, command: &str) -> Result<String> {
    let consoles = || guests.hosts().iter().flat_map(|host| guests.console(host));
    guests.run("a", command, DEADLINE)?.checked().with_context(|| String::from_iter(consoles()))
}

/// Runs the client on the first guest and the server on the last.
fn perftest(guests: &Guests, command: &str) -> Result<String> {
    let last = guests.hosts()[guests.hosts().len() - 1];
    let command = format!("{command} -F -x 1");
    let server = guests.spawn(last, &command)?;
    guests.run(last, "until ss -ltn | grep -q :18515; do sleep 0.05; done", DEADLINE)?.checked()?;
    let printed = on_first(guests, &format!("{command} {last}"))?;
    server.wait(DEADLINE)?;
    Ok(printed)
}
