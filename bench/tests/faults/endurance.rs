//! Many runs and long runs, with an eye on memory and open files.

use crate::cases::{Launcher, Transport};
use crate::job::Job;
use crate::stage::{Stage, command_line};
use crate::support::{DEADLINE, FABBENCH, Running, status};
use crate::verdict::check_nothing_stays;
use fabbench_lab::{Cluster, Rate};
use fabbench_results::{INTERVALS_FILE, Run};
use fabbench_testkit::require;
use std::fs;
use std::time::Duration;

const RUNS: usize = 200;
const ROUNDS: usize = 100;

/// One process's anonymous and shared memory in KiB, and its open files, over time.
#[derive(Default)]
struct Usage {
    kib: Vec<usize>,
    files: Vec<usize>,
}

impl Usage {
    fn note(&mut self, process: u32) {
        let kib = |field| status(process, field).unwrap().replace(" kB", "").parse::<usize>();
        self.kib.push(kib("RssAnon").unwrap() + kib("RssShmem").unwrap());
        self.files.push(fs::read_dir(format!("/proc/{process}/fd")).unwrap().count());
    }

    #[track_caller]
    fn assert_flat(&self, process: u32, allowed_kib: usize) {
        let (kib, files) = (floors(&self.kib), floors(&self.files));
        let report = format!("{}: {kib:?} KiB, {files:?} files", command_line(process));
        println!("{report}");
        // The first fifth is for settling.
        assert!(files[4] <= files[1] && kib[4] <= kib[1] + allowed_kib, "{report}");
    }
}

/// The least of each fifth. A heap swells and shrinks, but a leak raises its floor.
fn floors(samples: &[usize]) -> Vec<usize> {
    samples.chunks(samples.len().div_ceil(5)).flat_map(|part| part.iter().min()).copied().collect()
}

fn run_in_a_row(transport: Transport, launcher: Launcher) {
    require!(Stage::available(), Stage::NEEDS);
    let (stage, mut usage) = (Stage::new(transport, launcher).unwrap(), Usage::default());
    let arguments = format!("--repeat {RUNS} --sizes 4K --iters 1 --timeout 2m --out runs");
    let mut job = Job::start(&stage, &arguments).unwrap();
    for _ in 0..RUNS {
        job.hold_at("starting").and_then(|()| job.hold_at("timing latency")).unwrap();
        usage.note(job.launcher().unwrap());
    }
    // glibc keeps up to seven freed blocks of each small size, and that cache takes long to fill.
    usage.assert_flat(job.launcher().unwrap(), 128);
    job.finish(DEADLINE).unwrap().checked().unwrap();
    for number in 1..=RUNS {
        let run = Run::open(&stage.cluster.out().join(format!("runs/run-{number:03}"))).unwrap();
        assert!(run.info.complete && run.rows.len() == 3, "run {number}");
    }
    check_nothing_stays(&stage).unwrap();
}

#[test]
#[ignore = "long: 200 runs"]
fn runs_in_a_row_on_one_host() {
    run_in_a_row(Transport::Shm, Launcher::Local);
}

#[test]
#[ignore = "long: 200 runs"]
fn runs_in_a_row_through_ssh() {
    run_in_a_row(Transport::Rc, Launcher::Ssh);
}

#[test]
#[ignore = "long: ten minutes"]
fn a_soak_grows_neither_memory_nor_open_files() {
    require!(Stage::available(), Stage::NEEDS);
    let stage = Stage::new(Transport::Tcp, Launcher::Ssh).unwrap();
    stage.cluster.shape(stage.hosts[1], Rate::mbit(20)).unwrap();
    let arguments =
        format!("--test bibw --sizes 1K --duration 10m --rounds {ROUNDS} --timeout 2m --out run");
    let mut job = Job::start(&stage, &arguments).unwrap();
    job.hold_at("timing").unwrap();
    let mut ours = stage.all_processes().unwrap();
    ours.retain(|&id| status(id, "Name").is_some_and(|name| name == "fabbench"));
    assert_eq!(ours.len(), 5, "a launcher, two agents and two ranks");
    let mut watched: Vec<_> = ours.into_iter().map(|id| (id, Usage::default())).collect();
    for _ in 1..ROUNDS {
        job.release();
        job.hold_at("timing").unwrap();
        watched.iter_mut().for_each(|(id, usage)| usage.note(*id));
    }
    // The launcher keeps each round's figures, and a new extreme touches more of a rank's histogram.
    watched.iter().for_each(|(id, usage)| usage.assert_flat(*id, 256));
    job.finish(DEADLINE).unwrap().checked().unwrap();
    assert!(Run::open(&stage.cluster.out().join("run")).unwrap().info.complete);
    check_nothing_stays(&stage).unwrap();
}

#[test]
#[ignore = "long: ten minutes"]
fn a_probe_of_eight_hosts_grows_neither_memory_nor_open_files() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(8).unwrap();
    let line = "p2p --hosts node[01-08] --pairs ring --rate 10 --interval 1s --duration 10m \
                --prometheus probe.prom --timeout 2m --out run";
    let mut command = cluster.command("node01", FABBENCH).unwrap();
    // glibc otherwise gives back and takes again about 300 KiB, as the top of the heap comes free or not.
    command.env("MALLOC_TRIM_THRESHOLD_", (1 << 30).to_string());
    let mut running = Running::start(command.args(line.split_whitespace()));
    running.await_output("time s");
    let all = cluster.hosts().into_iter().flat_map(|host| cluster.processes(host).unwrap());
    let ours = all.filter(|&id| status(id, "Name").is_some_and(|name| name == "fabbench"));
    let mut watched = Vec::from_iter(ours.map(|id| (id, Usage::default())));
    assert_eq!(watched.len(), 1 + 8 + 16, "a launcher, and an agent and two ranks on each host");
    for _ in 0..ROUNDS {
        std::thread::sleep(Duration::from_millis(5800));
        watched.iter_mut().for_each(|(id, usage)| usage.note(*id));
    }
    // The total's histogram fills, and a new extreme touches more of a rank's.
    watched.iter().for_each(|(id, usage)| usage.assert_flat(*id, 256));
    let ended = running.wait();
    ended.assert_printed(0, &["Summary"]);
    let rows = Run::open(&ended.folder.path().join("run").join(INTERVALS_FILE)).unwrap().rows;
    let measured = rows.iter().filter(|row| row.p50_us.is_some()).count();
    println!("{measured} of {} intervals have figures", rows.len());
    assert!(rows.len() == 8 * 600 && measured > 8 * 500);
}
