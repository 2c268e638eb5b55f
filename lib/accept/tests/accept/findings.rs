use std::time::Duration;

use fabbench_accept::{Link, Metric, Plan, Tuning};
use fabbench_mockhost::MockHost;
use fabbench_report::{Findings, Format};

use crate::hardware::{cluster, cluster_of, two_rails};
use crate::simulation::{
    Conditions, Simulation, assert_incomplete, assert_judged, dead_if, plain, slow_if, verdict,
};

#[track_caller]
fn assert_blames(hosts: usize, speed: impl Fn(Link) -> f64, expected: &[&str]) {
    for seed in 0..5 {
        assert_judged(
            &Simulation::new(seed, |at| speed(at.link)).judge(&plain(hosts)),
            expected,
            &[],
        );
    }
}

#[test]
fn each_fault_is_one_finding_at_any_size() {
    for hosts in [3, 4, 7, 16] {
        assert_blames(hosts, |_| 1.0, &[]);
        assert_blames(hosts, |link| slow_if(link.touches(1)), &["n1"]);
        assert_blames(hosts, |link| slow_if(link.from == 2), &["n2, sending"]);
        assert_blames(hosts, |link| slow_if(link.to == 0), &["n0, receiving"]);
        assert_blames(
            hosts,
            |link| slow_if((link.from, link.to) == (2, 1)),
            &["between n1 and n2, n2 to n1"],
        );
        assert_blames(
            hosts,
            |link| slow_if(link.touches(0) && link.touches(2)),
            &["between n0 and n2"],
        );
        assert_blames(hosts, |link| if link.touches(1) { 0.0 } else { 1.0 }, &["n1"]);
        assert_blames(hosts, |link| if link.from == 1 { -1.0 } else { 1.0 }, &["n1, sending"]);
    }
}

#[test]
fn faults_do_not_hide_each_other() {
    let speed =
        |link: Link| slow_if(link.touches(3) || link.from == 5 || (link.from, link.to) == (8, 9));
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
    let speed = |Conditions { link, links, .. }: Conditions| {
        let shared = link.from / 8 != link.to / 8 && links.len() > 8;
        if shared { 0.5 } else { slow_if((link.from, link.to) == (3, 20)) }
    };
    let (_, blamed, text) = Simulation::new(1, speed).judge(&plain(48));
    assert_eq!(blamed, ["between n3 and n20, n3 to n20"], "{text}");
    assert!(text.contains("after failing under load"), "{text}");
}

#[test]
fn a_bad_host_costs_few_retests() {
    let [healthy, faulty] = [99, 5].map(|bad| {
        let mut simulation = Simulation::new(1, |at| slow_if(at.link.touches(bad)));
        simulation.noise = 0.0;
        simulation.run(&plain(40));
        simulation.measurements
    });
    assert_eq!(healthy, 39 * 5 + 1 + 3);
    assert_eq!(faulty - healthy, 18);
}

#[test]
fn strict_ordering_and_writes_are_tried_before_a_host_is_failed() {
    for (tuning, phrase, without) in [
        (
            Tuning::StrictOrdering,
            "relaxed ordering",
            Plan { try_strict_ordering: false, ..plain(8) },
        ),
        (Tuning::Writes, "writes on several", Plan { try_writes: false, ..plain(8) }),
    ] {
        let speed = |at: Conditions| slow_if(at.link.to == 2 && at.batch.tuning != tuning);
        assert_judged(
            &Simulation::new(1, speed).judge(&plain(8)),
            &[],
            &["passed only with", phrase],
        );
        assert_judged(&Simulation::new(1, speed).judge(&without), &["n2, receiving"], &[]);
    }
}

#[test]
fn links_that_only_writes_can_fill_pass_without_a_retest_each() {
    let plan = cluster_of(8, MockHost::infiniband, |_, _| {});
    let [sends, writes] = [1.0, 0.6].map(|share| {
        let mut simulation =
            Simulation::new(
                1,
                move |at| if at.batch.tuning == Tuning::Writes { 1.0 } else { share },
            );
        simulation.noise = 0.0;
        let phrases = ["measured with RDMA writes"];
        assert_judged(&simulation.judge(&plan), &[], &phrases[..usize::from(share < 1.0)]);
        simulation.measurements
    });
    assert_eq!(writes, sends + 1);
}

#[test]
fn the_one_good_host_among_slow_ones_is_not_blamed() {
    for good in 0..8 {
        let slow =
            |end| Vec::from_iter((0..8).filter(|&h| h != good).map(|h| format!("n{h}, {end}")));
        for (end, expected) in [(0, slow("sending")), (1, slow("receiving"))] {
            let expected = Vec::from_iter(expected.iter().map(String::as_str));
            assert_blames(8, |link| slow_if([link.from, link.to][end] != good), &expected);
        }
    }
    let two_good = |link: Link| slow_if(link.from.max(link.to) > 1);
    assert_blames(8, two_good, &["n2", "n3", "n4", "n5", "n6", "n7"]);
}

#[test]
fn slow_ports_that_show_their_cause_leave_the_good_one_alone() {
    let plan = cluster_of(8, MockHost::infiniband, |number, host| {
        host.device("hca_type", "MT4119");
        if number != 3 {
            host.port("rate", "56 Gb/sec (4X FDR)");
        }
    });
    let expected = [0, 1, 2, 4, 5, 6, 7].map(|host| format!("n{host} mlx5_0:1"));
    let judged = Simulation::new(1, |_| 0.55).judge(&plan);
    assert_judged(&judged, &expected.each_ref().map(String::as_str), &[]);
}

#[test]
fn where_every_link_is_slow_no_port_is_called_faulty() {
    let plan = cluster(MockHost::infiniband, |_, _| {});
    let evidence = Simulation::new(1, |_| 0.5).run(&plan);
    let ports = verdict(&plan, &evidence).render(Format::Csv).unwrap();
    assert_eq!((ports.matches(",suspect,").count(), ports.matches(",fail,").count()), (4, 0));
}

#[test]
fn a_port_that_dies_or_slows_at_any_time_is_the_only_finding() {
    let plan = cluster_of(6, two_rails, |_, _| {});
    let mut healthy = Simulation::healthy();
    healthy.run(&plan);
    // The last three seconds are the bisection and the reference links, which judge no port.
    for tenths in (0..healthy.time.as_millis() as u64 / 100 - 30).step_by(3) {
        for (rail, share) in [(0, 0.0), (1, 0.0), (0, 0.3), (1, 0.3)] {
            let is_hit = |at: Conditions| {
                at.link.touches(2)
                    && at.link.rail == rail
                    && at.time >= Duration::from_millis(100 * tenths)
            };
            let (_, blamed, text) =
                Simulation::new(1, |at| if is_hit(at) { share } else { 1.0 }).judge(&plan);
            let port = format!("n2 mlx5_{rail}:1");
            assert!(blamed.len() == 1 && blamed[0].starts_with(&port), "at {tenths}: {text}");
        }
    }
}

#[test]
fn the_estimate_is_corrected_on_slow_links() {
    let (plan, mut simulation) = (plain(16), Simulation::healthy());
    (simulation.slowness, simulation.noise) = (9.0, 0.0);
    simulation.run(&plan);
    let [(when, remaining)] = simulation.estimates[..] else {
        panic!("{:?}", simulation.estimates)
    };
    assert!(simulation.time > 4 * plan.estimate().1 && when < simulation.time / 8);
    assert!(((when + remaining).div_duration_f64(simulation.time) - 1.0).abs() < 0.1);
}

#[test]
fn a_quick_run_finds_a_bad_host() {
    let mut simulation = Simulation::new(1, |at| slow_if(at.link.touches(41)));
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
fn a_pair_that_breaks_only_in_the_bisection_is_no_pass() {
    let speed =
        |at: Conditions| dead_if(at.batch.metric == Metric::Bisection && at.link.touches(1));
    assert_incomplete(&Simulation::new(1, speed).judge(&plain(4)), "n1 and n3 failed during");
}
