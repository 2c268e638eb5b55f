//! Which rows are the same series, in today's files and in those of version 0.1.0.

use fabbench_results::history::{History, Metric, SeriesId, typical};
use fabbench_results::{Condition, Conditions, Format, MemoryKind, Row, Run};

use crate::printing::printed;
use crate::world::open;

fn id(row: &Row) -> SeriesId {
    SeriesId::of(row, false)
}

#[test]
fn every_method_of_the_first_release_gets_its_tokens() {
    for (method, tokens) in [
        ("", ""),
        ("arrival seen by polling memory", "arrival-by-polling"),
        ("arrival seen by immediate data, cold cache", "arrival-by-immediate cold-cache"),
        ("arrival announced by a send", "arrival-by-send"),
        ("cache-resident, from intended starts at 500/s", "paced=500 cache-resident"),
        ("touches buffers", "buffers-touched"),
        ("Buffers Touched", "buffers-touched"),
        ("divided by a rank's 4 messages, 4x2 grid", "divided-by=4 grid=4x2"),
        (
            "shm within each of 3 hosts, shm copies above 240 B are cache-resident, root 2",
            "shm-within-hosts=3 root=2 cache-resident",
        ),
        ("uneven blocks", "uneven-blocks"),
        ("in company, all rails, relaxed ordering", "under-load all-rails relaxed-ordering"),
        ("bisection", "bisection"),
        ("retest in thinned company", "retest-in-group"),
        ("retest alone", "retest-alone"),
        ("control alone", "reference-alone"),
        ("post list; multicast; 4 queue pairs", "queue-pairs=4 post-list multicast"),
        ("non-aggregate; groups of 2", "groups-of=2 non-aggregate"),
        ("MPI_INT", "datatype=mpi_int"),
        (
            "Window creation: MPI_Win_allocate; Synchronization: MPI_Win_flush",
            "window-creation=mpi_win_allocate synchronization=mpi_win_flush",
        ),
    ] {
        let row = open(format!("test,size_bytes,method\nlatency,8,\"{method}\"\n")).unwrap().rows;
        assert_eq!((row[0].conditions.to_string(), &*row[0].method), (tokens.into(), method));
        for token in tokens.split_whitespace() {
            assert!(!matches!(Condition::from_token(token), Condition::Other(_)), "{token}");
        }
    }
}

#[test]
fn tokens_identify_a_series_and_words_do_not() {
    let rows = open(
        "test,size_bytes,method,conditions,memory\n\
         latency,8,these words,root=2 cold-cache,host\n\
         latency,8,other words,Cold-Cache  root=2,\n\
         latency,8,these words,root=2 cold-cache from-a-later-version,host\n\
         latency,8,these words,root=2 cold-cache,host-to-GPU\n",
    );
    let rows = rows.unwrap().rows;
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| id(row) == id(&rows[0])))[1..],
        [true, false, false]
    );
    assert_eq!((rows[3].memory.src, rows[3].memory.dst), (MemoryKind::Host, MemoryKind::Gpu));
    assert_eq!(open(printed(Format::Csv, &rows, Ok(()))).unwrap().rows, rows);
}

#[test]
fn a_default_window_may_change_and_its_time_is_no_latency() {
    let old = "test,size_bytes,window,p50_us,bandwidth_mb_s\nbw,4096,64,3,900\nbw,4096,32,3,900\n";
    let [default, given] = &open(old).unwrap().rows[..] else { panic!() };
    let conditions = Conditions::from_iter([Condition::DefaultWindow]);
    let wider = Row {
        window: Some(2048),
        in_flight: Some(8192),
        p50_us: Some(96.0),
        conditions,
        ..default.clone()
    };
    let given_as_default = Row { window: Some(64), ..given.clone() };
    assert_eq!(id(default), id(&wider));
    assert_ne!(id(default), id(&given_as_default));
    assert_ne!(id(given), id(&given_as_default));

    let nights = [default.clone(), wider].map(|row| Run { rows: vec![row], ..Run::default() });
    let history = History::of(nights);
    let figure = |metric| typical(&history.runs, 0, metric);
    assert_eq!(history.series.len(), 1);
    assert_eq!([Metric::Median, Metric::Bandwidth].map(figure), [None, Some(900.0)]);
}

#[test]
fn an_old_run_that_was_given_the_default_window_keeps_it() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("results.csv", "test,size_bytes,window\nbw,4096,64\n");
    for (option, window) in [("--touch", None), ("--window", Some(64)), ("--window=64", Some(64))] {
        write("run.json", &format!(r#"{{"format_version": 1, "command": ["{option}"]}}"#));
        assert_eq!(id(&Run::open(folder.path()).unwrap().rows[0]).window, window);
    }
}
