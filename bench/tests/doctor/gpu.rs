//! Real registrations, on the stand-in CUDA driver.

use crate::{Report, doctor};
use fabbench_doctor::Status::{Pass, Skip, Warn};
use fabbench_model::{Fabric, Host};

fn examine(host: Host, arguments: &[&str], visible: &str) -> Report {
    let mut fabric = Fabric::new();
    let environment = fabric.add(host).env();
    let mut command = doctor();
    Report::of(
        command
            .arg("--live")
            .args(arguments)
            .envs(environment)
            .env("CUDA_VISIBLE_DEVICES", visible),
    )
}

#[test]
fn each_pair_is_registered_in_the_way_that_works_there() {
    let host = Host::new("a").rails(2).with_gpus().device(1, |device| device.dma_buf = false);
    let report = examine(Host { peer_memory: true, ..host }, &[], "1,0");
    report.passes().has(Pass, "gpu-memory", &["model0", "cuda:1", "by dma-buf"]);
    report.has(Pass, "gpu-memory", &["model1", "cuda:0", "by peer-memory"]);
    report.has(Pass, "gpu-path", &["model1 is PIX"]);
}

#[test]
fn each_cause_of_a_failure_is_named() {
    let host = || Host::new("a").with_gpus();
    for (host, words) in [
        (
            host().gpu(0, |gpu| gpu.dma_buf = false),
            &["GPU's driver has no dma-buf", "no peer-memory module", "open kernel modules"][..],
        ),
        (
            host().device(0, |device| device.dma_buf = false),
            &["adapter's driver has no dma-buf", "modprobe nvidia-peermem"],
        ),
        (host().gpu(0, |gpu| gpu.rdma = false), &["does not support GPUDirect RDMA"]),
        (host().gpu(0, |gpu| gpu.bar1_bytes = 32 << 20), &["too little BAR1", "67108864 bytes"]),
    ] {
        examine(host, &[], "0").fails_only("gpu-memory", words);
    }
    examine(host().gpu(0, |gpu| gpu.rdma = false), &["--memory", "host"], "0").passes();
}

#[test]
fn gpus_that_the_job_cannot_see_are_a_gap_only_if_they_are_asked_for() {
    let host = || Host::new("a").with_gpus();
    examine(host(), &[], "").passes().has(Warn, "gpu-memory", &["No GPU is visible"]);
    for (host, words) in [(host(), "No GPU is visible"), (Host::new("a"), "no NVIDIA GPU")] {
        let report = examine(host, &["--memory", "cuda"], "");
        report.has(Skip, "gpus", &[words]);
        assert_eq!(report.code, 3);
    }
}
