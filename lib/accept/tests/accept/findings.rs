use std::time::Duration;

use fabbench_accept::{Layout, Link, Metric, Plan, Stage};

use crate::simulation::{Conditions, Simulation, names, plain, plan, touches};

fn slow_if(slow: bool) -> f64 {
    if slow { 0.7 } else { 1.0 }
}

#[track_caller]
fn assert_blames(hosts: usize, speed: impl Fn(Link) -> f64, expected: &[&str]) {
    for seed in 0..5 {
        let (verdict, blamed, text) =
            Simulation::new(seed, |at| speed(at.link)).judge(&plain(hosts));
        assert_eq!(blamed, expected, "{text}");
        assert_eq!(verdict, if expected.is_empty() { "pass" } else { "fail" }, "{text}");
    }
}

#[test]
fn each_fault_is_one_finding_at_any_size() {
    for hosts in [3, 4, 7, 16] {
        assert_blames(hosts, |_| 1.0, &[]);
        assert_blames(hosts, |link| slow_if(touches(link, 1)), &["n1"]);
        assert_blames(hosts, |link| slow_if(link.from == 2), &["n2, sending"]);
        assert_blames(hosts, |link| slow_if(link.to == 0), &["n0, receiving"]);
        assert_blames(
            hosts,
            |link| slow_if((link.from, link.to) == (2, 1)),
            &["between n1 and n2, n2 to n1"],
        );
        assert_blames(
            hosts,
            |link| slow_if(touches(link, 0) && touches(link, 2)),
            &["between n0 and n2"],
        );
        assert_blames(hosts, |link| if touches(link, 1) { 0.0 } else { 1.0 }, &["n1"]);
        assert_blames(hosts, |link| if link.from == 1 { -1.0 } else { 1.0 }, &["n1, sending"]);
    }
}

#[test]
fn faults_do_not_hide_each_other() {
    let speed =
        |link: Link| slow_if(touches(link, 3) || link.from == 5 || (link.from, link.to) == (8, 9));
    assert_blames(16, speed, &["n3", "n5, sending", "between n8 and n9, n8 to n9"]);
}

#[test]
fn a_bad_path_blames_no_host() {
    let across = |edge: usize| move |link: Link| slow_if((link.from < edge) != (link.to < edge));
    assert_blames(8, across(4), &["between [n0, n1, n2, n3] and [n4, n5, n6, n7]"]);
    assert_blames(10, across(2), &["between [n0, n1] and [n2, n3, n4, n5, n6, n7, n8, n9]"]);
}

#[test]
fn shared_uplinks_are_contention_and_hide_no_bad_pair() {
    let speed = |Conditions { link, links_in_use, .. }| {
        let shared = link.from / 8 != link.to / 8 && links_in_use > 8;
        if shared { 0.5 } else { slow_if((link.from, link.to) == (3, 20)) }
    };
    let (_, blamed, text) = Simulation::new(1, speed).judge(&plain(48));
    assert_eq!(blamed, ["between n3 and n20, n3 to n20"], "{text}");
    assert!(text.contains("after failing under load"), "{text}");
}

#[test]
fn a_bad_host_costs_few_retests() {
    let [healthy, faulty] = [99, 5].map(|bad| {
        let mut simulation = Simulation::new(1, |at| slow_if(touches(at.link, bad)));
        simulation.noise = 0.0;
        simulation.run(&plain(40));
        simulation.measurements
    });
    assert_eq!(healthy, 39 * 5 + 1 + 3);
    assert_eq!(faulty - healthy, 18);
}

#[test]
fn relaxed_ordering_is_tried_before_a_host_is_failed() {
    let speed = |at: Conditions| slow_if(at.link.to == 2 && !at.batch.relaxed_ordering);
    let (verdict, _, text) = Simulation::new(1, speed).judge(&plain(8));
    assert!(verdict == "pass" && text.contains("with relaxed ordering"), "{text}");
    assert_eq!(
        Simulation::new(1, speed).judge(&Plan { try_relaxed_ordering: false, ..plain(8) }).1,
        ["n2, receiving"]
    );
}

#[test]
fn a_quick_run_finds_a_bad_host() {
    let mut simulation = Simulation::new(1, |at| slow_if(touches(at.link, 41)));
    assert_eq!(simulation.judge(&Plan { quick: true, ..plain(101) }).1, ["n41"]);
    assert!(simulation.measurements < 60);
}

#[test]
fn a_dead_host_is_a_finding_and_the_others_finish() {
    let mut simulation = Simulation::new(1, |at| slow_if(at.link.from == 2));
    simulation.death = Some((6, 12));
    assert_eq!(simulation.judge(&plain(9)).1, ["n2, sending", "n6"]);
}

#[test]
fn a_soak_names_the_host_that_flaps_and_the_worst_interval() {
    let speed = |Conditions { link, batch, .. }| match batch.stage {
        Stage::Soak if touches(link, 3) => 0.0,
        Stage::Soak => slow_if(touches(link, 0) && touches(link, 1)),
        _ => 1.0,
    };
    let (_, blamed, text) =
        Simulation::new(1, speed).judge(&Plan { soak: Duration::from_millis(300), ..plain(6) });
    assert_eq!(blamed, ["n3"], "{text}");
    assert!(
        text.contains("during the soak") && text.contains("two-way, between n0 and n1"),
        "{text}"
    );
}

#[test]
fn a_pair_that_breaks_only_in_the_bisection_is_no_pass() {
    let breaks = |at: Conditions| at.batch.metric == Metric::Bisection && touches(at.link, 1);
    let (verdict, _, text) =
        Simulation::new(1, |at| if breaks(at) { 0.0 } else { 1.0 }).judge(&plain(4));
    assert!(verdict == "incomplete" && text.contains("n1 and n3 broke off"), "{text}");
}

#[test]
fn with_no_link_there_is_no_soak_to_wait_for() {
    let portless = plan(Layout { hosts: names(3), rails: Vec::new() });
    let (_, _, text) =
        Simulation::new(1, |_| 1.0).judge(&Plan { soak: Duration::from_secs(5), ..portless });
    assert!(text.contains("the soak ended after 0s of 5s"), "{text}");
}
