//! RoCE switches that choose among equal paths by the flow label.

use fabbench_accept::Plan;
use fabbench_mockhost::MockHost;

use crate::hardware::cluster_of;
use crate::simulation::{Conditions, Judged, Simulation, assert_judged};

const BAD_PATH: &str = "one of several equal paths on mlx5_0:1";

fn roce(hosts: u8) -> Plan {
    Plan { try_flow_labels: true, ..cluster_of(hosts, MockHost::roce, |_, _| {}) }
}

/// Leaves of four hosts, with `paths` spines of which the first has the speed `first`.
fn judge(plan: &Plan, paths: u32, first: f64, slow_host: Option<usize>) -> Judged {
    let speed = |Conditions { link, batch, .. }: Conditions| {
        let crosses = link.from / 4 != link.to / 4;
        match plan.flow_label(batch, link) {
            _ if slow_host.is_some_and(|host| link.touches(host)) => 0.6,
            Some(label) if crosses && label % paths == 0 => first,
            _ => 1.0,
        }
    };
    Simulation::new(1, speed).judge(plan)
}

#[test]
fn one_slow_or_dead_path_among_equal_ones_is_named_and_no_host() {
    let plan = roce(16);
    assert_judged(&judge(&plan, 8, 1.0, None), &[], &[]);
    for (paths, speed) in [(2, 0.5), (4, 0.7), (8, 0.5), (32, 0.5), (8, 0.0)] {
        let phrases = ["with flow label", "UDP source port", "passed with"];
        assert_judged(&judge(&plan, paths, speed, None), &[BAD_PATH], &phrases);
    }
}

#[test]
fn a_slow_host_is_slow_on_every_path() {
    let plan = roce(16);
    assert_judged(&judge(&plan, 8, 1.0, Some(5)), &["n5 mlx5_0:1"], &[]);
    assert_judged(&judge(&plan, 8, 0.5, Some(5)), &["n5 mlx5_0:1", BAD_PATH], &[]);
}
