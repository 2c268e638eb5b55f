use crate::ranks::{Rank, TIMEOUT, in_processes, under};
use crate::scenarios;
use fabbench_fabric::psm2::*;
use fabbench_fabric::{Buffer, Burst, ErrorKind, Messaging, Transport};
use fabbench_inventory::{Inventory, Kind};
use fabbench_testkit::require;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const PLACEHOLDER: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/test-support/psm2/with-psm2-placeholder");

fn on_placeholder(count: usize, devices: Devices, work: impl FnOnce(&Config, &mut Rank)) {
    let check = "PATH=$PATH:/sbin ldconfig -p | grep -q libpsm2.so.2";
    let ready = std::env::var_os("TEST_RANK").is_some()
        || Command::new(PLACEHOLDER).args(["sh", "-c", check]).status().is_ok_and(|s| s.success());
    require!(ready, "libpsm2 and user namespaces");
    let config = Config { job_key: [7; 16], ..Config::new(devices).unwrap() };
    let environment = |rank, count| config.environment(rank, count);
    in_processes(
        count,
        environment,
        |script| under(PLACEHOLDER, script),
        |rank| work(&config, rank),
    );
}

#[test]
fn conforms() {
    on_placeholder(2, Devices::SharedMemory, scenarios::for_a_pair::<Psm2>);
}

#[test]
fn joins_many_ranks() {
    on_placeholder(4, Devices::SharedMemory, scenarios::all_to_all::<Psm2>);
}

#[test]
fn closes_when_the_peer_is_stopped() {
    on_placeholder(2, Devices::SharedMemory, |config, rank| {
        scenarios::when_the_peer_is_stopped::<Psm2>(config, rank, &leftover_prefixes());
    });
}

#[test]
fn counts_its_messages_and_refuses_4_gib() {
    on_placeholder(2, Devices::SharedMemory, |config, rank| {
        let peer = [1 - fabbench_fabric::Mailbox::rank(rank)];
        let mut psm2 = Psm2::connect(config, rank, &peer).unwrap();
        let description = psm2.describe();
        assert_eq!(description.device.as_deref(), Some("shm"));
        assert_eq!(description.settings["PSM2_DEVICES"], "self,shm");
        assert!(description.settings["rendezvous_shm"].parse::<u32>().unwrap() > 0);

        let huge = Buffer::new(1 << 32).unwrap().lend();
        for burst in [Burst::of(1 << 32), Burst::of(1 << 32).times(2)] {
            assert_eq!(psm2.send(0, &huge, burst).unwrap_err().kind(), ErrorKind::Unsupported);
            assert_eq!(psm2.recv(0, &huge, burst).unwrap_err().kind(), ErrorKind::Unsupported);
        }
        let before = psm2.endpoint().statistics();
        let received = psm2.recv(0, &huge, Burst::of(8).at(8).times(5)).unwrap();
        psm2.send(0, &huge, Burst::of(8).times(5)).unwrap();
        psm2.wait_received(received, Instant::now() + TIMEOUT).unwrap();
        assert_eq!(psm2.endpoint().statistics().shared_memory, before.shared_memory + 5);
        scenarios::barrier(&mut psm2, rank, &peer);
    });
}

#[test]
fn an_endpoint_is_alone_and_its_file_is_foreseen() {
    on_placeholder(1, Devices::SharedMemory, |config, _| {
        let endpoint = Endpoint::open(config, 1, TIMEOUT).unwrap();
        assert_eq!(scenarios::files(&leftover_prefixes()), 1);
        assert_eq!(Library::init().err().unwrap().kind(), ErrorKind::Exhausted);
        drop(endpoint);
        assert_eq!(Library::init().unwrap().version().0, 2);
    });
}

#[test]
fn a_dead_adapter_is_explained_in_the_librarys_words_and_ours() {
    on_placeholder(1, Devices::Adapter, |config, _| {
        let error = Endpoint::open(config, 1, TIMEOUT).err().unwrap().to_string();
        assert!(error.contains("error 23: PSM2 no hfi units"), "{error}");
        assert!(error.contains("this host has none"), "{error}");
    });
}

#[test]
fn without_an_adapter_the_library_is_not_even_loaded() {
    require!(!Inventory::read(Path::new("/")).has_kind(Kind::OmniPath), "a host without Omni-Path");
    in_processes(
        1,
        |_, _| Vec::new(),
        |script| under("env", script),
        |_| {
            assert!(Library::init().err().unwrap().cause().contains("this host has none"));
            assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libpsm2"));
        },
    );
}

#[test]
fn each_run_has_its_own_key() {
    let key = || Config::new(Devices::Both).unwrap().job_key;
    assert_ne!(key(), key());
}
