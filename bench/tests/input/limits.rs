//! Past a limit, input is refused before it can take much memory.

use crate::FORMAT_1;
use crate::support::{FABBENCH, run};
use std::fs::{self, File};
use std::process::Command;

const MEMORY_KIB: u32 = 200 << 10;

#[track_caller]
fn assert_refused(arguments: &str, phrase: &str) {
    let mut capped = Command::new("sh");
    capped.args(["-c", &format!("ulimit -v {MEMORY_KIB} && exec \"$@\""), "sh", FABBENCH]);
    run(capped.args(arguments.split(' '))).assert_failed(2, &[phrase]);
}

#[test]
fn arguments_past_a_limit_are_refused() {
    let sizes = Vec::from_iter((1..5000).map(|size| size.to_string())).join(",");
    for (arguments, phrase) in [
        ("p2p --sizes 1:65G", "limit of 64G"),
        (&format!("p2p --sizes {sizes}"), "at most 4096 sizes"),
        ("p2p --ranks 4000000000", "from 1 to 65536"),
        ("coll --ppn 4000000000", "from 1 to 65536"),
        ("coll --ranks 2000", "1024"),
        ("p2p --hosts n[1-999999999].invalid --ssh false", "65536 entries"),
        ("p2p --hosts n[1-9999][1-9999][1-9999].invalid --ssh false", "65536 entries"),
        ("p2p --hosts n[1-5000].invalid --ssh false", "4096"),
        ("accept --hosts n[1-3000].invalid --ssh false", "2048"),
        ("p2p --cpu 0-4000000000", "--cpu"),
        ("p2p --window 4000000000", "65536"),
    ] {
        assert_refused(arguments, phrase);
    }
}

#[test]
fn files_past_a_limit_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let huge = folder.path().join("huge");
    File::create(&huge).unwrap().set_len(8 << 30).unwrap();
    for (arguments, limit) in [
        ("p2p --hostfile", "4 MiB"),
        ("accept --spec", "1 MiB"),
        ("doctor --explain", "64 MiB"),
        ("show", "256 MiB"),
    ] {
        assert_refused(&format!("{arguments} {}", huge.display()), limit);
    }
    assert_refused("p2p --hostfile /dev/zero", "4 MiB");
    assert_refused("accept --spec /dev/null", "demands nothing");
}

#[test]
fn so_is_each_file_of_a_run() {
    for huge in ["run.json", "results.csv"] {
        let folder = tempfile::tempdir().unwrap();
        for name in ["run.json", "results.csv"] {
            fs::copy(format!("{FORMAT_1}/{name}"), folder.path().join(name)).unwrap();
        }
        File::create(folder.path().join(huge)).unwrap().set_len(8 << 30).unwrap();
        assert_refused(&format!("show {}", folder.path().display()), "256 MiB");
    }
}

#[test]
fn a_histogram_log_cannot_ask_for_memory() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("latency.hlog");
    let complaint = || fabbench_results::curves(folder.path(), &["t"]).unwrap_err().to_string();
    File::create(&log).unwrap().set_len(64 << 20).unwrap();
    assert!(complaint().contains("1 MiB"), "{}", complaint());

    let mut header = crate::fuzzing::histogram();
    header[4..8].fill(0xff);
    fs::write(&log, crate::fuzzing::log_of(&header)).unwrap();
    assert!(complaint().contains("damaged"), "{}", complaint());
}
