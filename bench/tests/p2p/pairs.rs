//! `--pairs`, and going on without a lost host, on the adapter model.

use crate::support::{Ended, Running, children, eventually, fabbench, run, run_on_model, signal};
use fabbench_model::{Fabric, Fault, Host, Link};
use fabbench_results::Run;
use rustix::process::Signal;
use std::collections::BTreeSet;
use std::fs;

const BRIEF: &str = "--iters 4 --rounds 1 --sizes 8,64";

/// The pairs that have a row of a test, as in `ab ba`.
fn pairs(run: &Run, test: &str) -> String {
    let rows = run.rows.iter().filter(|row| row.test == test);
    let pairs = BTreeSet::from_iter(rows.map(|row| format!("{}{}", row.src, row.dst)));
    Vec::from_iter(pairs).join(" ")
}

/// The one run in the history `h`, which must be incomplete and have lost these hosts.
#[track_caller]
fn night_without(ended: &Ended, lost: &[(&str, bool)]) -> Run {
    assert_eq!(ended.output.code, 3, "{}", ended.output);
    let entries = fs::read_dir(ended.folder.path().join("h")).unwrap();
    let folder = entries.map(|entry| entry.unwrap().path()).find(|path| Run::is_folder(path));
    let run = Run::open(&folder.unwrap()).unwrap();
    let found =
        Vec::from_iter(run.info.lost_hosts.iter().map(|host| (&*host.name, host.during_run)));
    assert_eq!((&*found, run.info.complete), (lost, false), "{}", ended.output);
    run
}

/// Runs on a, b and c, and kills the processes of c once timing has begun.
fn with_c_dying(arguments: &str) -> Ended {
    let mut fabric = Fabric::new();
    for name in ["a", "b", "c"] {
        fabric.add(Host::new(name));
    }
    let folder = tempfile::tempdir().unwrap();
    let (ssh, place) = (folder.path().join("ssh"), folder.path().display());
    fs::write(&ssh, format!("echo $$ >{place}/$1\nexec {} \"$@\"\n", fabric.ssh())).unwrap();
    let mut command = fabbench(&format!("{arguments} --hosts a,b,c --sizes 8 --history h -v"));
    let running = Running::start(command.args(["--ssh", &format!("sh {}", ssh.display())]));
    eventually("timing", || running.read("stderr").contains("] timing").then_some(()));
    let login = fs::read_to_string(folder.path().join("c")).unwrap().trim().parse().unwrap();
    children(login).into_iter().for_each(|process| signal(process, Signal::KILL));
    running.wait()
}

#[test]
fn a_ring_measures_both_directions_and_ends_with_a_summary() {
    let hosts = ["a", "b", "c", "d"].map(Host::new);
    let (ended, fabric) = run_on_model(hosts, &format!("p2p --hosts a,b,c,d --pairs ring {BRIEF}"));
    ended.assert_printed(0, &["By host", "bw out 64 MB/s", "Slowest link in latency"]);
    fabric.report().assert_clean();
    let run = ended.saved();
    assert_eq!(pairs(&run, "bw"), "ab ad ba bc cb cd da dc");
    assert_eq!(pairs(&run, "bibw"), "ab bc cd da");
    assert_eq!(run.rows.len(), 2 * (8 + 8 + 4));
    assert_eq!(ended.output.stdout.matches("\nbw rc send a -> b").count(), 1, "{}", ended.output);
}

#[test]
fn pairs_need_two_hosts_and_a_test_between_two_ranks() {
    run(&mut fabbench("p2p --pairs all")).assert_failed(2, &["two hosts"]);
    run(&mut fabbench("p2p --pairs ring --test incast")).assert_failed(2, &["--pairs applies"]);
}

#[test]
fn a_history_goes_on_without_a_dead_host_and_a_dead_port() {
    let no_manager = Host::new("c").port(0, |port| port.link = Link::NoSubnetManager);
    let hosts = || [Host::new("b"), no_manager.clone(), Host::new("d")];
    let p2p = format!("p2p --hosts a,b,c,d --test bw {BRIEF}");
    let (ended, _) = run_on_model(hosts(), &format!("{p2p} --history h"));
    assert_eq!(pairs(&night_without(&ended, &[("a", false), ("c", true)]), "bw"), "bd");
    run_on_model(hosts(), &p2p).0.assert_failed(3, &["Could not resolve hostname a"]);

    let coll = format!("coll --hosts a,b,c,d --test bcast {BRIEF} --history h");
    let run = night_without(&run_on_model(hosts(), &coll).0, &[("a", false), ("c", true)]);
    assert_eq!(Vec::from_iter(run.rows.iter().map(|row| row.ranks)), [Some(2); 2]);
}

#[test]
fn a_history_goes_on_after_a_link_fails() {
    let hosts =
        [Host::new("a"), Host::new("b").fault(Fault::RetryExceeded { after: 0 }), Host::new("c")];
    let p2p = format!("p2p --hosts a,b,c --pairs all --test latency {BRIEF} --history h");
    let run = night_without(&run_on_model(hosts, &p2p).0, &[]);
    assert_eq!(pairs(&run, "latency"), "ac ca");
    assert!(run.info.failure.unwrap().contains("4 measurements failed"));
}

#[test]
fn a_history_goes_on_after_a_host_dies() {
    let ended = with_c_dying("p2p --pairs all --test latency,bw --duration 500ms");
    let run = night_without(&ended, &[("c", true)]);
    assert_eq!(
        [pairs(&run, "latency"), pairs(&run, "bw")].map(|all| all.contains("ab ")),
        [true; 2]
    );
    assert_eq!(pairs(&run, "bw"), "ab ba");

    let run =
        night_without(&with_c_dying("coll --test barrier,bcast --duration 1s"), &[("c", true)]);
    let on_two = run.rows.iter().filter(|row| row.ranks == Some(2)).map(|row| &*row.test);
    assert_eq!(Vec::from_iter(on_two), ["barrier", "bcast"]);
}
