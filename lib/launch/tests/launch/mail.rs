//! Mail between all pairs of ranks, and what it costs the launcher.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use fabbench_lab::Cluster;
use fabbench_testkit::require;

use crate::cluster::{SLURM, SSH, on};
use crate::joining::{address, rank};
use crate::support::*;

const MAIL: &str = "--mail --rank-output";

/// The launcher's messages, and the packets that it forwarded, in a job whose mail all arrived.
#[track_caller]
fn traffic(ended: &Ended, ranks: usize) -> (usize, usize) {
    assert_eq!(ended.lines("mail ").last(), Some(&ranks.to_string().as_str()));
    let line = ended.err.lines().find(|line| line.starts_with("[launcher]")).unwrap();
    let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse().ok()));
    (numbers[0], numbers[2])
}

/// Each rank starts, replies and ends. Each agent gets its routes, and is told to start, to send mail and to end.
#[track_caller]
fn assert_direct(ended: &Ended, ranks: usize, agents: usize) {
    let (messages, forwarded) = traffic(ended, ranks);
    assert_eq!(forwarded, 0);
    assert!((2 * ranks..=3 * ranks + 4 * agents).contains(&messages), "{messages} messages");
}

/// The local addresses of the process's listening TCP sockets.
fn listening(pid: u32) -> Vec<String> {
    let sockets = Command::new("ss").arg("-Hltnp").output().unwrap().stdout;
    let sockets = String::from_utf8(sockets).unwrap();
    let own = sockets.lines().filter(|line| line.contains(&format!("pid={pid},")));
    own.map(|line| line.split_whitespace().nth(3).unwrap().to_owned()).collect()
}

fn start_joined(ranks: usize, arguments: &str) -> Vec<Running> {
    let (address, arguments) = (address(), format!("--ranks {ranks} {MAIL} {arguments}"));
    (0..ranks).map(|number| Running::start(&mut rank(&address, number, &arguments))).collect()
}

#[test]
fn on_one_host_mail_never_reaches_the_launcher() {
    assert_direct(&run(&mut launch(&format!("--ranks 64 {MAIL}"))), 64, 1);
}

#[test]
fn a_small_job_opens_no_port_and_uses_the_launcher() {
    let mut ranks = start_joined(3, "--hold");
    ranks[0].await_ready();
    for agent in ranks[0].pids("agent") {
        assert_eq!(listening(agent), [""; 0]);
    }
    assert_ne!(traffic(&start_joined(3, "").remove(0).end(), 3).1, 0);
}

#[test]
fn ranks_started_by_hand_relay_mail_and_refuse_strangers() {
    let folder = tempfile::TempDir::new().unwrap();
    let go = folder.path().join("go");
    let mut ranks = start_joined(20, &format!("--mail-again-after {}", go.display()));
    ranks[0].await_ready();
    let ports = listening(ranks[0].pids("agent")[0]);
    assert!(matches!(&ports[..], [port] if port.starts_with("127.0.0.1:")), "{ports:?}");
    let (mut stranger, mut heard) = (TcpStream::connect(&ports[0]).unwrap(), Vec::new());
    stranger.write_all(&[0xff; 64]).unwrap();
    assert_eq!(stranger.read_to_end(&mut heard).unwrap(), 32, "only a challenge");
    fs::write(go, "").unwrap();
    assert_eq!(traffic(&ranks.remove(0).end(), 20).1, 0);
}

#[test]
fn through_ssh_the_launchers_messages_grow_with_the_ranks_and_not_the_pairs() {
    require!(Cluster::available(), Cluster::NEEDS);
    for ppn in [6, 24] {
        let ended = run(&mut on(&SSH, "", &format!("--hosts node[01-03] --ppn {ppn} {MAIL}")));
        assert_direct(&ended, 3 * ppn, 3);
    }
}

#[test]
fn under_slurm_mail_never_reaches_the_launcher() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    // In an allocation, the launcher also tells srun to end.
    for (starter, agents) in [("salloc", 4), ("srun --distribution=cyclic", 18)] {
        let starter = format!("{starter} -Q -N3 --ntasks-per-node=6");
        assert_direct(&run(&mut on(&SLURM, &starter, MAIL)), 18, agents);
    }
}

#[test]
fn under_mpirun_mail_never_reaches_the_launcher() {
    let mpirun = "/usr/bin/mpiexec.hydra";
    require!(Cluster::available() && Path::new(mpirun).exists(), "a cluster and MPICH");
    let starter = format!("{mpirun} -hosts node01,node02,node03 -ppn 6 -n 18");
    assert_direct(&run(&mut on(&SSH, &starter, MAIL)), 18, 18);
}

#[test]
fn hosts_that_do_not_reach_each_other_use_the_launcher() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(3).unwrap();
    let arguments = format!("--hosts node[01-03] --ppn 6 --timeout 8 {MAIL}");
    let mut job = on(&cluster, "", &format!("{arguments} --mail-again-after cut"));
    let job = Running::ready(&mut job);
    cluster.cut_pair("node02", "node03").unwrap();
    fs::write(cluster.out().join("cut"), "").unwrap();
    // Mail from node03 still arrives, but no acknowledgement does, so it comes a second time.
    assert_ne!(traffic(&job.end(), 18).1, 0);
    assert_ne!(traffic(&run(&mut on(&cluster, "", &arguments)), 18).1, 0);
}

#[test]
fn ranks_that_are_added_later_get_the_next_numbers_and_their_mail() {
    let ended = start_joined(2, "--grow-to 20").remove(0).end();
    assert_eq!((ended.lines("added ").len(), ended.lines("mail ")), (18, vec!["2", "20"]));
    run(&mut launch("--grow-to 2000")).assert_failed(3, &["limit of 1024 a host"]);

    require!(Cluster::available(), Cluster::NEEDS);
    let ended = run(&mut on(&SSH, "", &format!("--hosts node[01-03] --grow-to 7 {MAIL}")));
    assert!(ended.out.contains("added node02 9/21 local 1/7"), "{ended:?}");
    assert_eq!(ended.lines("mail "), ["3", "21"]);
    assert!(traffic(&ended, 21).1 <= 3 * 2 * 3, "the launcher forwards only the first round");
}

#[test]
#[ignore = "long: sends mail between all pairs of 1024 ranks"]
fn a_thousand_ranks_cost_the_launcher_no_more_each() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(16).unwrap();
    for ppn in [4, 16, 64] {
        let arguments = format!("--hosts node[01-16] --ppn {ppn} --timeout 120 {MAIL}");
        assert_direct(&run(&mut on(&cluster, "", &arguments)), 16 * ppn, 16);
    }
}
