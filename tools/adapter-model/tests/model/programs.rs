//! Debian's own verbs programs, unmodified, between two hosts of the model.

use std::net::TcpListener;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;
use std::{fs, thread};

use fabbench_model::{Fabric, Host, Node};
use fabbench_testkit::require;

fn installed(program: &str) -> bool {
    Command::new(program).arg("--help").output().is_ok()
}

fn start(node: &Node, words: &[&str]) -> Child {
    let mut command = Command::new("timeout");
    command.arg("60").args(words).envs(node.env()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn listening(port: u16) -> bool {
    let sockets = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default())
        .concat();
    sockets.lines().any(|line| {
        line.contains(&format!(":{port:04X} ")) && line.split_whitespace().nth(3) == Some("0A")
    })
}

#[track_caller]
fn text_of(output: Output) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}: {text}", output.status);
    text
}

/// Runs a server and its client, and checks that the client prints `expected` and no rule is broken.
#[track_caller]
fn runs(line: &str, expected: &str) {
    runs_on(|host| host, line, expected);
}

#[track_caller]
fn runs_on(change: fn(Host) -> Host, line: &str, expected: &str) {
    let mut words: Vec<&str> = line.split(' ').collect();
    require!(installed(words[0]), words[0]);
    let mut fabric = Fabric::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let port_text = port.to_string();
    words.extend(["-p", &port_text]);
    let mut server = start(&fabric.add(change(Host::new("server"))), &words);
    while !listening(port) && server.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(5));
    }
    words.push("127.0.0.1");
    let client = start(&fabric.add(change(Host::new("client"))), &words);
    let [client, server] =
        [client, server].map(|child| child.wait_with_output().unwrap()).map(text_of);
    assert!(client.contains(expected) && !server.contains("invalid data"), "{client}\n{server}");
    assert_eq!(fabric.report().broken_rules(), [], "{:#?}", fabric.report());
}

#[test]
fn rc_pingpong_with_its_data_check() {
    runs("ibv_rc_pingpong --chk --size 65536 --iters 200", "200 iters");
}

#[test]
fn rc_pingpong_on_completion_events() {
    runs("ibv_rc_pingpong --events --iters 200", "200 iters");
}

#[test]
fn ud_pingpong() {
    runs("ibv_ud_pingpong --chk --iters 200", "200 iters");
}

#[test]
fn srq_pingpong() {
    runs("ibv_srq_pingpong --iters 200", "200 iters");
}

#[test]
fn perftest_write_bandwidth() {
    runs("ib_write_bw -F -n 500", " 65536      500 ");
}

#[test]
fn perftest_read_bandwidth() {
    runs("ib_read_bw -F -n 500", " 65536      500 ");
}

#[test]
fn rc_pingpong_by_the_newer_posting_calls() {
    runs("ibv_rc_pingpong --new_send --chk --iters 200", "200 iters");
}

#[test]
fn perftest_latency_of_every_operation() {
    for operation in ["send", "write", "read", "atomic"] {
        runs(&format!("ib_{operation}_lat -F -n 20"), " 20 ");
    }
}

#[test]
fn perftest_and_pingpong_on_roce() {
    runs_on(Host::roce, "ib_send_bw -F -n 500", " 65536      500 ");
    runs_on(Host::roce, "ibv_ud_pingpong --chk --iters 200 --gid-idx 5", "200 iters");
}

#[test]
fn perftest_on_a_link_that_moves_no_data() {
    let timed = |host: Host| host.timed(400, Duration::from_micros(3)).without_data();
    for program in ["ib_send_bw", "ib_send_bw -c UD", "ib_read_bw", "ib_write_lat"] {
        runs_on(timed, &format!("{program} -F -n 50"), " 50 ");
    }
}

#[test]
fn the_ssh_stand_in_gives_each_host_its_own_devices() {
    let mut fabric = Fabric::new();
    fabric.add(Host::new("a"));
    fabric.add(Host::new("it's b").rails(2));
    let ssh = |host| {
        let command = "cd \"$FABBENCH_ROOT\"/sys/class/infiniband && cat */ports/1/lid";
        let words = shell_words::split(&fabric.ssh()).unwrap();
        Command::new(&words[0]).args(&words[1..]).args([host, command]).output().unwrap()
    };
    assert_eq!([text_of(ssh("a")), text_of(ssh("it's b"))], ["0x1\n", "0x2\n0x3\n"]);
    assert_eq!(ssh("c").status.code(), Some(255));
}
