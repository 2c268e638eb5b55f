//! Hosts with many ports: the healthy ones pass, and one planted fault is named alone.

use fabbench_doctor::Status::{Fail, Warn};
use fabbench_doctor::{Host, Requirements, diagnose};
use fabbench_inventory::{Interface, PcieLink};
use fabbench_mockhost::{Card, Machine, MockHost};

use crate::{findings, findings_for, only, read};

fn read_all(machine: Machine, mocks: &[MockHost]) -> Vec<Host> {
    mocks.iter().map(|mock| read(mock, machine.variables())).collect()
}

fn take_down<'a>(host: &'a MockHost, device: &str) -> &'a MockHost {
    host.device_named(device, "ports/1/state", "1: DOWN")
}

#[test]
fn each_machine_passes_and_a_planted_fault_is_named_alone() {
    for machine in Machine::ALL {
        let mocks = [1, 2, 3].map(|number| machine.build(number));
        let hosts = read_all(machine, &mocks);
        assert_eq!(findings(&hosts), [], "{machine:?}");
        for (number, host) in (1..).zip(&hosts) {
            let compute = host.inventory.port_classes(&Default::default()).remove(0).ports;
            let compute = Vec::from_iter(compute.into_iter().map(|port| port.device));
            assert_eq!(compute, machine.compute_devices(number), "{machine:?}");
        }

        let port = Some((machine.plant_fault(&mocks[1]), 1));
        let hosts = read_all(machine, &mocks);
        for hosts in [&hosts[1..2], &hosts[..2], &hosts] {
            let found = findings(hosts);
            let [finding] = &found[..] else { panic!("{machine:?}: {found:#?}") };
            assert_eq!((finding.status, &*finding.host, &finding.port), (Fail, "node2", &port));
        }
    }
}

#[test]
fn shared_uplinks_and_wires_limit_the_sum_of_ports() {
    let combined = |machine: Machine, count: usize, wire: f64| {
        let names = machine.compute_devices(1);
        let ports = Vec::from_iter(names[..count].iter().map(|name| (&**name, 1, wire)));
        read(&machine.build(1), &[]).inventory.combined_gbps(&ports, PcieLink::gbps).round()
    };
    assert_eq!([1, 2, 8].map(|n| combined(Machine::AzureNdv4, n, 200.0)), [200.0, 252.0, 1008.0]);
    assert_eq!([1, 2].map(|n| combined(Machine::SocketDirect, n, 200.0)), [126.0, 200.0]);
    assert_eq!(combined(Machine::KvmGuest, 2, 400.0), 800.0);
    assert_eq!(combined(Machine::DgxH100, 8, 400.0), 3200.0);
}

#[test]
fn a_bond_sums_its_members_unless_one_is_a_backup() {
    let mock = Machine::Bond.build(1);
    let summary = || diagnose(&[read(&mock, &[])]).into_iter().find(|c| c.id == "bond").unwrap();
    assert!(summary().message.ends_with("member0 and member1, for 400 Gb/s in total"));
    mock.write("sys/class/net/eth0/bonding/mode", "active-backup 1");
    assert!(summary().message.ends_with("200 Gb/s in total"));
    mock.write("sys/class/net/member0/speed", 100_000);
    only(&findings(&[read(&mock, &[])]), Fail, "bond", &["member0 runs at 100 Gb/s"]);
}

#[test]
fn nvswitch_ports_are_used_only_if_named_and_the_product_data_decides() {
    let mock = Machine::HgxB200.build(1);
    let ports = |devices: &str| {
        let requirements = Requirements { devices: devices.parse().unwrap(), ..Default::default() };
        requirements.ports(&read(&mock, &[]).inventory).len()
    };
    assert_eq!([ports("mlx5_*"), ports("^mlx5_11"), ports("mlx5_0")], [8, 7, 1]);
    mock.device_named("mlx5_0", "device/vpd", "SMDL=SW_MNG");
    assert_eq!(ports("mlx5_*"), 8);
    mock.device_named("mlx5_0", "device/vpd", "SMDL=OTHER");
    assert_eq!(ports("mlx5_*"), 12);
}

#[test]
fn omni_path_without_libpsm2_is_driven_through_libfabric() {
    let mock = Machine::OmniPathOpx.build(1);
    assert_eq!(read(&mock, &[]).inventory.usable_ports()[0].interfaces[0], Interface::Ofi);
    let psm2 = Requirements { interface: Some(Interface::Psm2), ..Default::default() };
    only(&findings_for(&mock, psm2), Fail, "library", &["libpsm2"]);
    mock.remove("usr/lib64/libfabric.so.1");
    only(&findings(&[read(&mock, &[])]), Fail, "library", &["libpsm2"]);
}

#[test]
fn an_excluded_port_may_be_down() {
    let mock = Machine::SplitPorts.build(1);
    take_down(&mock, "mlx5_3");
    only(&findings(&[read(&mock, &[])]), Fail, "port-state", &["7 ports like it", "^mlx5_3:1"]);
    let without = Requirements { devices: "^mlx5_3:1".parse().unwrap(), ..Default::default() };
    assert_eq!(findings_for(&mock, without), []);
}

#[test]
fn several_ports_without_a_link_fail_only_if_they_had_one() {
    let mock = Machine::SplitPorts.build(1);
    take_down(take_down(&mock, "mlx5_3"), "mlx5_4");
    mock.device_named("mlx5_4", "ports/1/counters/link_downed", 1);
    let found = findings(&[read(&mock, &[])]);
    assert_eq!(Vec::from_iter(found.iter().map(|check| check.status)), [Warn, Fail]);
}

#[test]
fn ports_that_are_cabled_are_not_spare_however_many_are_down() {
    let mock = Machine::SplitPorts.build(1);
    for device in ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"] {
        take_down(&mock, device).device_named(device, "ports/1/counters/link_downed", 1);
    }
    let found = findings(&[read(&mock, &[])]);
    assert_eq!(Vec::from_iter(found.iter().map(|check| check.status)), [Fail; 4]);

    let mock = MockHost::infiniband(1).with("mlx5_1", &Card::INFINIBAND);
    mock.device_named("mlx5_1", "ports/1/state", "2: INIT");
    only(&findings(&[read(&mock, &[])]), Fail, "subnet-manager", &["mlx5_1", "opensm"]);
}

#[test]
fn a_second_port_that_most_hosts_use_is_not_spare() {
    let mocks = [1, 2, 3].map(|n| MockHost::infiniband(n).with("mlx5_1", &Card::INFINIBAND));
    let found = || findings(&mocks.each_ref().map(|mock| read(mock, &[])));
    mocks[1].device_named("mlx5_1", "ports/1/rate", "56 Gb/sec (4X FDR)");
    only(&found(), Fail, "port-rate", &["node2", "mlx5_1 port 1", "56 Gb/s"]);
    take_down(&mocks[1], "mlx5_1");
    only(&found(), Fail, "port-state", &["node2", "mlx5_1 port 1", "2 other hosts"]);
}

#[test]
fn a_slower_port_of_the_same_type_may_be_on_another_network() {
    let mocks = [1, 2].map(|number| Machine::AzureNdv4.build(number));
    for mock in &mocks {
        mock.device_named("mlx5_7", "ports/1/rate", "100 Gb/sec (2X HDR)");
    }
    let found = findings(&read_all(Machine::AzureNdv4, &mocks));
    only(&found[..1], Warn, "port-rate", &["every host has such a port"]);
    mocks[0].device_named("mlx5_7", "ports/1/sm_lid", "0x9");
    assert_eq!(findings(&[read(&mocks[0], &[])]), [], "it has another subnet manager");
}

#[test]
fn link_flaps_are_judged_by_the_time_since_boot() {
    let mock = MockHost::roce(1);
    let after = |losses: u32, days: u32| {
        mock.write("sys/class/net/eth0/carrier_down_count", losses);
        findings(&[read(mock.write("proc/uptime", format!("{}.00 0.00", days * 86400)), &[])])
    };
    assert_eq!(after(5, 0), []);
    only(&after(6, 1), Fail, "link-flaps", &["6 times in the 24 h since boot"]);
    only(&after(6, 100), Warn, "link-flaps", &["carrier_down_count"]);
}
