use fabbench_results::{Error, SampleKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::open;

pub const OSU: &str = "\
srun: job 77 has been allocated resources
# OSU MPI Latency Test v7.2
# Size       Avg Latency(us)  P50 Tail Lat(us)  P90 Tail Lat(us)  P99 Tail Lat(us)
# Datatype: MPI_CHAR.
1                       1.50              1.40              1.60              2.50
3 more processes have sent help message
2                       1.75              1.45              1.65              2.75

# OSU MPI Multiple Bandwidth / Message Rate Test v5.8
# [ pairs: 4 ] [ window size: 32 ]
# Size                  MB/s        Messages/s
1000                 2000.00        2000000.00
2000                 3000.50        1500250.00
";

pub const IMB: &str = "\
#    Intel (R) MPI Benchmarks 2017, MPI-1 part
# Date                  : Mon Mar  6 01:02:03 2017
# Release               : 3.10.0
# Benchmarking Multi-PingPong
# ( 2 groups of 2 processes each running simultaneous )
# Group 0:     0    1
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]   Mbytes/sec
         1024         1000         2.00         4.00         3.00      1000.00
         2048 time-out.; Time limit (secs_per_sample * msg_sizes_list_len) is over
# Benchmarking Barrier
# #processes = 8
 #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1000         5.00         7.00         6.00
# All processes entering MPI_Finalize
";

pub const PERFTEST: &str = "\
\x20                   RDMA_Read Latency Test
 Dual-port       : OFF\t\tDevice         : mlx4_0
 Connection type : RC\t\tUsing SRQ      : OFF
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]
Conflicting CPU frequency values detected: 1200.000000 != 2400.000000
 2       1000          1.80           9.00         2.00
---------------------------------------------------------------------------------------
                    Send Bidirectional BW Test
 TX depth        : 128
 #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]
 65536      1000             1100.00            1000.00\t\t   0.016000
 65536      1000             1100.00            1000.00\t\t   0.016000
---------------------------------------------------------------------------------------
                    RDMA_Write BW Test
 #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]
 65536      5000             0.00               96.00  \t\t   0.183105
---------------------------------------------------------------------------------------
";

#[test]
fn osu() {
    let run = open(OSU).unwrap();
    let [_, latency, _, stream] = &run.rows[..] else { panic!("{:?}", run.rows) };
    assert_eq!(run.info.outcome(), Ok(()));
    assert_eq!((latency.test.as_str(), latency.size_bytes), ("osu_latency", 2));
    assert_eq!([latency.mean_us, latency.p50_us, latency.p99_us], [1.75, 1.45, 2.75].map(Some));
    assert_eq!([stream.bandwidth_mb_s, stream.messages_per_s], [3000.5, 1_500_250.0].map(Some));
    assert_eq!((stream.ranks, stream.window), (Some(8), Some(32)));
}

#[test]
fn imb_and_its_change_of_megabyte() {
    let run = open(IMB).unwrap();
    let [multi, barrier] = &run.rows[..] else { panic!("{:?}", run.rows) };
    assert_eq!((run.info.outcome(), run.info.started.as_str()), (Ok(()), "2017-03-06T01:02:03"));
    assert!(run.info.warnings[0].contains("timed out"));
    assert_eq!((multi.ranks, multi.bandwidth_mb_s), (Some(4), Some(1048.576)));
    assert_eq!(
        (barrier.rank_max_us, barrier.max_us, barrier.mean_us),
        (Some(7.0), None, Some(6.0))
    );
    assert_eq!(barrier.kernel, "3.10.0");
    let newer = open(IMB.replace("Benchmarks 2017", "Benchmarks 2018 Update 1")).unwrap();
    assert_eq!(newer.rows[0].bandwidth_mb_s, Some(1000.0));
}

#[test]
fn perftest() {
    let run = open(PERFTEST).unwrap();
    let [read, both_ways, write] = &run.rows[..] else { panic!("{:?}", run.rows) };
    assert_eq!(run.info.outcome(), Ok(()));
    assert_eq!((read.sample, read.p50_us), (Some(SampleKind::RoundTrip), Some(2.0)));
    assert_eq!((read.transport.as_str(), read.device.as_str()), ("rc", "mlx4_0"));
    assert_eq!(
        (both_ways.test.as_str(), both_ways.bandwidth_mb_s),
        ("ib_send_bibw", Some(1048.576))
    );
    assert_eq!([write.bandwidth_mb_s, write.messages_per_s], [12_000.0, 183_105.0].map(Some));
}

#[test]
fn launchers_and_editors_change_nothing() {
    for log in [OSU, IMB, PERFTEST] {
        let prefixed = |prefix: &str| log.lines().map(|line| format!("{prefix}{line}\n")).collect();
        let variants: [String; 5] = [
            format!("\u{feff}{}", log.replace('\n', "\r\n")),
            prefixed("[1,0]<stdout>:"),
            prefixed(" 0: "),
            log.replace('\n', ";;\n"),
            log.trim_end().into(),
        ];
        for variant in variants {
            let run = open(&variant).unwrap();
            assert_eq!(
                (run.info.outcome(), run.rows),
                (Ok(()), open(log).unwrap().rows),
                "{variant}"
            );
        }
    }
    let commas = open(OSU.replace('.', ",")).unwrap();
    assert_eq!(commas.rows[3].bandwidth_mb_s, Some(3000.5));
}

#[test]
fn a_log_cut_at_any_byte_gives_only_whole_rows() {
    for log in [OSU, IMB, PERFTEST] {
        let whole = open(log).unwrap().rows;
        for run in (0..log.len()).filter_map(|length| open(&log[..length]).ok()) {
            assert!(whole.starts_with(&run.rows), "{:?}", run.rows);
        }
    }
    for (log, end) in [(OSU, "1500250.0"), (IMB, "6.00\n"), (PERFTEST, "0.183105\n")] {
        let cut = &log[..log.find(end).unwrap() + end.len()];
        assert!(open(cut).unwrap().info.outcome().unwrap_err().contains("cut off"));
    }
}

#[test]
fn doubtful_rows_are_named_and_never_guessed() {
    let log = |rows: &str| {
        open(format!("# OSU MPI Bandwidth Test v7.4\n# Size Bandwidth (MB/s){rows}\n"))
    };
    assert!(log("\n8 1,234").unwrap_err().to_string().contains("line 3: the comma in 1,234"));
    let glued = log("\n8 1.00\n16 2.00[node1] warning").unwrap();
    assert!(glued.rows.len() == 1 && glued.info.outcome().unwrap_err().contains("line 4"));
    let checked = log(" Validation\n8 1.00 Pass\n16 2.00 Fail").unwrap();
    assert!(checked.rows.len() == 1 && checked.info.warnings[0].contains("failed its data check"));
    assert!(matches!(open("1 2.00\n2 4.00\n"), Err(Error::Unrecognised(_))));
}

#[test]
fn a_test_that_crashed_before_the_next_makes_the_log_incomplete() {
    let crashed = "# OSU MPI Bandwidth Test v7.4\n# Size Bandwidth (MB/s)\nSegmentation fault\n";
    let run = open(format!("{crashed}{OSU}")).unwrap();
    assert_eq!((run.info.outcome(), run.rows.len()), (Err("osu_bw gave no figures"), 4));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn shuffled_lines_never_give_a_row_without_a_figure(
        lines in Just([OSU, IMB, PERFTEST].iter().flat_map(|log| log.lines()).collect::<Vec<_>>()).prop_shuffle(),
    ) {
        for row in open(lines.join("\n")).into_iter().flat_map(|run| run.rows) {
            prop_assert!(row.mean_us.or(row.p50_us).or(row.bandwidth_mb_s).is_some());
        }
    }
}
