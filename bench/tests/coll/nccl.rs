//! `--transport nccl`, on the stand-ins for NCCL and the CUDA driver.

use crate::support::{Ended, fabbench, has_library, run};
use fabbench_model::{Fabric, Host, NcclFault};
use fabbench_results::Run;

const BRIEF: &str = "--iters 2 --rounds 1";

fn host(name: &str) -> Host {
    Host::new(name).rails(2).with_gpus()
}

fn coll_with(b: Host, arguments: &str, variables: &[(&str, &str)]) -> Ended {
    let mut fabric = Fabric::new();
    fabric.add(host("a"));
    fabric.add(b);
    let mut command = fabbench(&format!("coll --hosts a,b {arguments}"));
    run(command.envs(variables.iter().copied()).arg("--ssh").arg(fabric.ssh()))
}

fn coll(arguments: &str) -> Ended {
    coll_with(host("b"), arguments, &[])
}

fn with_fault(fault: NcclFault, arguments: &str) -> Ended {
    coll_with(host("b").gpu(1, |gpu| gpu.nccl_fault = Some(fault)), arguments, &[])
}

#[test]
fn every_collective_is_verified_with_a_rank_for_each_gpu() {
    let rows = coll(&format!(
        "--transport nccl --test all --sizes 100 --root 3 --op max --datatype f64 {BRIEF}"
    ))
    .rows();
    assert_eq!(rows.len(), 13);
    for row in rows {
        assert_eq!(
            (row.ranks, &*row.memory.to_string(), &*row.algorithm),
            (Some(4), "gpu", "library")
        );
    }
}

#[test]
fn the_programs_of_nccl_tests_keep_their_sizes_counts_and_formulas() {
    let programs = [
        ("all_reduce_perf", 1000, 250, 1.5),
        ("all_gather_perf", 960, 60, 0.75),
        ("reduce_scatter_perf", 960, 60, 0.75),
        ("broadcast_perf", 1000, 250, 1.0),
        ("reduce_perf", 1000, 250, 1.0),
        ("alltoall_perf", 960, 60, 0.75),
        ("gather_perf", 960, 60, 0.75),
        ("scatter_perf", 960, 60, 0.75),
    ];
    let ended = coll(&format!(
        "--test {} --sizes 1000 --rounds 1 --format nccl",
        programs.map(|it| it.0).join(",")
    ));
    let lines = ended.output.stdout.lines().filter(|line| !line.starts_with('#'));
    let lines = Vec::from_iter(lines.map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!((ended.rows().len(), lines.len()), (8, 8));
    for ((row, cells), (name, size, count, factor)) in ended.rows().iter().zip(lines).zip(programs)
    {
        assert_eq!((&*row.test, row.size_bytes, row.samples), (name, size, Some(20)));
        assert_eq!((cells.len(), cells[1]), (13, &*count.to_string()), "{name}");
        let (algorithm, bus) = (row.bandwidth_mb_s.unwrap(), row.bus_bandwidth_mb_s.unwrap());
        assert!((algorithm * row.rank_avg_us.unwrap() / size as f64 - 1.0).abs() < 0.01, "{row:?}");
        assert!((bus / algorithm / factor - 1.0).abs() < 0.01 && row.max_us.is_some(), "{row:?}");
    }
    assert_eq!(ended.output.stdout.matches("# Avg bus bandwidth    : ").count(), 8);
    let log = ended.folder.path().join("stdout");
    let read = Run::open(&log).unwrap().rows.into_iter().map(|row| (row.test, row.size_bytes));
    assert_eq!(Vec::from_iter(read), programs.map(|(name, size, ..)| (name.to_owned(), size)));
}

/// Above 64 MiB, only parts of a buffer are filled, and all ranks must choose the same ones.
#[test]
#[ignore = "long: reduces 130 MiB on the stand-in"]
fn a_large_collective_is_verified_in_parts() {
    coll("--test all_reduce_perf,reduce_scatter_perf,alltoall_perf --sizes 130M --iters 1 --rounds 1").rows();
}

#[test]
fn variables_are_forwarded_and_recorded_and_sockets_are_warned_of() {
    let arguments = format!("--transport nccl --sizes 8 {BRIEF}");
    for (variables, warned) in [
        ([("NCCL_ALGO", "Ring")], false),
        ([("NCCL_IB_DISABLE", "1")], true),
        ([("NCCL_NET", "Socket")], true),
    ] {
        let ended = coll_with(host("b"), &arguments, &variables);
        assert_eq!(ended.rows()[0].test, "all_reduce_perf");
        let (info, [(name, value)]) = (ended.saved().info, variables);
        let settings = &info.hosts[1].ranks[1]["transport"];
        assert_eq!(
            [&settings[name], &settings["nccl"], &settings["gpu"]],
            [value, "2.27.3", "cuda:1"]
        );
        assert!(info.hosts[1].ranks[1]["cpu"].is_null());
        assert_eq!(
            info.warnings.iter().any(|warning| warning.contains("NCCL uses sockets")),
            warned
        );
    }
}

#[test]
fn a_stuck_rank_a_broken_link_and_a_wrong_byte_are_named() {
    let arguments = format!("--transport nccl --sizes 64 --format nccl {BRIEF}");
    let stuck = with_fault(NcclFault::Hangs { after: 1 }, &format!("{arguments} --timeout 3s"));
    stuck.assert_failed(3, &["no progress", ": rank 3 on b is still running"]);
    assert!(!stuck.output.stdout.contains("Avg bus bandwidth"));
    with_fault(NcclFault::RemoteError, &arguments)
        .assert_failed(3, &["rank 3 on b", "NCCL error 6"]);
    with_fault(NcclFault::FlipsByte, &arguments)
        .assert_failed(3, &["rank 3's result", "at byte 63"]);
}

#[test]
fn what_is_missing_is_named() {
    let one_gpu = Host::new("b").with_gpus();
    coll_with(one_gpu, "--transport nccl", &[])
        .assert_failed(3, &["b shows 1 of the 2 GPUs", "--ppn 1"]);
    coll("--transport nccl --ppn 3").assert_failed(2, &["would share GPU cuda:0"]);
    if !has_library("libnccl.so.2") {
        let mut fabric = Fabric::new();
        let node = fabric.add(host("a"));
        std::fs::remove_file(node.root().join("opt/gpu/libnccl.so.2")).unwrap();
        run(fabbench("coll --transport nccl").envs(node.env()))
            .assert_failed(3, &["cannot load NCCL", "libnccl.so.2"]);
    }
    if !has_library("libcuda.so.1") {
        run(&mut fabbench("coll --transport nccl"))
            .assert_failed(3, &["cannot load the CUDA driver"]);
    }
}

#[test]
fn what_does_not_go_with_nccl_is_refused() {
    coll_with(host("b"), "--transport nccl", &[("NCCL_COMM_BLOCKING", "0")])
        .assert_failed(2, &["NCCL_COMM_BLOCKING=0"]);
    for (arguments, phrase) in [
        ("coll --test all_reduce_perf --transport tcp", "needs --transport nccl"),
        ("coll --memory cuda", "needs --transport nccl"),
        ("coll --transport nccl --algorithm ring", "NCCL_ALGO"),
        ("coll --transport nccl --memory host", "only GPU memory"),
        ("coll --transport nccl --verify all", "--verify all"),
        ("coll --transport nccl --device mlx5_0", "--device"),
        ("coll --test all_gather_perf --ranks 2 --sizes 8", "too small"),
        ("p2p --transport nccl", "only collectives"),
    ] {
        run(&mut fabbench(arguments)).assert_failed(2, &[phrase]);
    }
}

#[test]
fn a_real_gpu_runs_nccl_on_one_rank() {
    let present = has_library("libnccl.so.2") && std::path::Path::new("/dev/nvidiactl").exists();
    fabbench_testkit::require_gpu!(present, "an NVIDIA GPU and NCCL");
    run(&mut fabbench(&format!(
        "coll --transport nccl --ranks 1 --test all,all_reduce_perf --sizes 1M {BRIEF}"
    )))
    .rows();
}
