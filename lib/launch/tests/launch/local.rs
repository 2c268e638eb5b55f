use std::fs;
use std::process::Command;
use std::time::Duration;

use fabbench_launch::{Identity, MAX_MESSAGE_BYTES};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn ranks_know_their_places_and_talk() {
    let ended = run(&mut launch("--ranks 3 --say 2:hello --rounds 50"));
    let host = Identity::here().host_name;
    assert_eq!(ended.places(), [0, 1, 2].map(|rank| format!("{host} {rank}/3 local {rank}/3")));
    assert_eq!(ended.replies(), ["hello"]);
}

#[test]
fn what_ranks_print_is_hidden_unless_asked_for() {
    let quiet = run(&mut launch("--say '1:print noise'"));
    assert_eq!((quiet.replies(), quiet.err.as_str()), (vec!["printed"], ""));
    let loud = run(&mut launch("--say '1:print noise' --rank-output"));
    assert!(loud.err.contains("rank 1] noise again"), "{loud:?}");
}

#[test]
fn a_lost_rank_comes_after_its_last_message_with_its_status_and_output() {
    let ended = run(&mut launch("--say '1:print \x1b[2Jbad' --say '1:exit 7' --hold"));
    assert!(ended.out.contains("reply of 1048576 bytes"));
    ended.assert_failed(3, &["rank 1 on", "exited with status 7", "\n[2Jbad again"]);
}

#[test]
fn a_stalled_rank_can_be_asked_what_it_printed() {
    let ended = run(&mut launch("--say '1:print why' --say 1:stall --say 1:output --say 0:output"));
    assert_eq!(ended.replies()[2..], [r#""why\nwhy again""#, r#""""#]);
}

#[test]
fn a_message_of_the_wrong_type_loses_its_rank() {
    run(&mut launch("--say 1:number")).assert_failed(3, &["rank 1 on", "same build"]);
}

#[test]
fn sending_to_a_rank_that_does_not_read_never_blocks() {
    let ended = run(&mut launch("--say 0:stall --say '0:flood 8000000' --say 1:alive"));
    assert_eq!(ended.replies(), ["stall", "alive"]);
}

#[test]
fn an_oversized_message_is_refused() {
    let ended = run(&mut launch(&format!("--say '0:flood {MAX_MESSAGE_BYTES}'")));
    ended.assert_failed(3, &["exceeds the limit"]);
}

/// Ends a job that has a stopped rank, a grandchild and files, and checks that all go with it.
fn disturb(orders: &str, fault: impl FnOnce(&Running)) -> Ended {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("other"), "").unwrap();
    let tempfile = |rank| format!("--say '{rank}:tempfile {}/ours{rank}'", folder.path().display());
    let job =
        Running::ready(&mut launch(&format!("--hold {} {} {orders}", tempfile(0), tempfile(1))));
    assert_eq!(files_in(folder.path()), ["other", "ours0.1", "ours1.1"]);
    signal(job.pids("pid")[0], Signal::STOP);
    fault(&job);
    let ended = job.end();
    eventually("the files go", || files_in(folder.path()) == ["other"]);
    ended
}

#[test]
fn a_signal_to_the_terminals_group_is_an_interruption() {
    for interrupt in [Signal::INT, Signal::TERM] {
        let ended = disturb("--say 1:child", |job| {
            kill_process_group(Pid::from_raw(job.pid() as i32).unwrap(), interrupt).unwrap();
        });
        ended.assert_failed(3, &["interrupted"]);
    }
}

#[test]
fn a_hangup_is_ignored_under_nohup() {
    let mut nohup = Command::new("nohup");
    nohup.arg(FIXTURE);
    let job = Running::ready(&mut launching(nohup, "--hold"));
    signal(job.pid(), Signal::HUP);
    signal(job.pids("pid")[1], Signal::KILL);
    job.end().assert_failed(3, &["rank 1 on"]);
}

#[test]
fn a_killed_launcher_leaves_nothing() {
    assert_eq!(disturb("--say 1:child", |job| signal(job.pid(), Signal::KILL)).status, None);
}

#[test]
fn a_killed_rank_is_named_and_leaves_nothing() {
    let ended = disturb("--say 1:child", |job| signal(job.pids("pid")[1], Signal::KILL));
    ended.assert_failed(3, &["rank 1 on", "was killed by SIGKILL"]);
}

#[test]
fn a_killed_agent_leaves_nothing() {
    let ended = disturb("", |job| signal(job.pids("agent")[0], Signal::KILL));
    ended.assert_failed(3, &["was cut off: the agent was killed by SIGKILL"]);
}

#[test]
fn a_terminated_agent_says_so() {
    let ended = disturb("", |job| signal(job.pids("agent")[0], Signal::TERM));
    ended.assert_failed(3, &["was cut off: its agent was told to stop"]);
}

#[test]
fn a_stopped_agent_does_not_hold_up_the_end() {
    let ended = disturb("", |job| {
        signal(job.pids("agent")[0], Signal::STOP);
        signal(job.pid(), Signal::INT);
    });
    ended.assert_failed(3, &["interrupted"]);
}

#[test]
fn an_agent_outlives_its_ranks_only_briefly_when_the_launcher_is_silent() {
    let job = Running::ready(&mut launch("--hold"));
    signal(job.pid(), Signal::STOP);
    job.pids("pid").into_iter().for_each(|rank| signal(rank, Signal::KILL));
    await_gone(&job.pids("agent"));
    signal(job.pid(), Signal::CONT);
    job.end().assert_failed(3, &["was killed by SIGKILL"]);
}

#[test]
fn an_idle_job_never_wakes() {
    let job = Running::ready(&mut launch("--hold"));
    let everyone = [vec![job.pid()], job.pids("agent"), job.pids("pid")].concat();
    let switches = |pid| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        assert!(status.contains("Threads:\t1\n"));
        status.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
    };
    eventually("a second passes without a wake-up", || {
        let before: Vec<_> = everyone.iter().map(switches).collect();
        std::thread::sleep(Duration::from_millis(1100));
        everyone.iter().map(switches).eq(before)
    });
}

#[test]
fn a_low_open_file_limit_is_raised_or_named() {
    let limited = |limit: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} 32; exec \"$0\" \"$@\""), FIXTURE]);
        run(&mut launching(shell, "--ranks 24"))
    };
    assert_eq!(limited("-Sn").places().len(), 24);
    limited("-n").assert_failed(3, &["could not be started", "ulimit -n"]);
}
