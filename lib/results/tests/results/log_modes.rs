//! The tools' other tests and output modes, and what launchers add to their lines.

use fabbench_results::history::SeriesId;
use fabbench_results::{MemoryKind, Row, SampleKind};

use crate::logs::{IMB, OSU, PERFTEST};
use crate::world::open;

const RULE: &str = "---------------------------------------------------------------------------\n";
const GBITS: &str = " #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]\n";
const TIMES: &str = " #bytes #iterations  t_min[usec]  t_max[usec]  t_typical[usec]  t_avg[usec]\n";

const NCCL: &str = "\
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 2 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 5 iters: 20
#  Rank  0 Group  0 Pid    100 on       gpu1 device  0 [0000:07:00] A GPU
#  Rank  1 Group  0 Pid    100 on       gpu1 device  1 [0000:0f:00] A GPU
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
        1024           256     float     sum      -1    10.24    0.10    0.15      0     9.00    0.11    0.17      0
        2048           512     float     sum      -1    12.80    0.16    0.24      0    11.00    0.19    0.28      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.21
";

/// The rows of a log that must be complete.
#[track_caller]
fn rows(log: impl AsRef<str>) -> Vec<Row> {
    let run = open(log.as_ref()).unwrap();
    assert_eq!(run.info.outcome(), Ok(()), "{}", log.as_ref());
    run.rows
}

#[track_caller]
fn only_row(log: impl AsRef<str>) -> Row {
    let [row] = rows(log).try_into().unwrap();
    row
}

fn title(name: &str) -> String {
    format!("{RULE}                    {name} Test\n")
}

fn write_bw(bandwidth: &str) -> String {
    let title = title("RDMA_Write BW");
    format!("{title} TX depth : 128\n{GBITS} 65536 5000 0.00 {bandwidth} 0.183105\n{RULE}")
}

#[test]
fn any_prefix_is_removed_even_if_it_changes_from_line_to_line() {
    let prefixes: [fn(usize) -> String; 12] = [
        |n| format!("Mon Jan {:2} 23:59:{n:02} 2024[1,0]<stdout>:", 9 + n / 5),
        |_| "[prterun-node1-4711@1,0]<stdout>: ".into(),
        |_| "[0] ".into(),
        |_| "000: ".into(),
        |_| "node-01.example: ".into(),
        |_| "10.1.2.3: ".into(),
        |n| format!("2024-03-01T10:00:{n:02}.1234567Z "),
        |n| format!("{} {n} 10:00:00 ", ["Feb", "Mar"][n % 2]),
        |n| format!("17000000{n:02}.25 "),
        |n| format!("[pod/launcher-x7k2p/main] [{:8.3}] ", n as f64 * 1.5),
        |n| format!("2024-03-01 10:00:{n:02},123 - INFO - "),
        |_| "\x1b[36mnode1 |\x1b[0m ".into(),
    ];
    for (log, prefix) in
        [OSU, IMB, PERFTEST, NCCL].iter().flat_map(|log| prefixes.map(|p| (log, p)))
    {
        let lines = log.lines().enumerate().map(|(n, line)| format!("{}{line}\n", prefix(n)));
        let prefixed = String::from_iter(lines);
        assert_eq!(rows(&prefixed), rows(log), "{prefixed}");
        assert_eq!(rows(format!("{prefixed}{OSU}")), [rows(log), rows(OSU)].concat(), "{prefixed}");
    }
}

#[test]
fn a_prefix_inside_a_line_is_removed_too() {
    let log = "[0] # Benchmarking Bcast [0] \n[0]  #bytes[0]  #repetitions[0]  t_avg[usec][0] \n\
               [0]  4[0]  1000  1.50\n";
    let row = only_row(log);
    assert_eq!((&*row.test, row.size_bytes, row.mean_us), ("Bcast", 4, Some(1.5)));
}

#[test]
fn mixed_lines_of_two_hosts_stay_with_their_own_tests() {
    let (write, read) = (write_bw("96.00"), write_bw("80.00").replace("Write", "Read"));
    let mixed = write.lines().zip(read.lines()).map(|(a, b)| format!("n1: {a}\nn2: {b}\n"));
    assert_eq!(rows(String::from_iter(mixed)), [only_row(write), only_row(read)]);
}

#[test]
fn perftests_server_adds_no_series() {
    let client = write_bw("96.00");
    let server = client.replace(" TX depth : 128\n", "");
    assert_eq!(only_row(format!("{server}{client}")), only_row(&client));
    let silent_server = format!("{}{GBITS}", title("RDMA_Write BW"));
    assert_eq!(only_row(format!("{client}{silent_server}")), only_row(&client));
}

#[test]
fn report_both_gives_the_sum_alone() {
    let table =
        |heading, gbits| format!("{heading}\n{RULE}{GBITS} 4096 100 20.00 {gbits} 0.3\n{RULE}");
    let parts = [("", "12.00"), (" Local results: ", "5.00"), (" Remote results: ", "7.00")];
    let tables = String::from_iter(parts.map(|(heading, gbits)| table(heading, gbits)));
    let row = only_row(title("RDMA_Write Bidirectional BW") + &tables);
    assert_eq!((&*row.test, row.bandwidth_mb_s), ("ib_write_bibw", Some(1500.0)));
}

#[test]
fn run_infinitely_gives_one_row_for_its_intervals() {
    let intervals = " 8 100 0.00 8.00 1.00\n 8 100 0.00 8.00 1.00\n 8 250 0.00 20.00 2.50\n 8 10";
    let row = only_row(title("Send BW") + GBITS + intervals);
    assert_eq!((row.rounds, row.samples), (Some(3), Some(450)));
    assert_eq!([row.bandwidth_mb_s, row.spread_pct], [Some(1500.0), Some(100.0)]);
    let sweep = open(title("Send BW") + GBITS + " 8 100 0.00 8.00 1.00\n 16 100 0.00 16.00 1.00\n");
    assert!(sweep.unwrap().info.outcome().unwrap_err().contains("cut off"));
}

#[test]
fn perftests_latency_modes() {
    let start = title("Send Latency Multicast") + TIMES;
    let listed =
        format!("{start}#, usec\n1, 1.25\n2, 3\n{RULE}{TIMES} 2 8 1.25 3.00 1.30 1.40\n{RULE}");
    let row = only_row(listed);
    assert_eq!((row.p50_us, &*row.method), (Some(1.3), "multicast"));

    let timed =
        " #bytes #iterations t_avg[usec] tps average CPU_Util[%]\n 2 9000 7.08 70632.07 50.00\n";
    let row = only_row(title("RDMA_Write_imm Latency") + timed + RULE);
    assert_eq!((&*row.op, row.mean_us, row.cpu_pct), ("write-imm", Some(7.08), None));

    let cycles = open(format!("{start} 2 50 4004.00 46124.50 4069.00 4871.13\n{RULE}")).unwrap();
    assert!(cycles.rows.is_empty() && cycles.info.warnings[0].contains("CPU cycles"));
}

#[test]
fn gpu_memory_is_a_series_of_its_own_and_host_memory_is_not() {
    let (plain, allocated) = (write_bw("96.00"), "allocated GPU buffer of a 131072 address at 0x1");
    for (log, kind) in [
        (format!("{allocated} for type CUDA_MEM_DEVICE\n{plain}"), MemoryKind::Gpu),
        (format!("{allocated} for type CUDA_MEM_MANAGED\n{plain}"), MemoryKind::Managed),
        (format!("{allocated} for type CUDA_MEM_HOSTALLOC\n{plain}"), MemoryKind::Host),
        (format!("{allocated}\nCouldn't allocate MR\n{plain}"), MemoryKind::Host),
        (format!("allocated 64 bytes of GPU buffer at 0x1\n{plain}"), MemoryKind::Gpu),
        (plain.replace(" TX", " Use ROCm memory : ON\n TX"), MemoryKind::Gpu),
        (plain.replace(" TX", " Use ROCm memory : OFF\n TX"), MemoryKind::Host),
    ] {
        let rows = rows(format!("{log}deallocating GPU buffer 0x1\n{}", write_bw("90.00")));
        assert_eq!(
            [rows[0].memory, rows[1].memory],
            [kind.into(), MemoryKind::Host.into()],
            "{log}"
        );
    }

    let osu = |build: &str, line: &str| {
        let log =
            format!("# OSU MPI{build} Latency Test v5.8\n{line}\n# Size Latency (us)\n1 2.00\n");
        SeriesId::of(&only_row(log), false)
    };
    let buffers = |from| format!("# Send Buffer on {from} and Receive Buffer on HOST (H)");
    assert_eq!(osu("-CUDA", &buffers("HOST (H)")), osu("", ""));
    assert_eq!(
        osu("-CUDA", &buffers("DEVICE (D)")).title(),
        "osu_latency 2 ranks gpu-to-host memory"
    );
    assert_eq!(osu("-ROCM", "").memory, MemoryKind::Gpu.into());
}

#[test]
fn perftests_json_is_read_in_both_forms_and_both_units() {
    let json = |bandwidth| {
        format!(
            "{{\n\"test_info\": {{\n\"test\": \"RDMA_Write_BW_Test\",\n\"TX_depth\": 128\n}},\n\
             \"results\": {{\n\"MsgSize\": 65536,\n\"n_iterations\": 5000,\n\"BW_peak\": 0.00,\n\
             \"BW_average\": {bandwidth},\n\"MsgRate\": 0.183105\n}}\n}}\n"
        )
    };
    let gbits = json("96.00");
    for form in [gbits.replace('"', "").replace("\n}", ",\n}"), gbits.replace('\n', ""), gbits] {
        assert_eq!(only_row(form), only_row(write_bw("96.00")));
    }
    assert_eq!(only_row(json("11444.09")).bandwidth_mb_s, Some(12_000.0));
    assert!(open(json("1000.00")).unwrap_err().to_string().contains("unit is unknown"));
    let cut = json("96.00").replace("105\n}\n}\n", "");
    assert!(open(cut).is_ok_and(|run| run.rows.is_empty() && !run.info.complete));
}

#[test]
fn figures_without_a_title_are_refused_with_the_reason() {
    let why = |log: &str| open(log).unwrap_err().to_string();
    assert!(why(&format!("{GBITS} 8 100 0.00 8.00 1.00\n")).contains("no title"));
    assert!(why("# Size Latency (us)\n1 2.00\n").contains("no title"));
    assert!(why("10150.965511\n").contains("--output"));
}

#[test]
fn non_blocking_collectives_give_their_time_without_computation() {
    let osu = only_row(
        "# OSU MPI Non-blocking All-to-All Latency Test v7.4\n\
         # Size  Overall(us)  Compute(us)  Pure Comm.(us)  Overlap(%)  P50 Tail Lat(us)\n\
         4 9.00 5.00 4.50 11.11 8.90\n",
    );
    assert_eq!((&*osu.test, osu.mean_us, osu.p50_us), ("osu_ialltoall", Some(4.5), None));
    let barrier = only_row(
        "# OSU MPI Non-Blocking Barrier Latency Test v5.8\n\
         # Overall(us)  Compute(us)  Pure Comm.(us)  Overlap(%)\n 3.00 2.00 1.50 33.33\n",
    );
    assert_eq!((&*barrier.test, barrier.mean_us), ("osu_ibarrier", Some(1.5)));
    let imb = only_row(
        "# Benchmarking Ibcast\n#bytes #repetitions t_ovrl[usec] t_pure[usec] t_CPU[usec] overlap[%]\n\
         8 1000 3.00 2.00 2.00 50.00\n",
    );
    assert_eq!([imb.mean_us, imb.overlap_pct, osu.overlap_pct], [2.0, 50.0, 11.11].map(Some));
    assert_eq!(imb.sample, Some(SampleKind::Operation));
}

#[test]
fn one_sided_tests_keep_their_modes_apart() {
    let put = only_row(
        "# OSU MPI_Put-CUDA Bandwidth Test v7.4\n# Window creation: MPI_Win_allocate\n\
         # Synchronization: MPI_Win_flush\n# Rank 0 Memory on HOST (H) and Rank 1 Memory on DEVICE (D)\n\
         # Size Bandwidth (MB/s)\n8 20.00\n",
    );
    assert_eq!(put.title(), "osu_put_bw write 2 ranks host-to-gpu memory");
    let tokens = "window-creation=mpi_win_allocate synchronization=mpi_win_flush";
    assert!(put.is_stream() && put.conditions.to_string() == tokens);

    let block = |mode| {
        format!(
            "# Benchmarking Unidir_put\n# MODE: {mode}\n#bytes #repetitions t[usec]\n4 100 1.00\n"
        )
    };
    let banner = "# Intel(R) MPI Benchmarks 2021.11, RMA part (GPU)\n";
    let end = "# All processes entering MPI_Finalize\n";
    let rows = rows([banner, &block("NON-AGGREGATE"), &block("AGGREGATE"), end].concat());
    assert_eq!([&*rows[0].method, &*rows[1].method], ["non-aggregate", "aggregate"]);
    assert_eq!(rows[0].memory, MemoryKind::Gpu.into());
}

#[test]
fn nccl_tests() {
    let whole = rows(NCCL);
    let row = &whole[1];
    assert_eq!(row.title(), "all_reduce_perf sum-f32 2 ranks gpu memory");
    assert_eq!(
        [row.mean_us, row.bandwidth_mb_s, row.bus_bandwidth_mb_s],
        [12.8, 160.0, 240.0].map(Some)
    );
    let message = "gpu1:100:100 [0] NCCL INFO Launch mode Parallel\n";
    assert_eq!(rows(NCCL.replace("-1    10.24", &format!("-1{message}{message}    10.24"))), whole);

    let wrong = open(NCCL.replace("0.28      0", "0.28     17")).unwrap();
    assert!(wrong.rows.len() == 1 && wrong.info.warnings[0].contains("failed its data check"));
    let hung = open(&NCCL[..NCCL.find("        2048").unwrap()]).unwrap();
    assert!(hung.info.outcome().unwrap_err().contains("cut off"));
}

#[test]
fn an_older_nccl_test_is_named_from_its_columns() {
    for (columns, cells, test) in [
        ("redop root", "256 float sum -1", "all_reduce_perf"),
        ("redop root", "128 float sum -1", "reduce_scatter_perf"),
        ("redop root", "256 float sum 0", "reduce_perf"),
        ("redop root", "128 float none -1", "all_gather_perf"),
        ("root", "256 float 0", "broadcast_perf"),
        ("", "128 float", "all_gather_perf"),
    ] {
        let header = format!("# size count type {columns} time algbw busbw error\n");
        let run = open(format!("{header} 1024 {cells} 1.2e+05 0.10 0.10 2e-07\n")).unwrap();
        assert_eq!((&*run.rows[0].test, run.rows[0].mean_us), (test, Some(120_000.0)));
        assert!(run.info.notes[0].contains(test));
    }
}
