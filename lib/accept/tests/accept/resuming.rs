use std::io::Write;

use fabbench_accept::journal::{FILE, Journal, SavedJournal};
use fabbench_accept::{Metric, run};

use crate::simulation::{GBPS, Simulation, blamed, plain, touches, verdict};

#[test]
fn a_run_cut_short_anywhere_accuses_nobody_wrongly_and_resumes() {
    let plan = plain(6);
    let simulation = || {
        let mut simulation = Simulation::new(1, |at| if touches(at.link, 4) { 0.7 } else { 1.0 });
        simulation.noise = 0.0;
        simulation
    };
    let mut whole = simulation();
    whole.run(&plan);
    for limit in 1..whole.measurements {
        let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut first = simulation();
        (first.limit, first.journal) = (limit, Some(Journal::create(old.path(), &plan).unwrap()));
        let partial = first.run(&plan);
        let partial = verdict(&plan, &partial);
        assert!(
            partial.verdict != "pass"
                && partial.findings.iter().all(|finding| finding.hosts == ["n4"])
        );
        let torn = std::fs::File::options().append(true).open(old.path().join(FILE));
        torn.unwrap().write_all(b"{\"measu").unwrap();

        let (mut second, mut journal) = (simulation(), Journal::create(new.path(), &plan).unwrap());
        let mut evidence =
            SavedJournal::open(old.path(), &plan).unwrap().replay(&plan, &mut journal).unwrap();
        run(&plan, &mut evidence, &mut second).unwrap();
        assert_eq!(blamed(&verdict(&plan, &evidence)), ["n4"]);
        assert!(limit - 1 + second.measurements <= whole.measurements);
    }
}

#[test]
fn a_journal_of_other_hosts_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    Journal::create(folder.path(), &plain(4)).unwrap().save(&[]).unwrap();
    assert!(
        SavedJournal::open(folder.path(), &plain(5)).unwrap_err().to_string().contains("hosts")
    );
}

#[test]
fn a_resumed_bisection_is_measured_with_all_hosts_at_once() {
    let (plan, [old, new]) = (plain(4), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    // The pairs share one link's worth.
    let simulation = || {
        let mut simulation = Simulation::new(1, |at| match at.batch.metric {
            Metric::Bisection => 1.0 / at.links_in_use as f64,
            _ => 1.0,
        });
        simulation.noise = 0.0;
        simulation
    };
    let mut first = simulation();
    (first.death, first.journal) =
        (Some((3, 0)), Some(Journal::create(old.path(), &plan).unwrap()));
    first.run(&plan);
    let mut journal = Journal::create(new.path(), &plan).unwrap();
    let mut evidence =
        SavedJournal::open(old.path(), &plan).unwrap().replay(&plan, &mut journal).unwrap();
    run(&plan, &mut evidence, &mut simulation()).unwrap();
    assert_eq!(verdict(&plan, &evidence).bisection_gbps, Some(2.0 * GBPS));
}
