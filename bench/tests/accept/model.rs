//! Two rails on the adapter model.

use crate::cabling::join;
use crate::support::{Ended, fabbench, run, run_on_model};
use crate::{accept_any_speed, alone, assert_blames};
use fabbench_model::{Fabric, Fault, Host, Link, Port, Speed};
use std::fs;
use std::time::Duration;

const BYTES_PER_SECOND: u64 = 40_000_000;
/// The model carries far less than its ports claim, and a busy machine moves its figures.
const LENIENT: &str = "min_percent_of_expected = 0\nmax_percent_below_peers = 60\n";

/// Runs on the hosts a, b and c, with `change` made to b's second port.
fn accept(spec: &str, arguments: &str, change: impl Fn(&mut Port)) -> (Ended, Fabric) {
    let _alone = alone();
    let mut fabric = Fabric::new();
    for name in ["a", "b", "c"] {
        let mut host = Host::new(name).rails(2);
        for port in host.ports_mut() {
            (port.speed, port.bytes_per_second) = (Speed::Sdr, Some(BYTES_PER_SECOND));
        }
        fabric.add(if name == "b" { host.port(1, &change) } else { host });
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, spec).unwrap();
    let mut command =
        fabbench(&format!("accept --hosts a,b,c --format json --duration 20ms {arguments}"));
    if !spec.is_empty() {
        command.arg("--spec").arg(file.path());
    }
    (run(command.arg("--ssh").arg(fabric.ssh())), fabric)
}

#[test]
fn healthy_rails_pass_a_soak_and_are_reported() {
    let (ended, fabric) = accept(LENIENT, "--soak 1s", |_| {});
    assert_blames(&ended.output, 0, &[]);
    fabric.report().assert_clean();
    let rows = ended.rows();
    for (device, method) in [
        ("model0:1", "under load"),
        ("model1:1", "under load, all rails"),
        ("model1:1", "bisection, all rails"),
    ] {
        assert!(
            rows.iter().any(|row| row.device == device && row.method == method),
            "{device} {method}"
        );
    }
    assert!(ended.output.stdout.contains("its worst interval"), "{}", ended.output);
    let read = |name| fs::read_to_string(ended.run_folder().join(name)).unwrap();
    assert!(read("junit.xml").contains("name=\"c model1:1\""));
    let page = read("report.html");
    assert!(
        ["Host by host", "limit by hardware", "adapter model", "1.0.0"]
            .iter()
            .all(|part| page.contains(part))
    );
}

#[test]
fn a_degraded_rail_fails_its_port() {
    let (ended, _) =
        accept(LENIENT, "", |port| port.bytes_per_second = Some(BYTES_PER_SECOND / 10));
    assert_blames(&ended.output, 1, &["b model1:1"]);
}

#[test]
fn a_flipped_byte_fails_its_port() {
    let (ended, _) =
        accept(LENIENT, "", |port| port.faults.push(Fault::FlipByte { every: 5, min_bytes: 1000 }));
    assert_blames(&ended.output, 1, &["b model1:1, sending"]);
    assert!(ended.output.stdout.contains("corrupted data"), "{}", ended.output);
}

#[test]
fn a_growing_error_counter_fails_its_port() {
    let (ended, _) =
        accept(LENIENT, "", |port| port.faults.push(Fault::SymbolErrors { every: 100 }));
    assert_blames(&ended.output, 1, &["b model1:1"]);
    assert!(ended.output.stdout.contains("symbol_error +"), "{}", ended.output);
}

#[test]
fn a_port_that_loses_large_messages_is_named_and_its_partners_go_on() {
    let (ended, _) = accept(LENIENT, "", |port| port.faults.push(Fault::FailAbove { bytes: 4096 }));
    ended.assert_printed(1, &["sending, no data got through", "first size that fails is 4097 B"]);
    assert_blames(&ended.output, 1, &["b model1:1"]);
}

#[test]
fn a_port_that_is_down_fails_its_host() {
    let (ended, _) = accept(LENIENT, "", |port| port.link = Link::Down);
    assert_blames(&ended.output, 1, &["b"]);
}

#[test]
fn ports_that_all_carry_less_than_they_claim_fail_together() {
    let (ended, _) = accept("transport = 'rc'", "--device model0", |_| {});
    assert_blames(&ended.output, 1, &["the fabric on model0:1"]);
}

#[test]
fn a_partition_fails_the_host_that_lacks_it_and_is_refused_if_all_do() {
    let _alone = alone();
    let accept = |outside: &str| {
        let host = |name| match outside.contains(name) {
            true => Host::new(name),
            false => Host::new(name).port(0, |port| port.pkeys.push(0x8012)),
        };
        let arguments = "accept --hosts a,b,c,d --pkey 0x8012 --duration 1ms";
        run_on_model(["a", "b", "c", "d"].map(host), arguments).0
    };
    accept("b").assert_printed(1, &["b model0:1", "is not in partition 0x8012"]);
    accept("abcd").assert_failed(2, &["lacks partition key 0x8012"]);
}

#[test]
#[ignore = "long: every round takes many long round trips"]
fn a_long_link_gets_more_in_flight() {
    let long = |port: &mut Port| {
        (port.speed, port.bytes_per_second) = (Speed::Sdr, Some(BYTES_PER_SECOND));
        port.delay = Duration::from_millis(10);
    };
    let hosts = ["a", "b"].map(|name| Host::new(name).port(0, long));
    let (_alone, (_fabric, hosts)) = (alone(), join(hosts.into()));
    let rows = accept_any_speed(&hosts).rows();
    assert!(rows.iter().any(|row| row.test == "bw" && row.in_flight > Some(4)), "{rows:?}");
}

/// The files are those of the real tools, for six hosts on three leaves.
#[test]
fn a_quick_run_with_routes_crosses_every_cable_and_names_a_switch_port() {
    let host = |number| {
        let host = Host::new(&format!("node0{number}")).device(0, |one| one.name = "mlx5_0".into());
        if number == 3 { host.fault(Fault::SymbolErrors { every: 1 }) } else { host }
    };
    let (_alone, (_fabric, hosts)) = (alone(), join((1..=6).map(host).collect()));
    let files = fabbench_lab::workspace_root().join("lib/accept/tests/fat-tree");
    let file = |name| files.join(name).display().to_string();
    let [topology, routes] = ["ibnetdiscover.txt", "dump_fts.txt"].map(file);
    let more = ["--quick", "--topology", &topology, "--routes", &routes].map(String::from);
    let ended = accept_any_speed(&[&hosts[..], &more].concat());
    assert_blames(&ended.output, 1, &["node03 mlx5_0:1"]);
    ended.assert_printed(1, &["it is cabled to leaf2 port", "the tested links cross 12 of the 12"]);
    assert!(ended.run_folder().join("routes-1.txt").exists());
}

#[test]
fn a_count_of_ports_is_refused_with_one_device() {
    let (ended, _) = accept("ports_per_host = 2", "--device model0", |_| {});
    ended.assert_failed(2, &["ports_per_host", "--device"]);
}

#[test]
fn bad_arguments_are_refused_before_any_host_is_reached() {
    for (arguments, phrase) in [
        ("--topology missing.conf", "missing.conf"),
        ("--retest missing --hosts a", "cannot continue"),
        ("--transport ud", "reliable transport"),
        ("--ppn 2", "leave out"),
        ("--spec missing.toml", "missing.toml"),
        ("--resume missing", "cannot continue"),
    ] {
        run(&mut fabbench(&format!("accept {arguments}"))).assert_failed(2, &[phrase]);
    }
}
