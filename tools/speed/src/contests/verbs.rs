//! Verbs, against perftest.

use super::figures;
use crate::contest::Contest;
use crate::stage::Stage;
use crate::verdict::Target::EverySize;
use crate::verdict::{Claim, FABBENCH};
use anyhow::{Context, Result};
use fabbench_lab::{Guests, Kernel};
use std::rc::Rc;
use std::time::Duration;

const PERFTEST: &str = "perftest";
const DEADLINE: Duration = Duration::from_secs(300);

pub fn rxe(stage: &Stage) -> Result<Contest<'_>> {
    let guests = Rc::new(Guests::builder(&Kernel::ALL).show(&stage.fabbench).boot()?);
    let mut contest = Contest::default();
    let mut enter = |measure: String, ours: String, theirs: Vec<String>| {
        let (lab, own_measure) = (Rc::clone(&guests), measure.clone());
        let line = stage.fabbench(&format!("p2p --hosts a,b {ours}"));
        contest
            .enter(FABBENCH, move || figures(&own_measure, &stage.rows(&on_first(&lab, &line)?)?));
        for command in theirs {
            let (lab, measure) = (Rc::clone(&guests), measure.clone());
            contest.enter(PERFTEST, move || {
                figures(&measure, &stage.rows(&perftest(&lab, &command)?)?)
            });
        }
    };
    let mut claims = Vec::new();
    for op in ["send", "write", "read", "atomic"] {
        let measure = format!("{op} median us");
        claims.push(Claim::new(
            format!("Two guests, median {op} latency"),
            &measure,
            EverySize(1.0 / 1.1),
        ));
        enter(measure, format!("--test ib_{op}_lat"), vec![format!("ib_{op}_lat")]);
    }
    for op in ["send", "write", "read"] {
        let measure = format!("{op} k/s");
        claims.push(Claim::new(
            format!("Two guests, {op} bandwidth at 8 B, 4 KiB and 1 MiB"),
            &measure,
            EverySize(1.0),
        ));
        let theirs = [(8, 5000), (4096, 5000), (1 << 20, 30)]
            .map(|(size, count)| format!("ib_{op}_bw -s {size} -n {count} -N"));
        enter(
            measure,
            format!("--test bw --op {op} --sizes 8,4K,1M --duration 400ms"),
            theirs.into(),
        );
    }
    claims.push(Claim::new("Two guests, 8 B write rate", "write k/s", EverySize(1.3)).at(8..=8));
    contest.claims = claims;
    Ok(contest)
}

/// With no emulated wire between the ranks, more of the time is the tool's.
pub fn rxe_loopback(stage: &Stage) -> Result<Contest<'_>> {
    let guest = Rc::new(Guests::builder(&[Kernel::V6_1]).show(&stage.fabbench).boot()?);
    let (mut contest, measure, lab) = (Contest::default(), "write k/s", Rc::clone(&guest));
    let line = stage.fabbench("p2p --test bw --op write --sizes 8");
    contest.enter(FABBENCH, move || figures(measure, &stage.rows(&on_first(&lab, &line)?)?));
    contest.enter(PERFTEST, move || {
        figures(measure, &stage.rows(&perftest(&guest, "ib_write_bw -s 8")?)?)
    });
    contest.claims.push(Claim::new(
        "Soft-RoCE within one guest, 8 B write rate",
        measure,
        EverySize(1.3),
    ));
    Ok(contest)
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
