//! RC on the adapter model, which counts every message that finds no receive.

use crate::support::{Ended, run_on_model};
use crate::{COLLECTIVES, PATTERNS, assert_all_collectives, assert_checked, assert_one_sided};
use fabbench_model::{Fabric, Fault, Host};
use fabbench_results::Row;
use std::time::Duration;

fn on_three_hosts(arguments: &str, fault: Option<Fault>) -> (Ended, Fabric) {
    let host = |name| fault.into_iter().fold(Host::new(name), Host::fault);
    run_on_model(["a", "b", "c"].map(host), &format!("{arguments} --hosts a,b,c"))
}

#[track_caller]
fn clean(arguments: &str) -> Vec<Row> {
    let (ended, fabric) = on_three_hosts(arguments, None);
    let rows = ended.rows();
    fabric.report().assert_clean();
    rows
}

#[test]
fn all_pass_with_no_receiver_not_ready() {
    assert_all_collectives(&clean(COLLECTIVES), "rc", 3);
    assert_checked(&clean(PATTERNS), "rc", 3);
}

#[test]
fn all_pass_on_roce() {
    let hosts = ["a", "b", "c"].map(|name| Host::new(name).roce());
    let (ended, fabric) = run_on_model(hosts, &format!("{COLLECTIVES} --hosts a,b,c"));
    assert_all_collectives(&ended.rows(), "rc", 3);
    fabric.report().assert_clean();
}

#[test]
fn ranks_on_one_host_talk_through_shm() {
    let rows = clean(&format!("{COLLECTIVES} --ranks 5"));
    assert_all_collectives(&rows, "rc", 5);
    assert!(rows[0].method.contains("shm within each of 3 hosts"), "{rows:?}");
    on_three_hosts("coll --ranks 5 --huge-pages", None).0.assert_failed(2, &["--ppn 1"]);
}

#[test]
fn credits_hold_when_senders_run_ahead_and_with_any_verbs_option() {
    for options in ["", "--qps 3", "--srq", "--tx-depth 2 --batch 1 --inline 0"] {
        let rows = clean(&format!(
            "p2p --test unirandom --sizes 8,8192,8193 --iters 100 --rounds 1 {options}"
        ));
        assert_eq!(rows[0].samples, Some(100));
    }
    on_three_hosts("coll --rx-depth 4", None).0.assert_failed(2, &["--rx-depth of at least 16"]);
}

#[test]
fn a_damaged_result_ends_the_run_and_is_not_saved() {
    let fault = Fault::FlipByte { every: 1, min_bytes: 4000 };
    let (ended, _) = on_three_hosts("coll --test allgather --sizes 8,4000 --iters 4", Some(fault));
    ended.assert_failed(
        3,
        &["verification failed", "result of allgather is wrong", "block from rank"],
    );
    assert!(ended.saved().rows.iter().all(|row| row.size_bytes == 8));
}

#[test]
fn a_port_that_goes_down_ends_the_run() {
    let fault = Fault::PortDown { after: 200 };
    let (ended, _) = on_three_hosts("coll --test allreduce --sizes 8 --iters 100000", Some(fault));
    ended.assert_failed(3, &["while measuring allreduce by recursive-doubling at size 8"]);
}

/// Every pair of ranks on different hosts exchanges queue pair numbers.
#[test]
fn the_launchers_messages_for_an_alltoall_grow_with_the_ranks_and_not_the_pairs() {
    let count = |ranks: u64| {
        let (ended, _) = on_three_hosts(
            &format!(
                "coll --test alltoall --sizes 1K --iters 1 --rounds 1 --ranks {ranks} \
                 --timeout 600s --rank-output"
            ),
            None,
        );
        assert_eq!(ended.rows()[0].ranks, Some(ranks));
        let line = ended.output.stderr.lines().find(|line| line.starts_with("[launcher]")).unwrap();
        let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<u64>().ok()));
        (numbers[0], numbers[2])
    };
    let ((few, _), (many, forwarded)) = (count(6), count(18));
    assert!(many <= 3 * few, "{few} messages for 6 ranks, and {many} for 18");
    assert_eq!(forwarded, 0);
}

/// Each row's minimum and median, in crossings of a link with this delay each way.
fn crossings(delay: Duration, arguments: &str) -> Vec<(Row, [f64; 2])> {
    let hosts = ["a", "b"].map(|name| Host::new(name).timed(400, delay));
    let (ended, fabric) = run_on_model(hosts, &format!("coll --hosts a,b --rounds 1 {arguments}"));
    fabric.report().assert_clean();
    let in_delays = |micros: Option<f64>| micros.unwrap() / delay.as_micros() as f64;
    let with_figures = |row: Row| (row.clone(), [row.min_us, row.p50_us].map(in_delays));
    ended.rows().into_iter().map(with_figures).collect()
}

#[test]
fn a_broadcast_on_a_long_link_takes_at_least_its_delay() {
    let (row, [least, _]) =
        &crossings(Duration::from_millis(30), "--test bcast --sizes 8 --iters 3")[0];
    assert!(*least > 0.75 && row.clock_error_us.is_some(), "{row:?}");
}

#[test]
#[ignore = "long: needs an idle machine"]
fn every_small_collective_of_two_ranks_takes_one_crossing() {
    for (row, figures) in crossings(Duration::from_millis(3), "--test all --sizes 8,1K --iters 20")
    {
        assert!(figures.iter().all(|figure| (figure - 1.0).abs() < 0.05), "{row:?}");
    }
}

#[test]
fn one_sided_names_run_on_rc_and_check_their_data() {
    let on_two = |arguments: &str, fault: Option<Fault>| {
        let host = |name| fault.into_iter().fold(Host::new(name), Host::fault);
        let (ended, fabric) =
            run_on_model(["a", "b"].map(host), &format!("{arguments} --hosts a,b"));
        if fault.is_none() {
            fabric.report().assert_clean();
        }
        ended
    };
    assert_one_sided(|arguments| on_two(arguments, None));
    for test in ["osu_put_latency", "osu_get_bw"] {
        let ended =
            on_two(&format!("p2p --test {test} --sizes 64 --iters 2"), Some(Fault::DropData));
        ended.assert_failed(3, &["verification failed"]);
    }
}
