use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fabbench_inventory::{
    Access, CounterClass, Counters, CpuList, Interface, Inventory, Kind, Limit, Readiness, Stack,
    memory_limit,
};
use fabbench_mockhost::{BRIDGE, CARD, Card, MockHost};

fn read_with(host: &MockHost, variables: &[(&str, &str)]) -> Inventory {
    let variables = variables.iter().map(|(k, v)| (k.to_string(), v.to_string()));
    Inventory::read_with_environment(host.root(), &BTreeMap::from_iter(variables))
}

fn read(host: &MockHost) -> Inventory {
    read_with(host, &[])
}

#[test]
fn reads_a_roce_host_and_survives_json() {
    let inventory = read(&MockHost::roce(7));
    let device = &inventory.devices["mlx5_0"];
    assert_eq!((device.kind, device.driver.as_deref()), (Kind::Roce, Some("mlx5_core")));
    assert_eq!(device.nodes["/dev/infiniband/uverbs0"], Access::Granted);
    let port = &device.ports[&1];
    assert_eq!(port.rate.as_ref().unwrap().to_string(), "100 Gb/s (4X EDR)");
    assert_eq!(port.gids.len(), 4, "the hole at index 7 is left out");
    assert_eq!(port.gids[&3].ip().to_string(), "192.0.2.7");
    assert_eq!(port.gids[&3].roce_version, Some(2));
    assert_eq!(inventory.netdevs["eth0"].roce_mtu(), Some(4096));
    assert_eq!(inventory.pci[CARD].bridges[BRIDGE].gbps().round(), 126.0);
    assert_eq!(inventory.cpus_near("mlx5_0"), [4, 5, 6, 7]);
    assert_eq!(inventory.software.rdma_core.as_deref(), Some("48.0"));
    assert_eq!(inventory.limits.memlock, Some(Limit::Unlimited));
    let json = serde_json::to_string(&inventory).unwrap();
    assert_eq!(serde_json::from_str::<Inventory>(&json).unwrap(), inventory);
}

#[test]
fn an_ethernet_ports_rate_is_that_of_its_interface() {
    let host = MockHost::roce(1);
    for (speed, rate) in
        [(50_000, "50 Gb/s"), (100_000, "100 Gb/s (4X EDR)"), (-1, "100 Gb/s (4X EDR)")]
    {
        host.device("device/net/eth0/speed", speed);
        assert_eq!(read(&host).port("mlx5_0", 1).unwrap().rate.as_ref().unwrap().to_string(), rate);
    }
}

#[test]
fn knows_each_family_by_its_driver_whatever_its_name() {
    for (card, kind, interface) in [
        (Card::INFINIBAND, Kind::InfiniBand, Interface::Verbs),
        (Card::ROCE, Kind::Roce, Interface::Verbs),
        (Card::IWARP, Kind::Iwarp, Interface::Verbs),
        (Card::OMNI_PATH, Kind::OmniPath, Interface::Psm2),
        (Card::TRUE_SCALE, Kind::TrueScale, Interface::Verbs),
        (Card::EFA, Kind::Efa, Interface::Ofi),
    ] {
        let readiness = read(&MockHost::bare(1).with("renamed", &card)).readiness();
        let Readiness::Usable(ports) = readiness else { panic!("{kind}: {readiness:?}") };
        assert_eq!((ports[0].kind, ports[0].interfaces[0]), (kind, interface));
    }
}

#[test]
fn tells_no_hardware_from_unusable_hardware() {
    assert_eq!(read(&MockHost::bare(1)).readiness(), Readiness::NoHardware);
    let host = MockHost::infiniband(1);
    let cause = || match read(&host).readiness() {
        Readiness::Unusable(fault) => fault.check,
        other => panic!("{other:?}"),
    };
    host.port("state", "2: INIT");
    assert_eq!(cause(), "subnet-manager");
    host.remove("usr/lib64/libibverbs");
    assert_eq!(cause(), "provider");
    host.remove("dev/infiniband/uverbs0");
    assert_eq!(cause(), "device-node");
    host.remove("sys/class/infiniband");
    assert_eq!(cause(), "driver");
}

#[test]
fn each_cause_that_stops_psm2_is_told_apart() {
    let cause = |host: &MockHost| read(host).psm2_fault().map_or("none".into(), |f| f.check);
    assert_eq!(cause(&MockHost::infiniband(1)), "hardware");
    assert_eq!(cause(&MockHost::bare(1).with("opap1s0", &Card::OMNI_PATH)), "device-name");
    let host = MockHost::omni_path(1);
    assert_eq!(cause(&host), "none");
    assert_eq!(cause(host.device("nfreectxts", 0)), "contexts");
    assert_eq!(cause(host.port("state", "2: INIT")), "subnet-manager");
    assert_eq!(cause(host.remove("dev/hfi1_0")), "device-node");
    assert_eq!(cause(host.remove("sys/class/infiniband")), "driver");
}

#[test]
fn only_state_changes_by_itself() {
    let host = MockHost::omni_path(1);
    let before = read(&host);
    host.device("nfreectxts", 3).write("proc/sys/kernel/random/boot_id", "other");
    host.port("counters/symbol_error", 9);
    let after = read(&host);
    assert_eq!(after.contexts("hfi1_0").map(|c| (c.total, c.free)), Some((16, 3)));
    assert_eq!(Inventory { state: before.state.clone(), ..after }, before);
}

#[test]
fn honours_the_library_path_and_keeps_only_fabric_variables() {
    let host = MockHost::bare(1);
    host.write("opt/ofi/libfabric.so.1", "").write(
        "var/lib/dpkg/status",
        "Package: libfabric1\nVersion: 1.17.0-3\n\nPackage: libpsm2-2\nVersion: 11.2.185-2\n",
    );
    let variables = [
        ("LD_LIBRARY_PATH", "/absent:/opt/ofi"),
        ("FI_PROVIDER", "tcp"),
        ("FI_PSM2_UUID", "a job's key"),
        ("HOME", "/home/x"),
    ];
    let inventory = read_with(&host, &variables);
    let libraries = &inventory.software.libraries;
    assert_eq!(libraries[&Stack::Libfabric].path, "/opt/ofi/libfabric.so.1");
    assert_eq!(libraries[&Stack::Libfabric].package_version, None);
    assert_eq!(libraries[&Stack::Psm2].version(), "11.2.185-2");
    assert_eq!(Vec::from_iter(inventory.environment.keys()), ["FI_PROVIDER"]);
}

#[test]
fn finds_the_threads_of_a_core() {
    let host = MockHost::bare(1);
    host.write("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,5");
    assert_eq!([1, 5, 6].map(|cpu| read(&host).cpu.core_of(cpu)), [1, 1, 6]);
    assert_eq!(CpuList::parse("8,0-2,x,3-99999999999").to_string(), "0-2,8");
}

#[test]
fn reports_growth_of_trouble_only_and_a_full_counter_as_unknown() {
    let host = MockHost::infiniband(1);
    host.port("counters/link_downed", 255).port("counters/port_rcv_errors", "N/A (no PMA)");
    host.port("hw_counters/local_ack_timeout_err", 1).port("hw_counters/lifespan", 10);
    let before = Counters::read(host.root(), "mlx5_0", 1);
    host.port("counters/symbol_error", 4).port("counters/port_xmit_data", 999_999);
    host.port("hw_counters/local_ack_timeout_err", 3).port("hw_counters/lifespan", 20);
    let growth = Counters::growth(&before, &Counters::read(host.root(), "mlx5_0", 1));
    assert_eq!(
        Vec::from_iter(growth.iter().map(|g| (g.name.as_str(), g.class, g.by))),
        [
            ("link_downed", CounterClass::Error, None),
            ("local_ack_timeout_err", CounterClass::Retry, Some(2)),
            ("symbol_error", CounterClass::Error, Some(4)),
        ]
    );
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let found = entries.flat_map(|entry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files(&entry.path()),
        kind if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    });
    found.collect()
}

#[test]
fn odd_files_neither_crash_nor_block() {
    let host = MockHost::roce(1).with("hfi1_0", &Card::OMNI_PATH);
    let files = files(host.root());
    for junk in [&b""[..], b"\xff\0\x1b[2J", b"-1", b"NaN Gb/sec (", b"99999999999999999999999"] {
        files.iter().for_each(|file| fs::write(file, junk).unwrap());
        assert!(matches!(read(&host).readiness(), Readiness::Unusable(_)));
    }
    for file in &files {
        fs::remove_file(file).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, file, rustix::fs::FileType::Fifo, 0o644.into(), 0)
            .unwrap();
    }
    assert_eq!(read(&host).devices.len(), 2);
    assert_eq!(Inventory::read(Path::new("/no/such/root")).readiness(), Readiness::NoHardware);
}

#[test]
fn the_lowest_memory_limit_above_a_process_holds_in_either_kind_of_cgroup() {
    let host = MockHost::bare(1);
    assert_eq!(memory_limit(host.root()), None);
    host.write("proc/self/cgroup", "0::/slurm/job_7/step_0");
    host.write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max");
    assert_eq!(memory_limit(host.root()), None);
    host.write("sys/fs/cgroup/slurm/job_7/memory.max", 4096);
    host.write("sys/fs/cgroup/slurm/memory.max", 8192);
    assert_eq!(memory_limit(host.root()), Some(4096));
    host.write("proc/self/cgroup", "5:cpu,cpuacct:/docker/f00\n4:memory:/docker/f00\n0::/");
    host.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 1024);
    assert_eq!(memory_limit(host.root()), Some(1024));
}
