//! Rails whose names mislead, on the adapter model.

use crate::cabling::{join, routed_roce, wired};
use crate::support::{Ended, fabbench, run};
use crate::{accept_any_speed, alone, assert_blames};
use std::collections::BTreeSet;

fn accept(networks: &[&str]) -> Ended {
    let (_alone, (_fabric, arguments)) = (alone(), wired(networks));
    accept_any_speed(&arguments)
}

/// The pairs of hosts and of ports that were measured.
fn links(ended: &Ended) -> Vec<String> {
    let rows = ended.saved().rows.into_iter().filter(|row| row.test == "latency");
    let links = rows.map(|row| format!("{}{} {}", row.src, row.dst, row.device.replace(":1", "")));
    BTreeSet::from_iter(links).into_iter().collect()
}

#[test]
fn crossed_rails_are_tested_as_they_are_cabled() {
    let ended = accept(&["x y Own", "y x Other"]);
    assert_blames(&ended.output, 0, &[]);
    assert_eq!(links(&ended), ["ab model0 / model1", "ab model1 / model0"]);
    ended.assert_printed(0, &["ports that reach no other host: model2:1"]);
}

#[test]
fn each_cable_of_a_ring_without_a_switch_is_tested() {
    let ended = accept(&["ab ca", "bc ab", "ca bc"]);
    assert_blames(&ended.output, 0, &[]);
    assert_eq!(links(&ended), ["ab model0 / model1", "ac model1 / model0", "bc model0 / model1"]);
}

#[test]
#[ignore = "long: waits for several time-outs"]
fn routed_roce_passes_until_a_host_loses_its_vlan() {
    let (_alone, mut hosts) = (alone(), routed_roce(3));
    let (_fabric, arguments) = join(hosts.clone());
    let healthy = accept_any_speed(&arguments);
    assert_blames(&healthy.output, 0, &[]);
    assert_eq!(links(&healthy), ["ab model1", "ac model1", "bc model1"]);

    hosts[1].devices[1].ports[0].gids.pop();
    let (_fabric, arguments) = join(hosts);
    assert_blames(&accept_any_speed(&arguments).output, 1, &["b"]);
}

#[test]
#[ignore = "long: waits for several time-outs"]
fn a_miscabled_port_is_named_alone() {
    assert_blames(&accept(&["x y", "x elsewhere", "y x"]).output, 1, &["b model1:1"]);
}

#[test]
#[ignore = "long: waits for several time-outs"]
fn a_ring_names_the_ends_of_a_dead_cable_and_is_retested_as_a_whole() {
    let ended = accept(&["ab da", "bc ab", "cut bc", "da torn"]);
    assert_blames(&ended.output, 1, &["c", "d"]);
    ended.assert_printed(1, &["the cable of model0:1", "the cable of model1:1"]);

    let (_alone, (_fabric, arguments)) =
        (alone(), wired(&["ab ea", "bc ab", "cd bc", "de cd", "ea de"]));
    let first = accept_any_speed(&arguments);
    let mut retest = fabbench("accept --format json --hosts c --retest");
    let retest = run(retest.arg(first.run_folder()).args(&arguments[2..]));
    assert_blames(&retest.output, 0, &[]);
}
