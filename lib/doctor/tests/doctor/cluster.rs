use fabbench_doctor::Status::{Fail, Warn};
use fabbench_doctor::{Check, Host, Report, diagnose};
use fabbench_mockhost::MockHost;

use crate::{findings, only, read};

/// The findings among `count` equal hosts once `plant` has changed the second.
#[track_caller]
fn among(
    count: u8,
    make: fn(u8) -> MockHost,
    plant: impl Fn(&MockHost) -> &MockHost,
) -> Vec<Check> {
    let mocks: Vec<_> = (1..=count).map(make).collect();
    let hosts = || mocks.iter().map(|mock| read(mock, &[])).collect::<Vec<_>>();
    assert_eq!(findings(&hosts()), [], "the healthy twin");
    plant(&mocks[1]);
    let found = findings(&hosts());
    assert!(found.iter().all(|check| ["node2", "all"].contains(&&*check.host)), "{found:#?}");
    found
}

#[test]
fn a_rebuilt_host_is_named_with_each_library_that_it_lacks() {
    for count in [2, 4] {
        let found = among(count, MockHost::infiniband, |host| {
            host.remove("usr/lib64/libucp.so.0").remove("usr/lib64/libfabric.so.1");
            host.remove("usr/lib64/libpsm2.so.2")
        });
        assert_eq!(found.len(), 3, "{found:#?}");
        for (finding, words) in found.chunks(1).zip(["libpsm2-2", "libfabric1", "libucx0"]) {
            only(finding, Fail, "odd-host", &["missing here", "node1", words]);
        }
    }
}

#[test]
fn other_differences_name_the_odd_host_and_both_values() {
    let ib = MockHost::infiniband;
    let kernel = among(3, ib, |h| h.write("proc/sys/kernel/osrelease", "6.1.0"));
    only(&kernel, Warn, "odd-host", &["6.1.0", "5.14.0"]);
    only(&among(3, ib, |h| h.device("fw_ver", "16.1")), Warn, "firmware", &["16.1", "16.35"]);
    let slow = among(2, ib, |h| h.port("rate", "56 Gb/sec (4X FDR)"));
    only(&slow, Fail, "port-rate", &["56 Gb/s", "100 Gb/s"]);
    let mtu = among(2, MockHost::roce, |h| h.write("sys/class/net/eth0/mtu", 1500));
    only(&mtu, Warn, "mtu", &["1024", "4096"]);
}

#[test]
fn a_host_without_hardware_among_hosts_with_it_fails() {
    let found = among(3, MockHost::infiniband, |h| h.remove("sys/class").remove("sys/bus"));
    only(&found[1..], Fail, "odd-host", &["RDMA hardware is absent"]);
}

#[test]
fn hosts_must_share_a_partition() {
    let found = among(3, MockHost::infiniband, |h| h.port("pkeys/0", "0x8012"));
    only(&found, Fail, "pkey", &["lacks partition key 0xffff", "0x8012 in slot 0"]);
}

#[test]
fn roce_hosts_must_share_a_kind_of_gid() {
    let ipv6 = "2001:0db8:0000:0000:0000:0000:0000:0002";
    let split = among(2, MockHost::roce, |h| h.port("gids/2", ipv6).port("gids/3", ipv6));
    only(&split, Warn, "gid", &["match only as link-local"]);
    let moved = among(3, MockHost::roce, |h| {
        h.port("gid_attrs/types/2", "RoCE v2").port("gid_attrs/types/3", "IB/RoCE v1")
    });
    only(&moved, Warn, "gid", &["is 2 here, but 3"]);
}

#[test]
fn a_container_bridges_address_on_every_host_is_named() {
    let mocks = [1, 2].map(MockHost::roce);
    for mock in &mocks {
        mock.port("gids/4", "0000:0000:0000:0000:0000:ffff:ac11:0001");
    }
    only(&findings(&mocks.each_ref().map(|m| read(m, &[]))), Warn, "gid", &["172.17.0.1"]);
}

#[test]
fn equal_hosts_share_their_lines() {
    let host = read(&MockHost::infiniband(1), &[]);
    let hosts: Vec<_> = (0..200).map(|n| Host { name: format!("n{n}"), ..host.clone() }).collect();
    let table = Report::new(diagnose(&hosts)).to_string();
    assert!(
        table.lines().count() < 25 && table.contains("[all] mlx5_0 port 1 is active"),
        "{table}"
    );
}
