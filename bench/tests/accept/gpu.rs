//! Hosts with GPUs, on the adapter model and the stand-in CUDA driver.

use crate::support::{Ended, fabbench, run, run_on_model};
use crate::{alone, assert_blames};
use fabbench_model::{Fabric, Host, Speed};

const BYTES_PER_SECOND: u64 = 40_000_000;
/// The model carries far less than its ports claim, and a busy machine moves its figures.
const LENIENT: &str = "min_percent_of_expected = 0\nmax_percent_below_peers = 75\n";

/// Each host has two rails. `change` is made to host b, or to the only one.
fn accept(hosts: &str, spec: &str, arguments: &str, change: impl Fn(Host) -> Host) -> Ended {
    let _alone = alone();
    let host = |name| {
        let mut host = Host::new(name).rails(2).with_gpus();
        for port in host.ports_mut() {
            (port.speed, port.bytes_per_second) = (Speed::Sdr, Some(BYTES_PER_SECOND));
        }
        if name == "b" { change(host) } else { host }
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{LENIENT}{spec}")).unwrap();
    let options = format!("--format json --duration 10ms --spec {}", file.path().display());
    run_on_model(
        hosts.split(',').map(host),
        &format!("accept --hosts {hosts} {options} {arguments}"),
    )
    .0
}

#[test]
fn one_slow_gpu_among_four_hosts_is_named_and_its_link_is_not() {
    let slow = |host: Host| host.gpu(1, |gpu| gpu.bytes_per_second = Some(BYTES_PER_SECOND / 16));
    let ended = accept("a,b,c,d", "", "", slow);
    assert_blames(&ended.output, 1, &["the path from b model1:1 to GPU 0000:24:00.0"]);
    let kinds = ended.saved().rows.into_iter().map(|row| row.memory.to_string());
    let kinds = std::collections::BTreeSet::from_iter(kinds);
    assert_eq!(Vec::from_iter(kinds), ["gpu", "gpu-to-host", "host", "host-to-gpu"]);
}

#[test]
fn a_gpu_that_cannot_be_registered_fails_with_the_cause_unless_gpus_are_left_out() {
    let broken = |host: Host| host.gpu(0, |gpu| gpu.dma_buf = false);
    let ended = accept("a,b", "", "--device model0", broken);
    assert_blames(&ended.output, 1, &["the path from b model0:1 to GPU 0000:1c:00.0"]);
    ended.assert_printed(1, &["no peer-memory module"]);
    let ended = accept("a,b", "", "--device model0 --memory b=host", broken);
    assert_blames(&ended.output, 0, &[]);
}

#[test]
fn a_full_gpu_is_not_blamed_and_keeps_the_run_from_passing() {
    let full = |host: Host| host.gpu(0, |gpu| gpu.memory_bytes = 1 << 20);
    let ended = accept("a,b,c", "", "--device model0", full);
    assert_blames(&ended.output, 3, &[]);
    ended.assert_printed(3, &["the GPU of b model0:1 was not tested", "nvidia-smi"]);
}

#[test]
fn one_host_has_its_gpus_tested_too() {
    let ended = accept("b", "", "", |host| host.gpu(0, |gpu| gpu.rdma = false));
    assert_blames(&ended.output, 1, &["the path from b model0:1 to GPU 0000:1c:00.0"]);
}

#[test]
fn a_gpu_that_the_job_cannot_see_keeps_its_host_from_passing() {
    let _alone = alone();
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("b").rails(2).with_gpus());
    let spec = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&spec, "min_percent_of_expected = 0\nmax_percent_below_peers = 100").unwrap();
    let mut accept = fabbench("accept --duration 10ms --spec");
    accept.arg(spec.path()).envs(node.env()).env("CUDA_VISIBLE_DEVICES", "0");
    run(&mut accept).assert_printed(3, &["sees only some GPUs"]);
    std::fs::write(&spec, format!("{LENIENT}min_nccl_bus_gb_s = 1e-9")).unwrap();
    let mut accept = fabbench("accept --duration 10ms --memory host --device model0 --spec");
    accept.arg(spec.path()).envs(node.env()).env("CUDA_VISIBLE_DEVICES", "0");
    run(&mut accept).assert_printed(3, &["all-reduce needs all GPUs"]);
}

#[test]
fn a_host_that_spoils_the_all_reduce_is_found() {
    let spec = "min_nccl_bus_gb_s = 1e-9\nnccl_size_mib = 1";
    let spoils = |host: Host| {
        host.gpu(1, |gpu| gpu.nccl_fault = Some(fabbench_model::NcclFault::RemoteError))
    };
    let ended = accept("a,b,c", spec, "--device model0 --memory host", spoils);
    assert_blames(&ended.output, 1, &["b"]);
    ended.assert_printed(1, &["NCCL error 6", "which passes with others"]);
    assert!(
        ended.saved().rows.iter().any(|row| row.test == "all_reduce_perf" && row.ranks == Some(4))
    );
}
