//! Many runs and long runs, with an eye on memory and open files.

use crate::cases::{Launcher, Transport};
use crate::job::Job;
use crate::stage::{Stage, command_line};
use crate::support::{DEADLINE, status};
use crate::verdict::check_nothing_stays;
use fabbench_lab::Rate;
use fabbench_results::Run;
use fabbench_testkit::require;
use std::fs;

/// What an allocator may add to a heap that has stopped growing.
const NOISE_KIB: u64 = 128;

#[derive(Debug)]
struct Usage {
    heap_and_shared_kib: u64,
    files: usize,
}

impl Usage {
    fn of(process: u32) -> Self {
        let kib =
            |field| status(process, field).unwrap().replace(" kB", "").parse::<u64>().unwrap();
        let files = fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
        Self { heap_and_shared_kib: kib("RssAnon") + kib("RssShmem"), files }
    }

    #[track_caller]
    fn assert_stays(&self, process: u32, allowed_kib: u64) {
        let now = Self::of(process);
        let report = format!("{}: from {self:?} to {now:?}", command_line(process));
        println!("{report}");
        assert!(now.files <= self.files, "{report}");
        assert!(now.heap_and_shared_kib <= self.heap_and_shared_kib + allowed_kib, "{report}");
    }
}

#[test]
#[ignore = "long: 400 runs"]
fn two_hundred_runs_in_a_row() {
    require!(Stage::available(), Stage::NEEDS);
    for (transport, launcher) in [(Transport::Shm, Launcher::Local), (Transport::Rc, Launcher::Ssh)]
    {
        let stage = Stage::new(transport, launcher).unwrap();
        let arguments = "--repeat 200 --sizes 4K --iters 2 --rounds 1 --timeout 2m --out runs";
        let mut job = Job::start(&stage, arguments).unwrap();
        // At this point the launcher's only files are those of the current run.
        let mut skip = |runs| {
            for phase in ["starting", "timing latency"].repeat(runs) {
                job.hold_at(phase).unwrap();
            }
            job.launcher().unwrap()
        };
        let settled = Usage::of(skip(20));
        settled.assert_stays(skip(180), NOISE_KIB);
        job.finish(DEADLINE).unwrap().checked().unwrap();
        for number in 1..=200 {
            let run =
                Run::open(&stage.cluster.out().join(format!("runs/run-{number:03}"))).unwrap();
            assert!(run.info.complete && run.rows.len() == 3, "run {number}");
        }
        check_nothing_stays(&stage).unwrap();
    }
}

#[test]
#[ignore = "long: ten minutes"]
fn a_soak_grows_neither_memory_nor_open_files() {
    require!(Stage::available(), Stage::NEEDS);
    let stage = Stage::new(Transport::Tcp, Launcher::Ssh).unwrap();
    stage.cluster.shape(stage.hosts[1], Rate::mbit(20)).unwrap();
    let arguments = "--test bibw --sizes 1K --duration 10m --rounds 100 --timeout 2m --out run";
    let mut job = Job::start(&stage, arguments).unwrap();
    let mut skip = |rounds| {
        for _ in 0..rounds {
            job.release();
            job.hold_at("timing").unwrap();
        }
    };
    skip(10);
    let mut ours = stage.all_processes().unwrap();
    ours.retain(|&id| status(id, "Name").is_some_and(|name| name == "fabbench"));
    assert_eq!(ours.len(), 5, "a launcher, two agents and two ranks");
    let settled: Vec<_> = ours.iter().map(|&id| Usage::of(id)).collect();
    // The last round but one, since the job cannot end while that is held.
    skip(89);
    ours.iter().zip(settled).for_each(|(&id, settled)| settled.assert_stays(id, 2 * NOISE_KIB));
    job.finish(DEADLINE).unwrap().checked().unwrap();
    assert!(Run::open(&stage.cluster.out().join("run")).unwrap().info.complete);
    check_nothing_stays(&stage).unwrap();
}
