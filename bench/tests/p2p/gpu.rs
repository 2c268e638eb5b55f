//! `--memory`, on the stand-in CUDA driver. There a rank crashes if its CPU touches a GPU's memory.

use crate::support::{Ended, fabbench, has_library, run, run_on_model};
use fabbench_model::{Fabric, Fault, Host, Kind};
use serde_json::Value;

const BRIEF: &str = "--iters 4 --rounds 1";
const OPERATIONS: [&str; 6] = ["send", "write", "write-imm", "read", "fetch-add", "cmp-swap"];

fn gpu_host(name: &str) -> Host {
    Host { peer_memory: true, ..Host::new(name).with_gpus() }
}

fn between(host: impl Fn(&str) -> Host, arguments: &str) -> (Ended, Fabric) {
    run_on_model(["a", "b"].map(host), &format!("p2p --hosts a,b {arguments}"))
}

/// A setting of each rank, in order.
fn recorded(ended: &Ended, name: &str) -> Vec<String> {
    let hosts = ended.saved().info.hosts;
    let value = |rank: &Value| rank["transport"][name].as_str().unwrap_or_default().to_owned();
    hosts.iter().flat_map(|host| &host.ranks).map(value).collect()
}

fn every_operation(sizes: &str, effort: &str) {
    for (way, dma_buf) in [("dma-buf", true), ("peer-memory", false)] {
        for operation in OPERATIONS {
            let is_atomic = OPERATIONS[4..].contains(&operation);
            let sizes = if is_atomic { "8" } else { sizes };
            let arguments = format!("--memory cuda --op {operation} --sizes {sizes} {effort}");
            let (ended, fabric) =
                between(|name| gpu_host(name).gpu(0, |gpu| gpu.dma_buf = dma_buf), &arguments);
            let rows = ended.rows();
            assert!(rows.iter().all(|row| row.memory.to_string() == "gpu" && row.verify == "ends"));
            assert_eq!(recorded(&ended, "gpu_registration"), [way; 2]);
            ended.assert_printed(0, &["gpu memory", way]);
            fabric.report().assert_clean();
            assert_eq!(fabric.report().count(Kind::RegisteredOnGpu { dma_buf: !dma_buf }), 0);
        }
    }
}

#[test]
fn every_operation_is_verified_by_both_ways_of_registering() {
    every_operation("1,32,220,1100000", BRIEF);
}

#[test]
#[ignore = "long: moves messages of 1 GiB"]
fn every_operation_is_verified_at_every_size() {
    every_operation("1:1G", "--iters 1 --rounds 1 --test latency,bw --timeout 2m");
}

#[test]
fn each_direction_is_a_series_of_its_own() {
    for (memory, operation, series) in [
        ("a=cuda", "write", "gpu-to-host"),
        ("b=cuda:0", "write", "host-to-gpu"),
        ("cuda --memory b=host", "read", "host-to-gpu"),
        ("host", "send", "host"),
    ] {
        let arguments = format!("--memory {memory} --op {operation} --sizes 8 {BRIEF}");
        let (ended, fabric) = between(gpu_host, &arguments);
        assert!(ended.rows().iter().all(|row| row.memory.to_string() == series), "{memory}");
        fabric.report().assert_clean();
    }
}

#[test]
fn a_flipped_byte_and_missing_data_are_caught() {
    let flip = Fault::FlipByte { every: 1, min_bytes: 1 << 20 };
    for (fault, words) in
        [(flip, "byte 1572864 of a message"), (Fault::DropData, "no data arrived")]
    {
        for operation in &OPERATIONS[..4] {
            let arguments =
                format!("--memory cuda --test latency --op {operation} --sizes 3M {BRIEF}");
            let (ended, _) = between(|name| gpu_host(name).fault(fault), &arguments);
            ended.assert_failed(3, &["verification failed", words]);
        }
    }
}

#[test]
fn a_gpu_and_its_adapter_follow_from_each_other() {
    let host = |name: &str| Host::new(name).rails(3).with_gpus();
    for (options, gpus, device, distance) in [
        ("--memory cuda", &["cuda:0"; 2][..], "model0:1", "PIX"),
        ("--memory cuda:2", &["cuda:2"; 2], "model2:1", "PIX"),
        ("--memory cuda --device model1", &["cuda:1"; 2], "model1:1", "PIX"),
        ("--memory cuda --device ^model0", &["cuda:1"; 2], "model1:1", "PIX"),
        ("--memory cuda:0 --device model1", &["cuda:0"; 2], "model1:1", ""),
        (
            "--memory cuda --ppn 2",
            &["cuda:0", "cuda:1", "cuda:0", "cuda:1"],
            "model0:1 / model1:1",
            "PIX",
        ),
    ] {
        let (ended, _) = between(host, &format!("{options} --test multi-bw --sizes 8 {BRIEF}"));
        assert_eq!(ended.rows()[0].device, device, "{options}");
        assert_eq!(recorded(&ended, "gpu"), gpus, "{options}");
        // How far the others are depends on whether this machine is a virtual one.
        assert_eq!(recorded(&ended, "gpu_distance")[0] == "PIX", distance == "PIX", "{options}");
    }
}

#[test]
fn a_hidden_gpu_changes_the_numbers_and_not_the_pairs() {
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("a").rails(3).with_gpus());
    let mut command = fabbench(&format!("p2p --memory cuda --sizes 8 {BRIEF}"));
    let ended = run(command.envs(node.env()).env("CUDA_VISIBLE_DEVICES", "2"));
    assert_eq!(ended.rows()[0].device, "model2:1");
    assert_eq!(recorded(&ended, "gpu"), ["cuda:0"; 2]);
}

#[test]
fn what_a_host_lacks_is_named() {
    let fails = |host: &dyn Fn(&str) -> Host, options: &str, code, phrases: &[&str]| {
        between(host, &format!("--test bw --sizes 1M {BRIEF} {options}"))
            .0
            .assert_failed(code, phrases)
    };
    let plain = |name: &str| Host::new(name).with_gpus();
    fails(&plain, "--memory cuda --gpu-registration peer-memory", 3, &["no peer-memory module"]);
    fails(&plain, "--memory b=cuda:1", 2, &["--memory on b", "no GPU cuda:1", "cuda:0"]);
    fails(
        &|name| plain(name).gpu(0, |gpu| gpu.bar1_bytes = 1 << 19),
        "--memory cuda",
        3,
        &["BAR1"],
    );
    let small = |name: &str| plain(name).gpu(0, |gpu| gpu.memory_bytes = 1 << 19);
    fails(&small, "--memory cuda", 3, &["CUDA_ERROR_OUT_OF_MEMORY"]);
    if !has_library("libcuda.so.1") {
        let ended = run(&mut fabbench("p2p --memory cuda"));
        ended.assert_failed(3, &["cannot load the CUDA driver", "libcuda.so.1"]);
    }
}

/// Debian builds its libfabric without CUDA.
#[test]
fn a_libfabric_without_cuda_is_named() {
    fabbench_testkit::require!(has_library("libfabric.so.1"), "libfabric");
    let mut fabric = Fabric::new();
    let node = fabric.add(gpu_host("a"));
    for provider in ["shm", "tcp"] {
        let mut command = fabbench(&format!("p2p --memory cuda --provider {provider} --sizes 8"));
        run(command.envs(node.env())).assert_failed(3, &["libfabric", "GPU", "built with CUDA"]);
    }
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    for (arguments, phrase) in [
        ("p2p --memory cuda --touch", "--touch"),
        ("p2p --memory cuda --verify all", "--verify all"),
        ("p2p --memory cuda --cold-cache", "--cold-cache"),
        ("p2p --memory cuda --inline 8", "inline data"),
        ("p2p --memory cuda --odp", "on-demand paging"),
        ("p2p --memory cuda --transport ud", "GPU memory does not apply to ud"),
        ("p2p --memory cuda --transport tcp", "GPU memory does not apply to tcp"),
        ("p2p --memory x=cuda", "names the host x"),
        ("p2p --memory rocm", "AMD"),
        ("p2p --memory cuda:-1", "cuda:N"),
        ("p2p --gpu-registration dmabuf", "only to --memory cuda"),
        ("selftest --memory cuda", "host memory"),
    ] {
        run(&mut fabbench(arguments)).assert_failed(2, &[phrase]);
    }
}

#[test]
fn a_real_gpu_sends_through_a_real_adapter() {
    let has = |path: &str| std::path::Path::new(path).exists();
    let present = has_library("libcuda.so.1") && has("/dev/nvidiactl") && has("/dev/infiniband");
    fabbench_testkit::require_gpu!(present, "an NVIDIA GPU and an RDMA adapter");
    for operation in &OPERATIONS[..4] {
        run(&mut fabbench(&format!("p2p --memory cuda:0 --op {operation} {BRIEF}"))).rows();
    }
}

#[test]
fn a_spec_holds_gpu_memory_to_its_own_term() {
    let spec = tempfile::NamedTempFile::new().unwrap();
    let terms = "min_percent_of_expected = 0\nmin_bandwidth_gbps = 1e-6\n\
                 min_gpu_bandwidth_gbps = 9000\nmin_nccl_bus_gb_s = 440";
    std::fs::write(&spec, terms).unwrap();
    let line = format!("--test bw --sizes 64K {BRIEF} --spec {}", spec.path().display());
    let (ended, _) = between(gpu_host, &format!("--memory cuda {line}"));
    ended.assert_printed(1, &["min_gpu_bandwidth_gbps asks for", "tests: min_nccl_bus_gb_s"]);
    between(gpu_host, &line).0.assert_printed(0, &["tests: min_gpu_bandwidth_gbps"]);
}

#[test]
fn what_would_be_ignored_or_misread_is_refused() {
    run(&mut fabbench("p2p --format nccl")).assert_failed(2, &["use coll"]);
    run(&mut fabbench("doctor --transport nccl")).assert_failed(2, &["coll --transport nccl"]);
    run(&mut fabbench("doctor --memory cuda:7")).assert_failed(2, &["every GPU"]);
}
