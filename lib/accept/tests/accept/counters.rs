use std::time::Duration;

use fabbench_accept::Plan;
use fabbench_mockhost::MockHost;

use crate::hardware::cluster;
use crate::simulation::{Judged, Simulation, assert_incomplete, assert_judged, dead_if};
use crate::specs::parse;

fn judge(hours: u64, name: &'static str, counts: [u64; 2], terms: &str) -> Judged {
    let mut plan = cluster(MockHost::infiniband, |_, _| {});
    plan.soak = Duration::from_secs(hours * 3600);
    plan.spec = parse(format!("transport = 'rc'\n{terms}")).unwrap();
    let mut simulation = Simulation::healthy();
    simulation.counter = ((2, 0), name, counts);
    simulation.judge(&plan)
}

#[test]
fn counters_are_judged_by_their_rates() {
    for (hours, name, allowed, too_many) in [
        (0, "symbol_error", 1, 2),
        (8, "symbol_error", 80, 90),
        (0, "port_xmit_discards", 10, 11),
        (8, "port_xmit_discards", 800, 900),
        (8, "link_downed", 0, 1),
        (8, "req_transport_retries_exceeded", 0, 1),
    ] {
        assert_judged(&judge(hours, name, [7, 7 + allowed], ""), &[], &[]);
        assert_judged(&judge(hours, name, [7, 7 + too_many], ""), &["n2 mlx5_0:1"], &[name]);
    }
    assert_judged(&judge(0, "oos_drop_count", [0, 5000], ""), &[], &["oos_drop_count grew"]);
}

#[test]
fn the_spec_sets_a_counters_limit() {
    let limits = "[max_per_hour]\nsymbol_error = 0";
    assert_judged(
        &judge(1, "symbol_error", [0, 1], limits),
        &["n2 mlx5_0:1"],
        &["none is allowed"],
    );
    assert_judged(&judge(1, "symbol_error", [0, 100], "max_per_hour.symbol_error = 120"), &[], &[]);
    let retries = judge(1, "out_of_sequence", [0, 100], "max_per_hour.out_of_sequence = 50");
    assert_judged(&retries, &["n2 mlx5_0:1"], &["50 are allowed"]);
    assert_incomplete(
        &judge(0, "symbol_error", [0, 0], "max_per_hour.symbol_eror = 1"),
        "no such counter",
    );
}

#[test]
fn a_saturated_counter_is_unknown() {
    assert_incomplete(
        &judge(0, "symbol_error", [65535, 65535], ""),
        "n2 mlx5_0:1: symbol_error unknown",
    );
}

#[test]
fn a_port_is_not_blamed_for_what_it_sent_to_a_dead_one() {
    let plan: Plan = cluster(MockHost::infiniband, |_, _| {});
    for (name, expected) in [
        ("req_transport_retries_exceeded", &["n1 mlx5_0:1"][..]),
        ("link_downed", &["n1 mlx5_0:1", "n2 mlx5_0:1"]),
    ] {
        let mut simulation = Simulation::new(1, |at| dead_if(at.link.touches(1)));
        simulation.counter = ((2, 0), name, [0, 3]);
        assert_judged(&simulation.judge(&plan), expected, &[]);
    }
}
