//! Several hosts: soft-RoCE in guests, and ssh and TCP between namespaces.

use crate::support::{DEADLINE, FABBENCH, Running, eventually, status};
use crate::{COLLECTIVES, assert_all_collectives};
use fabbench_lab::{Cluster, Guests, Kernel};
use fabbench_results::Run;
use fabbench_testkit::require;
use std::collections::HashMap;
use std::time::Instant;

/// With two of the three ranks on one host, one buffer serves both shm and the adapter.
#[test]
#[ignore = "long: three ranks spin in two emulated guests"]
fn all_pass_on_soft_roce() {
    require!(Guests::available(), Guests::NEEDS);
    let guests = Guests::boot(&[Kernel::V6_1, Kernel::V6_12]).unwrap();
    let command = format!("{FABBENCH} {COLLECTIVES} --hosts a,b --ranks 3 --timeout 60s --out run");
    guests.run("a", &command, DEADLINE).unwrap().checked().unwrap();
    assert_all_collectives(&Run::open(&guests.out().join("run")).unwrap().rows, "rc", 3);
}

/// The most memory that a process has had, in MB.
fn peak(process: u32) -> Option<f64> {
    Some(status(process, "VmHWM")?.strip_suffix(" kB")?.parse::<f64>().ok()? * 1.024e-3)
}

fn is_rank(process: u32) -> bool {
    std::fs::read(format!("/proc/{process}/cmdline"))
        .is_ok_and(|line| line.ends_with(b"rank\0coll\0"))
}

#[test]
#[ignore = "long: 128 ranks in 16 namespaces"]
fn an_allreduce_on_128_ranks_takes_under_30_mb_a_rank() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(16).unwrap();
    for hosts in [1, 4, 16] {
        let (names, ranks) = (&cluster.hosts()[..hosts], 8 * hosts);
        let mut command = cluster.command("node01", FABBENCH).unwrap();
        command
            .args("coll --ppn 8 --test allreduce --sizes 4:4K --iters 20 --timeout 60s".split(' '));
        let (start, mut running) =
            (Instant::now(), Running::start(command.arg("--hosts").arg(names.join(","))));
        running.await_output("# Transport");
        let (connected, launcher, mut peaks) =
            (start.elapsed(), running.child.id(), HashMap::new());
        eventually("fabbench to end", || {
            let processes = names.iter().flat_map(|host| cluster.processes(host).unwrap());
            let watched = processes.filter(|&process| is_rank(process)).chain([launcher]);
            peaks.extend(watched.filter_map(|process| Some((process, peak(process)?))));
            running.child.try_wait().unwrap()
        });
        assert!(running.wait().rows().iter().all(|row| row.ranks == Some(ranks as u64)));
        let launcher = peaks.remove(&launcher).unwrap();
        let largest = peaks.values().copied().fold(0.0, f64::max);
        println!(
            "{ranks} ranks: connected in {connected:.2?}, launcher {launcher:.1} MB, largest rank {largest:.1} MB"
        );
        assert_eq!(peaks.len(), ranks);
        assert!(largest < 30.0);
    }
}
