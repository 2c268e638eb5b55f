//! `p2p`, `doctor` and `accept` on made-up servers. fabbench reads the server's files, and the
//! adapter model plays a device for each of its ports.

use crate::support::{fabbench, run};
use crate::{accept_any_speed, alone, assert_blames};
use fabbench_inventory::{Inventory, Kind, PortState};
use fabbench_mockhost::{Machine, MockHost};
use fabbench_model::{Device, Fabric, Host, Link, LinkLayer, Port, Speed};
use std::fs;
use tempfile::NamedTempFile;

/// Two servers of one kind.
pub struct Servers {
    pub arguments: [String; 4],
    /// The device with the planted fault, on node2.
    faulty: Option<String>,
    _kept: (Fabric, [MockHost; 2], NamedTempFile),
}

/// The compute fabric is rail-only. Every other type of port has a network of its own, except those
/// for NVSwitches, which reach no other host.
fn model_of(machine: Machine, number: u8, mock: &MockHost) -> Host {
    let (inventory, compute) = (Inventory::read(mock.root()), machine.compute_devices(number));
    let device = |(name, device): (&String, &fabbench_inventory::Device)| {
        let found = &device.ports[&1];
        let rate = found.rate.as_ref().unwrap();
        let port = Port {
            network: match compute.iter().position(|other| other == name) {
                Some(rail) => format!("rail {rail}"),
                None if device.manages_nvswitch => format!("inside {number}"),
                None => inventory.board(name),
            },
            link_layer: if found.kind == Kind::Roce {
                LinkLayer::Ethernet
            } else {
                LinkLayer::Infiniband
            },
            link: if found.state == PortState::Active { Link::Active } else { Link::Down },
            lanes: rate.lanes.unwrap(),
            speed: match rate.speed.as_deref().unwrap() {
                "NDR" => Speed::Ndr,
                "HDR" => Speed::Hdr,
                _ => Speed::Edr,
            },
            ..Port::default()
        };
        Device { name: name.clone(), ports: vec![port], ..Device::default() }
    };
    let devices = inventory.devices.iter().map(device).collect();
    Host { devices, ..Host::new(&format!("node{number}")) }
}

impl Servers {
    pub fn new(machine: Machine, has_fault: bool) -> Self {
        let (mut fabric, mocks) = (Fabric::new(), [1, 2].map(|number| machine.build(number)));
        let faulty = has_fault.then(|| machine.plant_fault(&mocks[1]));
        let mut script = String::new();
        for (number, mock) in (1..).zip(&mocks) {
            fabric.add(model_of(machine, number, mock));
            // Other tests probe these, and each takes a while to load.
            for library in ["libfabric.so.1", "libpsm2.so.2", "libucp.so.0"] {
                if machine.variables().is_empty() {
                    mock.remove(&format!("usr/lib64/{library}"));
                }
            }
            script += &format!("[ $1 = node{number} ] && root={}\n", mock.root().display());
        }
        let variables = machine.variables().iter().map(|(name, value)| format!(" {name}={value}"));
        let (ssh, variables) = (fabric.ssh(), String::from_iter(variables));
        script += &format!(
            r#"host=$1; shift; exec {ssh} $host "export FABBENCH_ROOT=$root{variables}; $*""#
        );
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, script).unwrap();
        let ssh = format!("sh {}", file.path().display());
        let arguments = ["--hosts", "node1,node2", "--ssh", &ssh].map(String::from);
        Self { arguments, faulty, _kept: (fabric, mocks, file) }
    }
}

fn check(machine: Machine) {
    let _alone = alone();
    let healthy = Servers::new(machine, false);
    let on = |servers: &Servers, command: &str| run(fabbench(command).args(&servers.arguments));
    let p2p = on(&healthy, "p2p --test latency --sizes 8 --iters 4 --rounds 1 --timeout 60s");
    for (number, host) in (1..).zip(p2p.saved().info.hosts) {
        assert_eq!(host.device, format!("{}:1", machine.compute_devices(number)[0]), "{machine:?}");
    }
    on(&healthy, "doctor --live --timeout 60s").assert_printed(0, &[]);
    let accepted = accept_any_speed(&healthy.arguments);
    assert_blames(&accepted.output, 0, &[]);
    let rows = accepted.rows();
    for device in machine.compute_devices(1) {
        assert!(rows.iter().any(|row| row.device.starts_with(&format!("{device}:"))), "{device}");
    }

    let broken = Servers::new(machine, true);
    let device = broken.faulty.as_deref().unwrap();
    on(&broken, "doctor --live --timeout 60s").assert_printed(1, &[device]);
    let failed = accept_any_speed(&broken.arguments);
    // A port that is down is on no rail, so its host is named, and the evidence has the port.
    let part =
        if machine == Machine::HgxB200 { "node2".into() } else { format!("node2 {device}:1") };
    assert_blames(&failed.output, 1, &[&part]);
    failed.assert_printed(1, &[device]);
}

#[test]
fn a_guest_passes_and_its_one_fault_is_named() {
    check(Machine::KvmGuest);
}

/// The model cannot play Omni-Path.
#[test]
#[ignore = "long: up to twelve ports on each host"]
fn every_kind_of_server_passes_and_its_one_fault_is_named() {
    for machine in Machine::ALL.into_iter().filter(|&machine| machine != Machine::OmniPathOpx) {
        println!("{machine:?}");
        check(machine);
    }
}

#[test]
fn each_member_of_a_bond_gets_a_queue_pair() {
    let (_alone, servers) = (alone(), Servers::new(Machine::Bond, false));
    let rows = accept_any_speed(&servers.arguments).rows();
    let pairs = |row: &fabbench_results::Row| row.method.contains("2 queue pairs");
    assert!(rows.iter().all(|row| pairs(row) == (row.test != "latency")), "{rows:?}");
}
