//! Killing the owner of guests or of a cluster leaves nothing behind.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fabbench_lab::{Cluster, Guests};
use fabbench_testkit::require;

/// The processes that started in the lab's folder: QEMU, and those that hold namespaces.
fn processes_in(folder: &Path) -> Vec<PathBuf> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes.filter(|it| fs::read_link(it.join("cwd")).is_ok_and(|cwd| cwd == folder)).collect()
}

/// Runs a command that prints the lab's folder and then sleeps, and kills xtask meanwhile.
fn assert_nothing_survives(arguments: &[&str]) {
    let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let mut xtask = xtask.args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(xtask.stdout.take().unwrap()).lines().next();
    let folder = PathBuf::from(printed.expect("the command did not run").unwrap());
    let processes = processes_in(&folder);
    xtask.kill().unwrap();
    xtask.wait().unwrap();
    assert!(!processes.is_empty(), "nothing ran in {folder:?}");

    // A zombie has no current folder.
    let lives = |process: &PathBuf| fs::read_link(process.join("cwd")).is_ok();
    let start = Instant::now();
    while folder.exists() || processes.iter().any(lives) {
        assert!(start.elapsed() < Duration::from_secs(60), "{folder:?} or {processes:?} is left");
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn guests_die_with_their_owner() {
    require!(Guests::available(), Guests::NEEDS);
    let command = "dirname $(cat /run/lab/out-path); sleep 600";
    assert_nothing_survives(&["lab", "--kernels", "6.1", "--", command]);
}

#[test]
fn a_cluster_dies_with_its_owner() {
    require!(Cluster::available(), Cluster::NEEDS);
    let command = "folder=$(find /tmp -maxdepth 1 -samefile /run/lab 2>/dev/null); \
                   cd $folder && pwd && sleep 600";
    assert_nothing_survives(&["cluster", "--", command]);
}
