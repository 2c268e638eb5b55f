//! What the ports that answered a test message say about the hosts.

use fabbench_doctor::Status::Fail;
use fabbench_doctor::{
    Check, Probe, ProbeOutput, ProbeResult, ProbeStatus, REACH_ROUNDS, check_reach, plan_reach,
};
use fabbench_mockhost::{Card, MockHost};

use crate::{only, read};

fn succeeded(probe: Probe, output: ProbeOutput) -> ProbeResult {
    ProbeResult { status: ProbeStatus::Succeeded(output), ..ProbeResult::not_run(probe, "") }
}

/// The checks of hosts with two ports, whose addresses end in these two bytes. `reaches` is given
/// two ports, each as its host and its number there.
fn checks(addresses: &[[u16; 2]], reaches: impl Fn([(usize, usize); 2]) -> bool) -> Vec<Check> {
    let mut hosts = Vec::from_iter((1..).zip(addresses).map(|(number, ends)| {
        let mock = MockHost::roce(number).with("mlx5_1", &Card::ROCE);
        for (device, index) in [(0, 2), (0, 3), (1, 2), (1, 3)] {
            let address = format!("0000:0000:0000:0000:0000:ffff:c000:{:04x}", ends[device]);
            mock.device_named(&format!("mlx5_{device}"), &format!("ports/1/gids/{index}"), address);
        }
        let mut host = read(&mock, &[]);
        let probes = Probe::plan(&host.inventory, &host.requirements).into_iter();
        host.probes = Some(probes.map(|probe| succeeded(probe, ProbeOutput::default())).collect());
        host
    }));
    let mut results = Vec::new();
    for round in 0..REACH_ROUNDS {
        for pair in plan_reach(&mut hosts, round, &results) {
            let ([a, b], ways) = (pair.hosts, [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter());
            let ways =
                ways.filter(|&[p, q]| reaches([(a, p), (b, q)]) || reaches([(b, q), (a, p)]));
            let reached = ways.map(|ends| ends.map(|n| (format!("mlx5_{n}"), 1))).collect();
            let output = ProbeOutput { reached, ..ProbeOutput::default() };
            let result = succeeded(Probe::Loopback(pair.ports[0].clone()), output);
            results.push((pair, result));
        }
    }
    check_reach(&mut hosts, &results)
}

/// The findings on two hosts with two ports in one subnet, of which these pairs reach each other.
fn findings(reached: &[[usize; 2]]) -> Vec<Check> {
    let reaches = |[(a, p), (_, q)]: [(usize, usize); 2]| a == 0 && reached.contains(&[p, q]);
    checks(&[[0x201, 0x211], [0x202, 0x212]], reaches)
        .into_iter()
        .filter(Check::is_finding)
        .collect()
}

/// The findings on hosts whose two ports are on the networks of these letters.
fn cabled(hosts: &[&str]) -> Vec<Check> {
    let addresses = Vec::from_iter((1..=hosts.len() as u16).map(|n| [0x200 + n, 0x300 + n]));
    let reaches =
        |[(a, p), (b, q)]: [(usize, usize); 2]| hosts[a].as_bytes()[p] == hosts[b].as_bytes()[q];
    checks(&addresses, reaches).into_iter().filter(Check::is_finding).collect()
}

#[test]
fn a_rail_that_is_dead_divided_or_lacks_a_host_does_not_pass_in_silence() {
    assert_eq!(cabled(&["xy", "yx", "xy", "xy"]), []);
    only(&cabled(&["xy", "xx", "xy"]), Fail, "reach", &["node2: none of its ports reaches mlx5_1"]);
    only(
        &cabled(&["xa", "xb", "xc"]),
        Fail,
        "reach",
        &["every host has one port", "mlx5_1 port 1"],
    );
    let blamed = |hosts| Vec::from_iter(cabled(hosts).into_iter().map(|c| (c.host, c.status)));
    assert_eq!(blamed(&["xy", "xy", "xz", "xz"]).len(), 4);
    let mut cut_off = blamed(&["xy", "xy", "xy", "xz", "xz"]);
    cut_off.sort();
    assert_eq!(cut_off, [("node4".into(), Fail), ("node5".into(), Fail)]);
}

#[test]
fn a_ring_is_known_although_some_ports_answer_for_another_subnet() {
    let ring = [[0x101, 0x302], [0x201, 0x102], [0x301, 0x202]];
    let checks = checks(&ring, |[(a, p), (b, q)]| (b == (a + 1) % 3) && (q == 1 || p == 0));
    assert!(checks.iter().any(|check| check.message.contains("no switch")), "{checks:#?}");
}

#[test]
fn two_ports_in_one_subnet_fail_only_if_a_pair_of_them_stalls() {
    assert_eq!(findings(&[[0, 0], [0, 1], [1, 0], [1, 1]]), []);
    assert_eq!(findings(&[[0, 0], [1, 1]]), [], "they are on separate switches");
    let found = findings(&[[0, 0], [0, 1], [1, 0]]);
    let words =
        ["mlx5_1 port 1 does not reach mlx5_1 port 1 of node2", "192.0.2.0/24", "arp_ignore"];
    only(&found[..1], Fail, "reach", &words);
}
