use fabbench_doctor::Status::{Fail, Pass, Skip, Warn};
use fabbench_doctor::{Report, Requirements, Verdict, diagnose};
use fabbench_inventory::Interface;
use fabbench_mockhost::{BRIDGE, CARD, Card, MockHost};

use crate::{after, findings, findings_for, only, read};

fn ib() -> MockHost {
    MockHost::infiniband(1)
}

fn down<'a>(host: &'a MockHost, physical: &str) -> &'a MockHost {
    host.port("state", "1: DOWN").port("phys_state", physical)
}

fn ranks(count: u32) -> Requirements {
    Requirements { ranks_per_host: Some(count), ..Requirements::default() }
}

#[test]
fn no_hardware_is_one_sentence_and_what_can_be_measured() {
    let report = Report::new(diagnose(&[read(&MockHost::bare(1), &[])])).to_string();
    assert_eq!(report.lines().count(), 1, "{report}");
    assert!(report.contains("no RDMA hardware") && report.contains("--transport tcp"), "{report}");
}

#[test]
fn a_host_that_was_not_tried_does_not_pass() {
    let report = Report::new(diagnose(&[read(&ib(), &[])]));
    assert_eq!(report.verdict, Verdict::Incomplete);
    assert!(report.to_string().contains("Not proven (loopback could not be checked)"), "{report}");
}

#[test]
fn an_old_libpsm2_is_named_only_where_it_would_wait() {
    let old: fn(&MockHost) -> &MockHost = |host| host.library("libpsm2.so.2", "libpsm2.so.2.1");
    only(&after(ib(), old), Warn, "discovery", &["15 s", "FI_PROVIDER"]);
    assert_eq!(after(MockHost::omni_path(1), old), []);
}

#[test]
fn ranks_are_compared_with_hardware_contexts() {
    let host = MockHost::bare(1).with("qib0", &Card::TRUE_SCALE);
    host.library("libpsm_infinipath.so.1", "libpsm_infinipath.so.1.16");
    host.device("nctxts", 6).device("nfreectxts", 6);
    assert_eq!(findings_for(&host, ranks(4)), []);
    let words = ["16 ranks", "6 of 6", "context sharing", "shared memory"];
    only(&findings_for(&host, ranks(16)), Fail, "contexts", &words);

    let host = MockHost::omni_path(1);
    only(&findings_for(&host, ranks(32)), Warn, "contexts", &["PSM2_SHAREDCONTEXTS"]);
    only(&findings_for(&host, ranks(129)), Fail, "contexts", &["fits 128"]);
}

#[test]
fn the_five_causes_of_psm2_error_23_are_told_apart() {
    let psm2 = Requirements { interface: Some(Interface::Psm2), ..Requirements::default() };
    only(&findings_for(&MockHost::bare(1), psm2.clone()), Fail, "hardware", &["no PCI device"]);
    only(&findings_for(&ib(), psm2), Fail, "hardware", &["no Omni-Path PCI device"]);
    let opa = || MockHost::omni_path(1);
    let driver = format!("sys/bus/pci/devices/{CARD}/driver");
    let unbound = after(opa(), |h| h.remove("sys/class/infiniband").remove(&driver));
    only(&unbound, Fail, "driver", &[CARD, "no driver", "modprobe hfi1"]);
    only(&after(opa(), |h| h.remove("dev/hfi1_0")), Fail, "device-node", &["/dev/hfi1_0"]);
    only(&after(opa(), |h| down(h, "9: Offline")), Fail, "port-state", &["offline"]);
    only(&after(opa(), |h| h.device("nfreectxts", 0)), Fail, "contexts", &["0 of 16"]);
}

#[test]
fn each_way_for_a_port_to_be_down_has_its_own_message() {
    only(&after(ib(), |h| down(h, "2: Polling")), Fail, "port-state", &["no cable"]);
    only(
        &after(ib(), |h| down(h, "3: Disabled")),
        Fail,
        "port-state",
        &["disabled", "ibportstate"],
    );
    only(&after(ib(), |h| h.port("state", "2: INIT")), Fail, "subnet-manager", &["opensm"]);
    let zero = after(ib(), |h| down(h, "5: LinkUp").device("node_guid", "0000:0000:0000:0000"));
    only(&zero, Fail, "port-guid", &["zero GUID", "virtual function"]);
    let roce = || MockHost::roce(1);
    only(&after(roce(), |h| down(h, "3: Disabled")), Fail, "port-state", &["no carrier"]);
    let off = after(roce(), |h| down(h, "3: Disabled").write("sys/class/net/eth0/flags", "0x1002"));
    only(&off, Fail, "port-state", &["ip link set eth0 up"]);
}

#[test]
fn an_unused_second_port_is_a_fault_only_when_asked_for() {
    let host = ib().with("mlx5_1", &Card::INFINIBAND);
    down(&host, "2: Polling");
    assert_eq!(findings_for(&host, Requirements::default()), []);
    let named =
        |name: &str| Requirements { devices: name.parse().unwrap(), ..Requirements::default() };
    only(&findings_for(&host, named("mlx5_0")), Fail, "port-state", &["mlx5_0 port 1"]);
    only(&findings_for(&host, named("mlx9")), Fail, "hardware", &["mlx9", "mlx5_1"]);
}

#[test]
fn a_container_is_told_which_node_or_package_it_lacks() {
    let node = "dev/infiniband/uverbs0";
    only(&after(ib(), |h| h.remove("dev")), Fail, "device-node", &[node, "--device"]);
    let closed = after(ib(), |h| {
        let nobody = std::os::unix::fs::PermissionsExt::from_mode(0o0);
        std::fs::set_permissions(h.root().join(node), nobody).unwrap();
        h
    });
    only(&closed, Fail, "device-node", &["permission"]);
    let bare = after(ib(), |h| h.remove("usr/lib64/libibverbs/libmlx5-rdmav34.so"));
    only(&bare, Fail, "provider", &["mlx5", "ibverbs-providers", "dnf install libibverbs"]);
    let none = after(ib(), |h| h.remove("usr/lib64/libibverbs.so.1"));
    only(&none, Fail, "library", &["libibverbs1"]);
}

#[test]
fn only_the_first_cause_is_reported() {
    let broken = after(ib(), |h| h.remove("dev").port("state", "2: INIT").memlock(65536));
    only(&broken, Fail, "device-node", &[]);
}

#[test]
fn missing_and_link_local_gids_are_named_with_the_table() {
    let roce = || MockHost::roce(1);
    let gids = "sys/class/infiniband/mlx5_0/ports/1/gids";
    let local = after(roce(), |h| h.remove(&format!("{gids}/2")).remove(&format!("{gids}/3")));
    only(&local, Warn, "gid", &["link-local", "eth0"]);
    let none = after(roce(), |h| {
        h.remove(gids).device("device/net/eth0/dev_port", 0);
        h.write("proc/sys/net/ipv6/conf/eth0/disable_ipv6", 1)
    });
    only(&none, Fail, "gid", &["IPv6 is disabled"]);
    let hole =
        findings_for(&roce(), Requirements { gid_index: Some(7), ..Requirements::default() });
    only(&hole, Fail, "gid", &["index 7", "3 = 192.0.2.1 (RoCE v2)"]);
}

#[test]
fn a_small_memlock_states_needed_allowed_and_where_to_raise_it() {
    let words = ["65536 bytes", "16777216", "limits.d", "LimitMEMLOCK"];
    only(&after(ib(), |h| h.memlock(65536)), Fail, "memlock", &words);
    let host = ib();
    host.memlock(32 << 20);
    assert_eq!(findings_for(&host, ranks(4)), []);
    only(&findings_for(&host, ranks(128)), Fail, "memlock", &[]);
    host.write("proc/self/status", "CapEff:\t0000000000004000");
    assert_eq!(findings_for(&host, ranks(128)), [], "CAP_IPC_LOCK lifts the limit");
}

#[test]
fn a_partition_key_outside_slot_0_is_named_by_value() {
    let moved = after(ib(), |h| h.port("pkeys/0", "0x7fff").port("pkeys/1", "0x8012"));
    only(&moved, Warn, "pkey", &["0x8012", "slot 1"]);
    only(&after(ib(), |h| h.port("pkeys/0", "0x7fff")), Fail, "pkey", &["full membership"]);
}

#[test]
fn the_bottleneck_is_named() {
    let card = after(ib(), |h| h.device("device/current_link_width", 8));
    only(&card, Fail, "pcie", &["link of mlx5_0", "8 GT/s x8", "x16", "100 Gb/s"]);
    let speed = format!("sys/devices/pci0000:3a/{BRIDGE}/current_link_speed");
    only(&after(ib(), |h| h.write(&speed, "2.5 GT/s PCIe")), Fail, "pcie", &[BRIDGE, "2.5 GT/s"]);
    let lanes = after(ib(), |h| h.port("rate", "25 Gb/sec (1X EDR)"));
    only(&lanes, Fail, "port-rate", &["1 of 4 lanes"]);
    assert_eq!(after(ib(), |h| h.port("rate", "100 Gb/sec (2X HDR)")), [], "HDR100 is a product");
    let qdr = after(ib(), |h| {
        h.port("rate", "40 Gb/sec (4X QDR)").device("device/max_link_width", 4);
        h.device("device/current_link_width", 4)
    });
    assert_eq!(qdr, [], "31.5 Gb/s is no bottleneck for 32");
    let roomy = after(ib(), |h| h.device("device/max_link_speed", "16.0 GT/s PCIe"));
    assert_eq!(roomy, [], "an older slot that still carries the port's rate");
}

#[test]
fn unknown_encodings_are_unknown_and_never_fatal() {
    let host = ib();
    host.port("rate", "fast (9X QQDR)").device("device/current_link_speed", "Unknown");
    host.remove(&format!("sys/devices/pci0000:3a/{BRIDGE}/current_link_speed"));
    let checks = diagnose(&[read(&host, &[])]);
    let status = |id: &str| checks.iter().find(|check| check.id == id).unwrap().status;
    assert_eq!(["port-state", "port-rate", "pcie"].map(status), [Pass, Skip, Skip]);
    assert_eq!(findings(&[read(&host, &[])]), []);
}

#[test]
fn two_ports_in_one_subnet_draw_a_warning() {
    let pair = || MockHost::roce(1).with("mlx5_1", &Card::ROCE);
    let routes = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n\
                  eth0\t000000C0\t00000000\t0001\t0\t0\t0\t0000FFFF\n\
                  eth1\t000000C0\t00000000\t0001\t0\t0\t0\t0000FFFF";
    let shared = after(pair(), |h| h.write("proc/net/route", routes));
    only(&shared, Warn, "shared-subnet", &["192.0.0.0/16", "arp_ignore"]);
    let strict = "proc/sys/net/ipv4/conf/all/arp_ignore";
    assert_eq!(after(pair(), |h| h.write("proc/net/route", routes).write(strict, 1)), []);
}

#[test]
fn cpus_far_from_the_adapter_draw_a_warning() {
    let far = after(ib(), |h| h.write("proc/self/status", "Cpus_allowed_list:\t0-1"));
    only(&far, Warn, "numa", &["taskset -c 4-7"]);
    only(&after(ib(), |h| h.device("device/numa_node", -1)), Warn, "numa", &["-1"]);
}

#[test]
fn a_renamed_omni_path_device_needs_hfi_sysfs_path() {
    let host = MockHost::bare(1).with("opap59s0", &Card::OMNI_PATH);
    let path = "/sys/class/infiniband/opap59s0";
    only(&findings(&[read(&host, &[])]), Fail, "device-name", &[&format!("HFI_SYSFS_PATH={path}")]);
    assert_eq!(findings(&[read(&host, &[("HFI_SYSFS_PATH", path)])]), []);
}

#[test]
fn iwarp_needs_rdma_cm() {
    let iwarp = || MockHost::bare(1).with("cxgb4_0", &Card::IWARP);
    let node = after(iwarp(), |h| h.remove("dev/infiniband/rdma_cm"));
    only(&node, Fail, "device-node", &["iWARP", "rdma_ucm"]);
    only(
        &after(iwarp(), |h| h.remove("usr/lib64/librdmacm.so.1")),
        Fail,
        "library",
        &["librdmacm"],
    );
}

#[test]
fn link_errors_are_reported_and_a_full_counter_is_not_clean() {
    let errors = after(ib(), |h| h.port("counters/symbol_error", 12));
    only(&errors, Warn, "counters", &["symbol_error 12"]);
    only(&after(ib(), |h| h.port("counters/link_downed", 255)), Warn, "counters", &["unknown"]);
}

#[test]
fn a_transport_that_is_asked_for_needs_its_library() {
    let (host, ofi) =
        (ib(), Requirements { interface: Some(Interface::Ofi), ..Requirements::default() });
    assert_eq!(findings_for(&host, ofi.clone()), []);
    host.remove("usr/lib64/libfabric.so.1");
    only(&findings_for(&host, ofi), Fail, "library", &["libfabric1"]);
}

#[test]
fn an_adapter_without_rc_does_not_pass_for_verbs() {
    let host = MockHost::bare(1).with("efa_0", &Card::EFA);
    let through =
        |interface| Requirements { interface: Some(interface), ..Requirements::default() };
    assert_eq!(findings_for(&host, through(Interface::Ofi)), []);
    only(&findings_for(&host, through(Interface::Verbs)), Fail, "hardware", &["libibverbs", "EFA"]);
}
