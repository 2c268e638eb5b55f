use fabbench_accept::line_rate::{LEAST_PERCENT, pcie_gbps, wire_gbps};
use fabbench_accept::{Layout, Plan, Spec};
use fabbench_doctor::Host;
use fabbench_inventory::{Inventory, Kind, PcieLink, Rate};
use fabbench_mockhost::{Card, MockHost};

use crate::simulation::{Simulation, assert_judged, names, plan};

pub fn two_rails(number: u8) -> MockHost {
    MockHost::infiniband(number).with("mlx5_1", &Card::INFINIBAND)
}

/// Four hosts, of which `change` may alter any by its number.
pub fn cluster(make: impl Fn(u8) -> MockHost, change: impl Fn(u8, &MockHost)) -> Plan {
    cluster_of(4, make, change)
}

pub fn cluster_of(
    hosts: u8,
    make: impl Fn(u8) -> MockHost,
    change: impl Fn(u8, &MockHost),
) -> Plan {
    plan_for(&inventories(hosts, make, change), Spec::default())
}

pub fn inventories(
    hosts: u8,
    make: impl Fn(u8) -> MockHost,
    change: impl Fn(u8, &MockHost),
) -> Vec<Inventory> {
    let read = |number| {
        let host = make(number + 1);
        change(number, &host);
        Inventory::read(host.root())
    };
    (0..hosts).map(read).collect()
}

pub fn plan_for(inventories: &[Inventory], spec: Spec) -> Plan {
    plan_for_some(inventories, names(inventories.len()), spec)
}

pub fn plan_for_some(inventories: &[Inventory], hosts: Vec<String>, spec: Spec) -> Plan {
    let examine = |name: &String| {
        let inventory = inventories.get(name[1..].parse::<usize>().ok()?)?;
        Some(Host::new(name, inventory.clone()))
    };
    let known = Vec::from_iter(hosts.iter().filter_map(examine));
    let layout = Layout::find(hosts, |name| known.iter().find(|h| h.name == name), None, &spec);
    Plan { spec, ..plan(layout) }
}

#[test]
fn published_healthy_figures_pass_and_fail_at_85_percent() {
    // Each with the least PCIe link that such an adapter has, in GT/s on 16 lanes.
    for (kind, gbps, speed, mtu, gt_per_s, figures) in [
        (Kind::InfiniBand, 100.0, "EDR", 4096, 8.0, &[12.2 * 8.0, 12.3 * 8.0][..]),
        (Kind::InfiniBand, 200.0, "HDR", 4096, 16.0, &[192.0, 197.0]),
        (Kind::InfiniBand, 400.0, "NDR", 4096, 32.0, &[392.0]),
        (Kind::Roce, 100.0, "EDR", 4096, 8.0, &[98.0]),
        (Kind::Roce, 100.0, "EDR", 1024, 8.0, &[92.5]),
        (Kind::OmniPath, 100.0, "EDR", 8192, 8.0, &[11.6 * 8.0]),
    ] {
        let rate = Rate { gbps, lanes: Some(4), speed: Some(speed.into()) };
        let expected =
            wire_gbps(kind, &rate, mtu).unwrap().min(pcie_gbps(PcieLink { gt_per_s, lanes: 16 }));
        let limit = expected * LEAST_PERCENT / 100.0;
        for &figure in figures {
            println!(
                "{kind} {gbps} at MTU {mtu}: expects {expected:.1}, limit {limit:.1}, real {figure:.1}"
            );
            assert!((limit..=expected).contains(&figure) && figure * 0.85 < limit);
        }
    }
}

#[test]
fn a_uniformly_slow_cluster_fails_as_a_whole() {
    let plan = cluster(MockHost::infiniband, |_, _| {});
    assert_eq!(Simulation::new(1, |_| 1.0).judge(&plan).0, "pass");
    let (_, blamed, text) = Simulation::new(1, |_| 0.85).judge(&plan);
    assert_eq!(blamed, ["the fabric on mlx5_0:1"]);
    assert!(text.contains("of the 99.27 Gb/s that the hardware allows"), "{text}");
}

#[test]
fn a_dead_port_is_named_even_where_all_other_links_are_slow() {
    let plan = cluster_of(3, MockHost::infiniband, |_, _| {});
    let judged = Simulation::new(1, |at| if at.link.touches(1) { 0.0 } else { 0.5 }).judge(&plan);
    assert_judged(&judged, &["the fabric on mlx5_0:1", "n1 mlx5_0:1"], &[]);
    assert_judged(&Simulation::new(1, |_| 0.0).judge(&plan), &["the fabric on mlx5_0:1"], &[]);
}

#[test]
fn a_link_that_trained_down_keeps_its_threshold() {
    let degrade = |number, host: &MockHost| {
        host.device("hca_type", "MT4119");
        match number {
            0 => host.port("rate", "25 Gb/sec (1X EDR)"),
            1 => host.port("rate", "56 Gb/sec (4X FDR)"),
            2 => host.device("device/current_link_width", 4),
            _ => host,
        };
    };
    let expected = cluster(MockHost::infiniband, degrade).layout.expected_gbps(0).unwrap();
    assert!(expected.iter().all(|&gbps| gbps > 96.0), "{expected:?}");
}

#[test]
fn rails_are_judged_apart_and_then_together() {
    let plan = cluster(two_rails, |_, _| {});
    // Both ports are functions of one card.
    let card = pcie_gbps(PcieLink { gt_per_s: 8.0, lanes: 16 });
    assert!((plan.layout.expected_gbps(2).unwrap()[0] - card).abs() < 1e-6);
    let mut one_rail =
        Simulation::new(1, |at| if at.link.touches(1) && at.link.rail == 1 { 0.6 } else { 1.0 });
    assert_eq!(one_rail.judge(&plan).1, ["n1 mlx5_1:1"]);
    let mut together =
        Simulation::new(1, |at| if at.link.touches(2) && at.batch.all_rails { 0.4 } else { 1.0 });
    assert_eq!(together.judge(&plan).1, ["n2"]);
}

#[test]
fn a_rate_that_only_the_transport_knows_is_a_limit_too() {
    let plan = plan(Layout::plain(names(4), |host| (host != 1).then_some(100.0)));
    assert_judged(&Simulation::healthy().judge(&plan), &[], &[]);
    let judged = Simulation::new(1, |_| 0.5).judge(&plan);
    assert_judged(&judged, &["the fabric"], &["of the 90.00 Gb/s that the hardware allows"]);
}
