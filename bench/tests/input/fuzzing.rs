//! Each parser, and what uses its result, on mutated input. None may panic.

#[path = "../../src/cli/sizes.rs"]
pub mod sizes;

use crate::FORMAT_1;
use base64::{Engine, engine::general_purpose::STANDARD};
use clap::ValueEnum;
use fabbench_doctor::{Host, diagnose, explain, known_messages, recognise};
use fabbench_inventory::Inventory;
use fabbench_launch::{DefaultRanks, Where};
use fabbench_mockhost::MockHost;
use fabbench_results::{Format, Printer, Run, Samples, curves};
use fabbench_testkit::fuzz;
use std::fs;
use std::path::{Path, PathBuf};

const LOGS: [&str; 4] = [
    "# OSU MPI Latency Test v7.2\n# Size  Avg Latency(us)  P99 Tail Lat(us)\n1  1.50  2.50\n",
    "# OSU MPI Multiple Bandwidth / Message Rate Test v5.8\n# [ pairs: 4 ] [ window size: 32 ]\n\
     # Size  MB/s  Messages/s\n1000  2000.00  2000000.00\n",
    "#    Intel (R) MPI Benchmarks 2017, MPI-1 part\n# Date : Mon Mar  6 01:02:03 2017\n\
     # Benchmarking Multi-PingPong\n# ( 2 groups of 2 processes each running simultaneous )\n\
     #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]  Mbytes/sec\n\
     1024  1000  2.00  4.00  3.00  1000.00\n",
    "  RDMA_Read Latency Test\n Dual-port : OFF\t\tDevice : mlx4_0\n Connection type : RC\n \
     #bytes #iterations  t_min[usec]  t_max[usec]  t_typical[usec]\n 2  1000  1.80  9.00  2.00\n",
];

/// Fuzzes the content of one file, in a copy of a run.
fn fuzz_file(name: &str, seeds: &[impl AsRef<[u8]>], cases: usize, read: impl Fn(&Path) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(FORMAT_1).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join(name);
    fuzz(seeds, cases, |bytes| {
        fs::write(&path, bytes).unwrap();
        read(&path)
    });
}

fn saved(name: &str) -> [Vec<u8>; 1] {
    [fs::read(Path::new(FORMAT_1).join(name)).unwrap()]
}

fn places(hosts: Where) -> bool {
    let Ok(placement) = hosts.resolve(DefaultRanks::EverySlot) else { return false };
    let harmless = |c: char| c.is_ascii_alphanumeric() || "._-:@".contains(c);
    assert!(placement.hosts().all(|host| !host.starts_with('-') && host.chars().all(harmless)));
    true
}

fn hosts_and_sizes(cases: usize) {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    fuzz(&["a,r[0-1]n[08-11,20].ib", "me@a;10.0.0.1 fd00::1"], cases, |list| {
        places(Where { hosts: Some(text(list)), ..Where::default() })
    });
    let files = ["host,slots\r\na1,2\r\n", "# x\nn[1-2]:2\nb*3\nc slots = 4 max_slots=8\n"];
    fuzz_file("hosts", &files, cases, |path| {
        places(Where { hostfile: Some(path.into()), ..Where::default() })
    });
    fuzz(&["0:4M", "8, 4KiB,3:1G"], cases, |list| {
        let parsed = text(list).parse::<sizes::Sizes>();
        parsed.inspect(|sizes| assert!(!sizes.0.is_empty() && sizes.0.is_sorted())).is_ok()
    });
}

fn shows(path: &Path) -> bool {
    let Ok(run) = Run::open(path) else { return false };
    for &format in Format::value_variants() {
        let mut printer = Printer::new(format, Vec::new(), &run.info).unwrap();
        run.rows.iter().for_each(|row| printer.row(row).unwrap());
        printer.finish(Ok(())).unwrap();
    }
    true
}

fn runs_and_logs(cases: usize) {
    fuzz_file("log", &LOGS, cases, shows);
    for name in ["results.csv", "run.json"] {
        fuzz_file(name, &saved(name), cases / 10, shows);
    }
}

/// In HdrHistogram's V2 encoding, uncompressed, so that mutations reach its fields.
pub fn histogram() -> Vec<u8> {
    let samples = serde_json::to_value(Samples::from_iter([1000, 2000, 2000, 900_000])).unwrap();
    STANDARD.decode(samples["nanos"].as_str().unwrap()).unwrap()
}

pub fn log_of(histogram: &[u8]) -> String {
    format!("Tag=t,0.000,1.000,1.000,{}\n", STANDARD.encode(histogram)).repeat(2)
}

fn histograms(cases: usize) {
    let rows = Run::open(Path::new(FORMAT_1)).unwrap().rows;
    let tags = Vec::from_iter(rows.iter().map(|row| row.hlog_tag.as_str()));
    fuzz_file("latency.hlog", &saved("latency.hlog"), cases / 100, |path| {
        curves(path.parent().unwrap(), &tags).is_ok()
    });
    fuzz_file("latency.hlog", &[histogram()], cases / 10, |path| {
        fs::write(path, log_of(&fs::read(path).unwrap())).unwrap();
        curves(path.parent().unwrap(), &["t"]).is_ok()
    });
}

fn specs_and_messages(cases: usize) {
    let spec = [include_str!("../../../docs/specs/infiniband.toml")];
    fuzz_file("spec", &spec, cases / 2, |path| fabbench_accept::Spec::open(path).is_ok());
    // Some texts count only beside one of these words.
    let context = "NCCL WARN event not found:";
    let outputs =
        known_messages().iter().map(|known| format!("\x1b[1mé 7\n{context} {}.", known.texts[0]));
    fuzz(&Vec::from_iter(outputs), cases / 2, |output| {
        let found = recognise(output.to_vec());
        assert!(!explain(&found, Vec::new()).is_empty());
        !found.is_empty()
    });
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = entries.flat_map(|entry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files_under(&entry.path()),
        kind => Vec::from_iter(kind.is_file().then(|| entry.path())),
    });
    let mut files = Vec::from_iter(files);
    files.sort();
    files
}

/// An input is the content of all of a host's files, so that several values can be odd at once.
fn sysfs(cases: usize) {
    const BETWEEN: u8 = 0x1e;
    for mock in [MockHost::infiniband(1), MockHost::roce(1), MockHost::omni_path(1)] {
        let files = files_under(mock.root());
        let mut contents = Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
        fuzz(&[contents.join(&BETWEEN)], cases / 10, |input| {
            let parts = Vec::from_iter(input.split(|&byte| byte == BETWEEN));
            for ((file, content), &part) in files.iter().zip(&mut contents).zip(&parts) {
                if content != part {
                    fs::write(file, part).unwrap();
                    *content = part.to_vec();
                }
            }
            let mut host = Host::new("a", Inventory::read(mock.root()));
            host.read_counters(mock.root());
            assert!(!diagnose(&[host]).is_empty());
            parts.len() == files.len()
        });
    }
}

macro_rules! targets {
    ($($target:ident),*) => {
        mod quick {
            $(#[test] fn $target() { super::$target(300) })*
        }
        mod long {
            $(#[test] #[ignore = "long: fuzzing"] fn $target() { super::$target(10_000) })*
        }
    };
}

targets!(hosts_and_sizes, runs_and_logs, histograms, specs_and_messages, sysfs);
