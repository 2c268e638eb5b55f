//! What the ports that answered a test message say about the hosts.

use fabbench_doctor::Status::Fail;
use fabbench_doctor::{
    Check, Probe, ProbeOutput, ProbeResult, ProbeStatus, check_reach, plan_reach,
};
use fabbench_mockhost::{Card, MockHost};

use crate::{only, read};

fn succeeded(probe: Probe, output: ProbeOutput) -> ProbeResult {
    ProbeResult { status: ProbeStatus::Succeeded(output), ..ProbeResult::not_run(probe, "") }
}

/// The findings on two hosts with two ports in one subnet, of which these pairs reach each other.
fn findings(reached: &[[u8; 2]]) -> Vec<Check> {
    let mut hosts = [1, 2].map(|number| {
        let mock = MockHost::roce(number).with("mlx5_1", &Card::ROCE);
        let address = format!("0000:0000:0000:0000:0000:ffff:c000:021{number}");
        mock.device_named("mlx5_1", "ports/1/gids/3", address);
        let mut host = read(&mock, &[]);
        let probes = Probe::plan(&host.inventory, &host.requirements).into_iter();
        host.probes = Some(probes.map(|probe| succeeded(probe, ProbeOutput::default())).collect());
        host
    });
    let pair = plan_reach(&mut hosts, 0, &[]).remove(0);
    let reached = reached.iter().map(|ends| ends.map(|n| (format!("mlx5_{n}"), 1))).collect();
    let output = ProbeOutput { reached, ..ProbeOutput::default() };
    let result = succeeded(Probe::Loopback(pair.ports[0].clone()), output);
    check_reach(&mut hosts, &[(pair, result)]).into_iter().filter(Check::is_finding).collect()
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
