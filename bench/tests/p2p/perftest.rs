//! perftest's command lines on the adapter model, read as sites' scripts read them.

use crate::support::{Ended, FABBENCH, Running, fabbench, run, run_on_model};
use fabbench_model::{Fabric, Host};
use fabbench_results::Run;
use fabbench_testkit::require;
use serde_json::Value;
use std::fs;
use std::process::Command;
use std::time::Duration;

/// Runs a line on host `a`, whose peer is `b`.
fn on_a(hosts: [Host; 2], command: &mut Command) -> (Ended, Fabric) {
    let mut fabric = Fabric::new_in("/dev/shm".as_ref());
    let [a, _] = hosts.map(|host| fabric.add(host));
    (run(command.envs(a.env()).arg("--ssh").arg(fabric.ssh())), fabric)
}

#[track_caller]
fn typed(line: &str) -> Ended {
    let hosts = ["a", "b"].map(|name| Host::new(name).rails(2).roce());
    let (ended, fabric) = on_a(hosts, &mut fabbench(line));
    assert_eq!(ended.output.code, 0, "{line}: {}", ended.output);
    fabric.report().assert_clean();
    ended
}

/// The fields of the row that starts with this size, from 1 as in awk.
#[track_caller]
fn fields(text: &str, size: u64) -> Vec<f64> {
    let row = text.lines().find(|line| line.split_whitespace().next() == Some(&size.to_string()));
    let row = row.unwrap_or_else(|| panic!("no row for {size} in {text}"));
    [0.0].into_iter().chain(row.split_whitespace().map(|field| field.parse().unwrap())).collect()
}

fn saved(ended: &Ended) -> Run {
    Run::open(&ended.folder.path().join("run")).unwrap()
}

#[track_caller]
fn assert_rounded(printed: f64, exact: Option<f64>) {
    assert!((printed - exact.unwrap()).abs() <= 0.0051, "{printed} for {exact:?}");
}

#[test]
fn all_eight_programs_print_their_figures_in_perftests_fields() {
    for (verb, title) in [
        ("send", "Send"),
        ("write", "RDMA_Write"),
        ("read", "RDMA_Read"),
        ("atomic", "Atomic FETCH_AND_ADD"),
    ] {
        let size = |usual| if verb == "atomic" { 8 } else { usual };
        let ended = typed(&format!("ib_{verb}_bw -n 101 b --out run"));
        ended.assert_printed(0, &[&format!(" {title} BW Test\n"), "BW average[MiB/sec]"]);
        let (row, printed) = (&saved(&ended).rows[0], fields(&ended.output.stdout, size(65536)));
        assert_eq!((printed.len() - 1, printed[2]), (5, 101.0));
        for field in [3, 4] {
            assert_rounded(printed[field], row.bandwidth_mb_s.map(|mb_s| mb_s / 1.048576));
        }
        assert_rounded(printed[5], row.messages_per_s.map(|rate| rate / 1e6));

        let ended = typed(&format!("ib_{verb}_lat b --out run"));
        ended.assert_printed(0, &[&format!(" {title} Latency Test\n")]);
        let (row, printed) = (&saved(&ended).rows[0], fields(&ended.output.stdout, size(2)));
        assert_eq!((printed.len() - 1, printed[2]), (9, 1000.0));
        let exact = [
            row.min_us,
            row.max_us,
            row.p50_us,
            row.mean_us,
            row.stdev_us,
            row.p99_us,
            row.p999_us,
        ];
        printed[3..].iter().zip(exact).for_each(|(&field, exact)| assert_rounded(field, exact));
    }
}

#[test]
fn flags_reach_the_adapter_wherever_the_host_stands() {
    let ended = typed(
        "ib_write_bw -Fd model1 -q4 --report_gbit b -x 5 -s 4K -p 18516 --iters=250 -S 3 \
         --tclass 0x60 -m 1024 --perform_warm_up -t 16 -l 4 -Q 100 -I 0 --label x --out run",
    );
    // The count is of all queue pairs, and some scripts match these very spaces.
    ended.assert_printed(0, &["BW peak[Gb/sec]", "\n 4096       1000             "]);
    let run = saved(&ended);
    let (row, host) = (&run.rows[0], &run.info.hosts[1]);
    assert_rounded(fields(&ended.output.stdout, 4096)[4], row.bandwidth_gbit_s());
    assert_eq!((&*row.src, &*row.dst, &*row.label), ("a", "b", "x"));
    assert_eq!((&*host.device, host.mtu, row.in_flight), ("model1:1", Some(1024), Some(64)));
    for (name, value) in [
        ("queue_pairs", "4"),
        ("service_level", "3"),
        ("traffic_class", "96"),
        ("send_depth", "16"),
        ("batch", "4"),
        ("gid", "5"),
    ] {
        let setting = host.ranks[0]["transport"][name].as_str().unwrap();
        assert_eq!(setting.split(' ').next(), Some(value), "{name}");
    }
}

#[test]
fn flags_choose_the_test() {
    for (line, test, op, transport, from) in [
        ("ib_write_bw -b", "ib_write_bibw", "write", "rc", "a"),
        ("ib_read_bw -b -o 4 --reversed", "ib_read_bibw", "read", "rc", "b"),
        ("ib_write_bw --write_with_imm -r 256", "ib_write_bw", "write-imm", "rc", "a"),
        ("ib_atomic_lat -A CMP_AND_SWAP", "ib_atomic_lat", "cmp-swap", "rc", "a"),
        ("ib_send_bw -c UD", "ib_send_bw", "send", "ud", "a"),
        ("ib_send_bw -e --use-srq --use_old_post_send -T 8", "ib_send_bw", "send", "rc", "a"),
    ] {
        let ended = typed(&format!("{line} -n 20 b --out run"));
        let row = &saved(&ended).rows[0];
        assert_eq!([&row.test, &row.op, &row.transport, &row.src], [test, op, transport, from]);
        assert_eq!(fields(&ended.output.stdout, row.size_bytes)[2], 20.0, "{line}");
    }
}

#[test]
fn use_cuda_names_the_gpu_and_the_way_of_registering() {
    for (flags, way) in
        [("--use_cuda=0", "peer-memory"), ("--use_cuda 0 --use_cuda_dmabuf -I 0", "dma-buf")]
    {
        let hosts =
            ["a", "b"].map(|name| Host { peer_memory: true, ..Host::new(name).with_gpus() });
        let (ended, _) =
            on_a(hosts, &mut fabbench(&format!("ib_write_bw {flags} b -n 10 --out run")));
        ended.assert_printed(0, &[" cuda device     : 0\n"]);
        let run = saved(&ended);
        assert_eq!(run.rows[0].memory.to_string(), "gpu");
        assert!(
            run.info.hosts.iter().all(|host| host.ranks[0]["transport"]["gpu_registration"] == way)
        );
        assert_rounded(
            fields(&ended.output.stdout, 65536)[4],
            run.rows[0].bandwidth_mb_s.map(|mb_s| mb_s / 1.048576),
        );
    }
}

#[test]
fn all_sizes_end_at_what_the_transport_carries() {
    for (line, largest) in [("ib_write_lat", 8 << 20), ("ib_send_bw -c UD", 4096)] {
        let rows = saved(&typed(&format!("{line} -a -n 5 b --out run"))).rows;
        assert_eq!((rows[0].size_bytes, rows[rows.len() - 1].size_bytes), (2, largest));
    }
}

#[test]
fn a_timed_latency_and_a_single_figure_have_layouts_of_their_own() {
    let printed = fields(&typed("ib_write_lat -D 0.05 b").output.stdout, 2);
    assert_eq!(printed.len() - 1, 4);
    assert!((printed[3] * 2.0 * printed[4] / 1e6 - 1.0).abs() < 0.02, "{printed:?}");
    let ended = typed("ib_write_bw -n 10 --output=bandwidth --report_gbits b --out run");
    assert_rounded(
        ended.output.stdout.trim().parse().unwrap(),
        saved(&ended).rows[0].bandwidth_gbit_s(),
    );
}

#[test]
fn the_json_file_and_the_table_read_back_and_nothing_else_is_saved() {
    let ended = typed("ib_write_bw -n 10 --report_gbits --out_json --out_json_file=bw.json b");
    let path = ended.folder.path().join("bw.json");
    let json: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(json["results"]["BW_average"], fields(&ended.output.stdout, 65536)[4]);
    assert_eq!(json["test_info"]["test"], "RDMA_Write_BW_Test");
    let [file, table] =
        [path, ended.folder.path().join("stdout")].map(|path| Run::open(&path).unwrap());
    assert!(table.info.complete && file.rows[0].bandwidth_mb_s == table.rows[0].bandwidth_mb_s);
    assert!(!ended.folder.path().join("fabbench-results").exists());
    assert!(
        typed("ib_read_lat -n 5 --out_json b").folder.path().join("perftest_out.json").exists()
    );
}

#[test]
fn a_link_named_after_a_program_runs_a_loopback_test_under_taskset() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("ib_write_bw");
    std::os::unix::fs::symlink(FABBENCH, &link).unwrap();
    let mut fabric = Fabric::new();
    let host = fabric.add(Host::new("a"));
    let ended = run(Command::new("taskset")
        .arg("0xffff")
        .arg(link)
        .args(["-n", "8", "localhost"])
        .envs(host.env()));
    ended.assert_failed(0, &["on one host"]);
    assert!(!ended.output.stderr.contains("data counters"), "{}", ended.output);
    assert_eq!(fields(&ended.output.stdout, 65536)[2], 8.0);
}

#[test]
fn p2p_prints_that_layout_too() {
    let line = "p2p --hosts a,b --format perftest --sizes 8 --iters 10 --window 3";
    let (ended, _) = run_on_model(["a", "b"].map(Host::new), line);
    ended.assert_printed(
        0,
        &["Send Latency Test", "Send Bidirectional BW Test", " 8          30  "],
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (line, words) in [
        ("ib_write_bw -d mlx5_0 -F", "no server is needed"),
        ("ib_write_bw -c XRC b", "-c XRC is not offered"),
        ("ib_write_bw --rate_limit=5 b", "--rate_limit is not offered"),
        ("ib_send_bw -g b", "-g is not offered"),
        ("ib_write_bw --report b", "--report is not offered, or is short for several"),
        ("ib_write_bw --pkey_index=1 b", "--pkey"),
        ("ib_write_lat -H b", "(-H) is not offered"),
        ("ib_write_lat -b b", "-b does not apply to ib_write_lat"),
        ("ib_write_lat --output=bandwidth b", "--output does not apply"),
        ("ib_write_bw -n many b", "--iters"),
        ("ib_write_bw -D 0 b", "--duration"),
        ("ib_write_bw b --hosts a,b", "placed already"),
    ] {
        run(fabbench(line).args(["--ssh", "false"])).assert_failed(2, &[words]);
    }
}

/// Prints each figure beside perftest's. Both run on a link that is slow enough for any CPU to fill.
#[test]
#[ignore = "long: times real perftest, on an idle machine"]
fn figures_agree_with_real_perftest() {
    require!(
        Command::new("ib_write_bw").arg("-V").output().is_ok(),
        "perftest (cargo xtask setup)"
    );
    // Only where writes arrive in order do both tools poll memory, which costs the model a system call.
    let ordered = |name| Host::new(name).device(0, |device| device.writes_in_order = true);
    let timed = |name| ordered(name).timed(100, Duration::from_micros(1)).without_data();
    let mut differing = Vec::new();
    for (program, flags, size) in [
        ("ib_write_bw", "", 65536),
        ("ib_read_bw", "-n 5000", 65536),
        // perftest loses about 0.4 ms once in this run, which is nearly 2% of 5000 messages.
        ("ib_send_bw", "-n 20000", 65536),
        ("ib_write_bw", "-d model0 -s 1M -n 200 -q 4", 1 << 20),
        ("ib_write_bw", "-b -s 1M -n 500", 1 << 20),
        ("ib_write_bw", "-m 1024 -x 0 -S 1 --tclass 96 --perform_warm_up", 65536),
        ("ib_write_bw", "-D 2 -f 0 -q 2", 65536),
        ("ib_send_lat", "-s 65536", 65536),
        ("ib_read_lat", "-s 65536", 65536),
        ("ib_write_lat", "-s 65536", 65536),
        ("ib_send_lat", "-s 1M", 1 << 20),
        ("ib_read_lat", "-s 1M", 1 << 20),
        ("ib_write_lat", "-s 1M", 1 << 20),
    ] {
        let flags = format!("-F --report_gbits {flags}");
        let theirs = || {
            let mut fabric = Fabric::new_in("/dev/shm".as_ref());
            let [a, b] = ["a", "b"].map(|name| fabric.add(timed(name)));
            let port =
                std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let end = |host: &fabbench_model::Node| {
                let mut command = Command::new(program);
                command.args(flags.split_whitespace()).arg(format!("-p{port}")).envs(host.env());
                command
            };
            let _server = Running::start(&mut end(&b));
            crate::support::eventually("the server to listen", || {
                let client = run(end(&a).arg("127.0.0.1")).output;
                client.success().then_some(client.stdout)
            })
        };
        let ours = || {
            on_a(["a", "b"].map(timed), &mut fabbench(&format!("{program} {flags} b --verify off")))
                .0
                .output
                .stdout
        };
        // The peak and the average, or the minimum and the median.
        let is_latency = program.ends_with("_lat");
        let compared = if is_latency { [3, 5] } else { [3, 4] };
        // Interference only ever makes a figure worse.
        let merit = |row: &Vec<f64>| if is_latency { -row[5] } else { row[4] };
        let best =
            |rows: Vec<_>| rows.into_iter().max_by(|a, b| merit(a).total_cmp(&merit(b))).unwrap();
        // The tools take turns, because a machine's speed drifts. A latency run lasts milliseconds,
        // and its median moves by more than the tolerance from one run to the next.
        let turns = if is_latency { 25 } else { 3 };
        let (theirs, ours) =
            (0..turns).map(|_| (fields(&theirs(), size), fields(&ours(), size))).unzip();
        let (theirs, ours) = (best(theirs), best(ours));
        println!("{program} {flags}: {:?}, perftest {:?}", &ours[2..], &theirs[2..]);
        // perftest has no peak in a timed run.
        let agrees =
            |field: usize| theirs[field] == 0.0 || (ours[field] / theirs[field] - 1.0).abs() < 0.02;
        if !compared.into_iter().all(agrees) || !flags.contains("-D") && ours[2] != theirs[2] {
            differing.push(format!("{program} {flags}"));
        }
    }
    assert!(differing.is_empty(), "{differing:#?}");
}
