use crate::support::{FABBENCH, fabbench, has_library, has_psm2, placeholder, run};
use crate::{COLLECTIVES, PATTERNS, assert_all_collectives, assert_checked};
use fabbench_mockhost::MockHost;
use fabbench_results::{Row, Run};
use fabbench_testkit::require;
use std::process::Command;

fn rows(arguments: &str) -> Vec<Row> {
    run(&mut fabbench(arguments)).rows()
}

fn passes_on(transport: &str, options: &str, ranks: u64, command: impl Fn() -> Command) {
    let rows = |what: &str| {
        let arguments = format!("{what} --transport {transport} --ranks {ranks} {options}");
        run(command().args(arguments.split_whitespace())).rows()
    };
    assert_all_collectives(&rows(COLLECTIVES), transport, ranks);
    if ranks > 1 {
        assert_checked(&rows(PATTERNS), transport, ranks);
    }
}

#[test]
fn all_pass_on_shm() {
    [1, 2, 3, 5, 8].into_iter().for_each(|ranks| passes_on("shm", "", ranks, || fabbench("")));
}

#[test]
fn all_pass_on_tcp() {
    [1, 2, 3, 5, 8].into_iter().for_each(|ranks| passes_on("tcp", "", ranks, || fabbench("")));
}

#[test]
fn all_pass_on_psm2() {
    require!(has_psm2(), "libpsm2 and user namespaces");
    passes_on("psm2", "", 3, || {
        let mut command = placeholder();
        command.arg(FABBENCH);
        command
    });
}

#[test]
fn all_pass_on_libfabric() {
    require!(has_library("libfabric.so.1"), "libfabric");
    passes_on("ofi", "--provider shm", 3, || fabbench(""));
}

#[test]
fn any_root_operator_and_datatype_passes_and_is_recorded() {
    for (op, datatype) in [("min", "i32"), ("max", "f64"), ("sum", "i64")] {
        let rows = rows(&format!(
            "coll --ranks 3 --test reduce,gatherv --root 2 --op {op} --datatype {datatype} --sizes 1,1001 --iters 2"
        ));
        let whole = if datatype == "i32" { [4, 1004] } else { [8, 1008] };
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| row.size_bytes)),
            [whole, [1, 1001]].concat()
        );
        assert_eq!((&rows[0].op, &*rows[2].op), (&format!("{op}-{datatype}"), ""));
        assert!(rows[0].method.starts_with("root 2") && rows[2].method.contains("uneven blocks"));
    }
}

#[test]
fn samples_beyond_one_batch_are_all_counted_and_only_needed_pairs_connect() {
    let ended = run(&mut fabbench("coll --ranks 16 --test allreduce --sizes 8 --iters 3"));
    assert_eq!(ended.rows()[0].algorithm, "recursive-doubling");
    assert_eq!(ended.saved().info.hosts[0].ranks[0]["transport"]["peers"], "7");
    assert_eq!(
        rows("coll --ranks 1 --test barrier --iters 2500 --rounds 1")[0].samples,
        Some(2500)
    );
}

#[test]
fn other_tools_names_bring_their_counts_and_their_layouts() {
    for (test, format, counts, title) in [
        ("OSU_Allreduce", "osu", [1000, 100], "# OSU-style Allreduce Latency Test"),
        ("Allreduce", "imb", [1000, 640], "# Benchmarking Allreduce"),
    ] {
        let ended = run(&mut fabbench(&format!(
            "coll --ranks 1 --test {test} --sizes 8,64K --format {format}"
        )));
        assert_eq!(Vec::from_iter(ended.rows().iter().flat_map(|row| row.samples)), counts);
        assert_eq!(ended.output.stdout.matches(title).count(), 1, "{}", ended.output);
        for row in ended.rows() {
            assert_eq!([row.min_us, row.p50_us, row.p99_us, row.max_us], [None; 4]);
            assert!(row.mean_us.is_some() && row.mean_us == row.rank_avg_us, "{row:?}");
        }
    }
}

#[test]
fn non_blocking_collectives_are_verified_and_their_output_reads_back_as_a_log() {
    for (tests, format) in [("osu_ialltoall,osu_ibarrier", "osu"), ("Ireduce,Ibarrier", "imb")] {
        let ended = run(&mut fabbench(&format!(
            "coll --ranks 3 --test {tests} --sizes 5000 --iters 4 --verify all --format {format}"
        )));
        let log = Run::open(&ended.folder.path().join("stdout")).unwrap().rows;
        assert_eq!(log.len(), 2, "{}", ended.output);
        for (read, row) in log.iter().zip(ended.rows()) {
            assert_eq!(read.test, row.test);
            let figures =
                |row: &Row| [row.mean_us, row.compute_us, row.overall_us, row.overlap_pct];
            for (read, saved) in figures(read).into_iter().zip(figures(&row)) {
                assert!((read.unwrap() - saved.unwrap()).abs() < 0.011, "{}", ended.output);
            }
            assert!(row.overall_us >= row.compute_us, "{row:?}");
        }
    }
}

#[test]
fn stencils_make_their_grids_and_buffers_are_touched_or_cold_as_asked() {
    let stencils = rows("p2p --test stencil2d,stencil3d --sizes 100 --iters 4 --rounds 1");
    assert!(stencils[0].method.ends_with("4x2 grid, buffers touched"), "{stencils:?}");
    assert!(stencils[1].method.ends_with("2x2x2 grid, buffers touched"), "{stencils:?}");
    let ring = rows(
        "p2p --test exchange,latency --ranks 3 --sizes 1,9000 --iters 40 --touch --cold-cache 64K",
    );
    assert_eq!((&*ring[1].method, ring[2].ranks), ("buffers touched, cold cache", Some(2)));
}

#[test]
fn what_cannot_be_measured_is_refused_with_the_reason() {
    for (arguments, phrase) in [
        ("coll --test osu_bw", "fabbench coll --list"),
        ("coll --test bcast --algorithm bruck", "only binomial, ring, linear"),
        ("coll --algorithm quick", "rabenseifner"),
        ("coll --test bcast --root 2", "a rank from 0 to 1"),
        ("coll --test alltoall --root 1", "--root applies only to"),
        ("coll --test bcast --op max", "--op applies only to"),
        ("coll --transport ud", "reliable"),
        ("coll --test alltoall --ranks 32 --sizes 64G", "Use smaller sizes"),
        ("p2p --test stencil2d --ranks 5", "cannot make a grid of 5 ranks"),
        ("p2p --test stencil3d --ranks 4", "at least 8 ranks"),
        ("p2p --test exchange --op read", "measures send"),
    ] {
        run(&mut fabbench(arguments)).assert_failed(2, &[phrase]);
    }
}

#[test]
fn default_sizes_stop_at_the_jobs_memory_and_named_ones_are_refused() {
    let host = MockHost::bare(1);
    host.write("proc/self/cgroup", "0::/job/step").write("sys/fs/cgroup/job/memory.max", 8 << 20);
    let limited = |sizes| {
        let line = format!("coll --test alltoall --ranks 4 --iters 2 --rounds 1 {sizes}");
        run(fabbench(&line).env("FABBENCH_ROOT", host.root()))
    };
    let fitted = limited("");
    // Four ranks, with a block to and from each: 8 MiB at 256 KiB, and 4 MiB at half that.
    assert_eq!(fitted.rows().last().unwrap().size_bytes, 128 << 10);
    fitted.assert_printed(0, &["sizes above 128K are left out", "8M of memory that its job"]);
    limited("--sizes 8,1M").assert_failed(2, &["8M of memory that its job"]);
}
