use std::time::Duration;

use fabbench_accept::{Layout, Metric, Plan, Stage};
use fabbench_report::{Findings, Format};

use crate::simulation::{
    Conditions, Simulation, assert_incomplete, assert_judged, dead_if, judged, names, plain, plan,
    slow_if, verdict,
};

fn soak(hosts: usize, seconds: u64) -> Plan {
    Plan { soak: Duration::from_secs(seconds), ..plain(hosts) }
}

/// Whether a measurement ends between two minutes of the soak.
fn during(at: Conditions, from: u64, to: u64) -> bool {
    (from * 60..to * 60).contains(&at.soaked.as_secs())
}

#[test]
fn a_host_that_turns_slow_is_retested_alone_and_fails() {
    for (hosts, until) in [(3, 60), (6, 60), (6, 11), (33, 60)] {
        let speed =
            |at: Conditions| if at.link.touches(1) && during(at, 10, until) { 0.02 } else { 1.0 };
        let judged = Simulation::new(1, speed).judge(&soak(hosts, 1800));
        assert_judged(
            &judged,
            &["n1"],
            &["failed during the run", "at 2027-03-01 08:10", "on an idle fabric"],
        );
    }
}

#[test]
fn a_route_that_turns_slow_blames_neither_host() {
    let speed =
        |at: Conditions| slow_if(at.link.touches(1) && at.link.touches(4) && during(at, 1, 60));
    let judged = Simulation::new(1, speed).judge(&soak(6, 600));
    assert_judged(&judged, &["between n1 and n4"], &["still slow alone"]);
}

#[test]
fn slow_intervals_that_pass_alone_are_listed_with_their_times() {
    let (plan, speed) =
        (soak(6, 600), |at: Conditions| slow_if(at.links.len() > 1 && during(at, 5, 6)));
    let evidence = Simulation::new(1, speed).run(&plan);
    assert_judged(&judged(&plan, &evidence), &[], &["worst interval was", "at 2027-03-01 08:0"]);
    let json = verdict(&plan, &evidence).render(Format::Json).unwrap();
    assert!(
        json.contains("bandwidth fell to") && json.contains("\"ended\": \"2027-03-01 08:05"),
        "{json}"
    );
}

#[test]
fn a_host_that_flaps_is_named() {
    let speed = |at: Conditions| dead_if(at.batch.stage == Stage::Soak && at.link.touches(3));
    assert_judged(&Simulation::new(1, speed).judge(&soak(6, 60)), &["n3"], &["during the soak"]);
}

#[test]
fn an_outage_without_an_error_is_a_flap() {
    for (seconds, expected) in [(1, 0), (6, 1)] {
        let mut simulation = Simulation::healthy();
        simulation.longest_wait = Box::new(move |at| {
            let is_hit = at.link.touches(2) && at.batch.metric == Metric::TwoWay;
            Duration::from_secs(if is_hit && (120..133).contains(&at.soaked.as_secs()) {
                seconds
            } else {
                0
            })
        });
        let (_, blamed, text) = simulation.judge(&soak(4, 600));
        assert!(
            blamed.len() == expected && blamed.iter().all(|part| part.contains("n2")),
            "{text}"
        );
        let phrases = ["no data got through for 6.0s", "at 2027-03-01 08:02", "Check both ports"];
        assert!(phrases.iter().all(|phrase| text.contains(phrase) == (expected == 1)), "{text}");
    }
}

#[test]
fn a_short_soak_still_loads_every_link() {
    let (plan, mut simulation) = (soak(9, 1), Simulation::healthy());
    assert_judged(&simulation.judge(&plan), &[], &["the soak loaded 36 links"]);
    let mut interrupted = Simulation::healthy();
    interrupted.limit = simulation.measurements - 2;
    assert_incomplete(&interrupted.judge(&plan), "the soak did not load");
}

#[test]
fn with_no_link_there_is_no_soak_to_wait_for() {
    let portless = Plan { soak: Duration::from_secs(5), ..plan(Layout::new(names(3), Vec::new())) };
    assert_incomplete(&Simulation::healthy().judge(&portless), "the soak ended after 0s of 5s");
}
