use fabbench_accept::{Layout, Plan, Port, Rail, Spec};
use fabbench_doctor::{Host, diagnose};
use fabbench_inventory::Inventory;
use fabbench_mockhost::{Card, Machine, MockHost};

use crate::hardware::{cluster_of, inventories, plan_for, two_rails};
use crate::simulation::{
    Conditions, GBPS, Judged, Simulation, assert_incomplete, assert_judged, names, plan,
};
use crate::specs::parse;

fn set_down(host: &MockHost, device: &str) {
    host.device_named(device, "ports/1/state", "1: DOWN");
}

/// Each link carries what its ports trained to, less what `uplink` Gb/s for two adapters takes away.
fn judge_as_trained(plan: &Plan, uplink: f64) -> Judged {
    let speed = |Conditions { link, links, .. }: Conditions| {
        let gbps = |host| plan.layout.port(host, link.rail).unwrap().trained_gbps.unwrap();
        let shares = links.iter().any(|other| other.rail == link.rail ^ 1);
        0.98 * gbps(link.from).min(gbps(link.to)).min(if shares { uplink / 2.0 } else { uplink })
            / GBPS
    };
    Simulation::new(1, speed).judge(plan)
}

#[test]
fn every_kind_of_machine_passes_and_its_one_fault_is_named() {
    for machine in Machine::ALL {
        let judge = |faulty: bool| {
            let mut device = String::new();
            let variables =
                machine.variables().iter().map(|&(k, v)| (k.into(), v.into())).collect();
            let hosts = Vec::from_iter((0..4).map(|number| {
                let mock = machine.build(number + 1);
                if faulty && number == 2 {
                    device = machine.plant_fault(&mock);
                }
                let inventory = Inventory::read_with_environment(mock.root(), &variables);
                let mut host = Host::new(format!("n{number}"), inventory);
                host.read_counters(mock.root());
                host
            }));
            let inventories = Vec::from_iter(hosts.iter().map(|host| host.inventory.clone()));
            let plan = Plan { checks: diagnose(&hosts), ..plan_for(&inventories, Spec::default()) };
            let uplink = match machine {
                Machine::AzureNdv4 => 215.0,
                Machine::SocketDirect => 196.0,
                _ => f64::INFINITY,
            };
            for (rail, name) in machine.compute_devices(1).iter().enumerate() {
                assert_eq!(plan.layout.port(0, rail).unwrap().device, *name, "{machine:?}");
            }
            (judge_as_trained(&plan, uplink), device)
        };
        println!("{machine:?}");
        assert_judged(&judge(false).0, &[], &[]);
        let ((_, blamed, text), device) = judge(true);
        assert!(
            blamed.len() == 1 && blamed[0].starts_with("n2") && text.contains(&device),
            "{text}"
        );
    }
}

#[test]
fn a_bond_is_held_to_the_sum_of_its_members() {
    let inventories = inventories(4, |number| Machine::Bond.build(number), |_, _| {});
    let plan = plan_for(&inventories, parse("rate_gbps = 400").unwrap());
    assert_eq!(plan.layout.port(0, 0).unwrap().links, 2);
    assert_judged(&judge_as_trained(&plan, f64::INFINITY), &[], &[]);
    assert_judged(&judge_as_trained(&plan, 196.0), &["the fabric on mlx5_bond_0:1"], &[]);
}

#[test]
fn a_slower_network_is_listed_unless_the_spec_gives_it_terms() {
    let hosts = inventories(
        4,
        |number| two_rails(number).with("mlx5_2", &Card::ROCE),
        |_, host| {
            host.device_named("mlx5_2", "ports/1/rate", "25 Gb/sec (1X EDR)");
        },
    );
    let judge =
        |spec: &str| judge_as_trained(&plan_for(&hosts, parse(spec).unwrap()), f64::INFINITY);
    assert_judged(
        &judge("rate_gbps = 100"),
        &[],
        &["slower network beside the compute fabric: mlx5_2:1", "12 links"],
    );
    assert_judged(&judge("devices = ['^mlx5_0', 'mlx5_[0-1]']"), &[], &["6 links"]);
    let class = "rate_gbps = 100\nports_per_host = 2\n[[class]]\ndevices = 'mlx5_2'\n";
    assert_judged(
        &judge(&format!("{class}rate_gbps = 25\nmin_bandwidth_gbps = 20")),
        &[],
        &["18 links"],
    );
    assert_judged(
        &judge(&format!("{class}min_bandwidth_gbps = 30")),
        &["the fabric on mlx5_2:1"],
        &["in the spec"],
    );
    assert_eq!(judge(&format!("{class}ports_per_host = 2")).1, ["n0", "n1", "n2", "n3"]);
    assert_incomplete(
        &judge("[[class]]\ndevices = 'mlx5_9'"),
        "no active port in the spec's class mlx5_9",
    );
}

#[test]
fn a_port_that_is_down_on_any_share_of_the_hosts_never_passes() {
    for down in 1..8 {
        let plan = cluster_of(8, two_rails, |number, host| {
            if number < down {
                set_down(host, "mlx5_0");
            }
        });
        assert!((0..8).all(|host| plan.layout.port(host, 1).unwrap().device == "mlx5_1"));
        let judged = Simulation::healthy().judge(&plan);
        let hosts = names(down.into());
        match down {
            ..=4 => {
                let phrase = "no active port where other hosts have mlx5_0:1";
                assert_judged(
                    &judged,
                    &Vec::from_iter(hosts.iter().map(String::as_str)),
                    &[phrase],
                );
            }
            7 => assert_incomplete(&judged, "no other host has a matching port"),
            _ => assert_incomplete(&judged, "and fewer on n0, n1"),
        }
    }
}

#[test]
fn hosts_that_share_no_rail_do_not_pass() {
    let make =
        |number| if number <= 3 { MockHost::infiniband(number) } else { MockHost::roce(number) };
    let judged = Simulation::healthy().judge(&cluster_of(6, make, |_, _| {}));
    assert_judged(
        &judged,
        &["between [n0, n1, n2] and [n3, n4, n5] on all rails"],
        &["share no rail"],
    );

    // Each group has lost another rail, and the two rails are separate fabrics.
    let plan = cluster_of(6, two_rails, |number, host| {
        set_down(host, ["mlx5_0", "mlx5_1"][usize::from(number / 3)])
    });
    let apart = |at: Conditions| crate::simulation::dead_if(at.link.from / 3 != at.link.to / 3);
    assert_eq!(Simulation::new(1, apart).judge(&plan).0, "fail");
}

#[test]
fn a_ring_without_a_switch_passes_until_a_cable_is_missing() {
    let ring = |cables: usize| {
        let rail = |cable: usize| {
            let port = |host| {
                [cable, (cable + 1) % 5].contains(&host).then(|| Port::with_rate(Some(108.0)))
            };
            Rail::new((0..5).map(port).collect())
        };
        Simulation::healthy().judge(&plan(Layout::new(names(5), (0..cables).map(rail).collect())))
    };
    assert_judged(&ring(5), &[], &["5 links"]);
    assert_judged(&ring(4), &["n0", "n4"], &[]);
}
