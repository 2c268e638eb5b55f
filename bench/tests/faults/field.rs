//! Ways in which other benchmarks mislead, that no other test here covers.

use crate::cases::{Launcher, Transport};
use crate::stage::Stage;
use crate::support::{FABBENCH, Running, fabbench, has_library, run};
use fabbench_model::{Fabric, Host};
use fabbench_testkit::require;
use std::process::Command;

#[test]
fn rank_0_decides_when_the_ends_get_different_flags() {
    require!(Stage::available(), Stage::NEEDS);
    let stage = Stage::new(Transport::Tcp, Launcher::Join).unwrap();
    let mut leader = stage.commands("--test latency --sizes 8 --iters 7 --timeout 1m").unwrap().0;
    let follower = stage.commands("--test bw --sizes 1M --iters 99 --timeout 1m").unwrap().1;
    let follower = Running::start(&mut follower.unwrap());
    let rows = run(&mut leader).rows();
    let rows: Vec<_> = rows.iter().map(|row| (&*row.test, row.size_bytes, row.samples)).collect();
    assert_eq!(rows, [("latency", 8, Some(7))]);
    assert_eq!(follower.wait().output.checked().unwrap(), "");
}

#[test]
fn a_setting_for_a_host_that_never_joins_is_refused() {
    require!(Stage::available(), Stage::NEEDS);
    let stage = Stage::new(Transport::Tcp, Launcher::Join).unwrap();
    let (mut leader, follower) =
        stage.commands("--device node2=lo --sizes 8 --iters 1 --timeout 1m").unwrap();
    let _follower = Running::start(&mut follower.unwrap());
    run(&mut leader).assert_failed(2, &["names the host node2", "node01, node02"]);
}

#[test]
fn accept_and_doctor_refuse_that_too() {
    require!(Stage::available(), Stage::NEEDS);
    let cluster = fabbench_lab::Cluster::start(2).unwrap();
    for command in ["accept --transport tcp", "doctor"] {
        let rank = |rank: usize| {
            let line =
                format!("{command} --device node2=lo --join node01:7471 --ranks 2 --rank {rank}");
            let mut joining = cluster.command(cluster.hosts()[rank], FABBENCH).unwrap();
            Running::start(joining.args(line.split(' ')).env("FABBENCH_TOKEN", crate::stage::TOKEN))
        };
        let _follower = rank(1);
        rank(0).wait().assert_failed(2, &["names the host node2", "node01, node02"]);
    }
}

#[test]
fn repeats_are_refused_at_once_where_ranks_join() {
    for command in ["p2p", "coll"] {
        let line = format!("{command} --repeat 2 --join 127.0.0.1:7471 --ranks 2 --rank 0");
        run(fabbench(&line).env("FABBENCH_TOKEN", crate::stage::TOKEN))
            .assert_failed(2, &["--repeat", "Repeat the whole command"]);
    }
}

#[test]
fn a_run_of_one_sample_has_a_real_median_and_no_tail() {
    for row in run(&mut fabbench("p2p --sizes 8 --iters 1")).rows() {
        assert_eq!((row.samples, row.p99_us, row.p999_us), (Some(1), None, None));
        assert!(row.min_us > Some(0.0) && row.p50_us.is_none_or(|median| median > 0.0), "{row:?}");
    }
}

#[test]
fn relaxed_ordering_is_on_unless_turned_off_and_is_recorded() {
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("a"));
    for (flag, recorded) in [("", "true"), ("--no-relaxed-ordering", "false")] {
        let line = format!("p2p --transport rc --test bw --sizes 8 --iters 2 {flag}");
        let saved = run(fabbench(&line).envs(node.env())).saved();
        let rank = saved.info.hosts[0].ranks[0].to_string();
        assert!(rank.contains(&format!(r#""relaxed_ordering":"{recorded}""#)), "{rank}");
    }
}

#[track_caller]
fn assert_too_few_files_are_named(transport: &str, variables: &[(&str, String)]) {
    // With fewer, the loader cannot start the program.
    let enough = (4..64).find(|limit| {
        let line = format!(
            r#"ulimit -n {limit}; exec "$0" p2p --transport {transport} --sizes 8 --iters 2"#
        );
        let ended = run(Command::new("sh").args(["-c", &line, FABBENCH]).envs(variables.to_vec()));
        if !ended.output.success() {
            ended.assert_failed(3, &["ulimit -n"]);
        }
        ended.output.success()
    });
    assert!(enough > Some(4), "{transport} ran with {enough:?}");
}

#[test]
fn every_open_file_limit_gives_a_run_or_is_named() {
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("a"));
    for transport in ["shm", "tcp", "rc"] {
        assert_too_few_files_are_named(transport, &node.env());
    }
}

#[test]
fn so_does_one_that_libfabric_keeps_quiet_about() {
    require!(has_library("libfabric.so.1"), "libfabric");
    assert_too_few_files_are_named("ofi --provider tcp", &[]);
}

#[test]
#[ignore = "long: moves messages of over 4 GiB, in 9 GiB of memory"]
fn a_message_past_4_gib_arrives_whole() {
    let memory = rustix::system::sysinfo().totalram;
    require!(memory >= 12 << 30, "12 GiB of memory");
    for transport in ["shm", "tcp"] {
        let line = format!("p2p --transport {transport} --test bw --sizes 4097M --iters 1");
        let row = run(&mut fabbench(&line)).rows().remove(0);
        let bytes = row.bandwidth_mb_s.unwrap() * row.mean_us.unwrap();
        assert_eq!(row.size_bytes, 4097 << 20);
        assert!((bytes / row.size_bytes as f64 - 1.0).abs() < 0.01, "{row:?}");
    }
}
