//! Ranks find the ports that reach each other, however the hosts are wired.
//!
//! One made-up host holds the devices of all: rank 0 may use `a*`, rank 1 `b*`, and so on.

use crate::*;
use fabbench_fabric::verbs::reachable_ports;
use fabbench_fabric::{Access, Burst, Description, Messaging, Rma, allgather, barrier};
use fabbench_model::{Device, Host, LinkLayer, Speed, isolated};
use std::collections::BTreeSet;

/// Each rank's ports, as the names of their networks. Those in capitals are slow.
fn wired(link_layer: LinkLayer, ranks: &[&str]) -> Host {
    let mut host = Host { devices: Vec::new(), ..Host::new("all") };
    for (letter, networks) in ('a'..).zip(ranks) {
        for (number, network) in networks.split(' ').enumerate() {
            let mut device = Device { name: format!("{letter}{number}"), ..Device::default() };
            let port = &mut device.ports[0];
            (port.network, port.link_layer) = (network.into(), link_layer);
            port.speed =
                if network.starts_with(char::is_uppercase) { Speed::Edr } else { Speed::Ndr };
            host.devices.push(device);
        }
    }
    host
}

fn devices_of(host: usize) -> Config {
    config(&format!(r#""device": "{}*""#, ('a'..).nth(host).unwrap()))
}

/// Connects a rank to its peers, and passes a message each way over each link.
fn connect_to(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<RcTransport> {
    let mut rc = RcTransport::connect(config, mailbox, peers)?;
    // Longer than inline data, so that each port needs its own key.
    const LEN: usize = 1024;
    let (outgoing, incoming) = (rc.allocate(LEN)?.lend(), rc.allocate(LEN)?.lend());
    for link in 0..peers.len() {
        rc.recv(link, &incoming, Burst::of(LEN))?;
    }
    barrier(mailbox, peers)?;
    for link in 0..peers.len() {
        let sent = rc.send(link, &outgoing, Burst::of(LEN))?;
        rc.wait_sent(sent, deadline())?;
    }
    barrier(mailbox, peers).map(|()| rc)
}

fn others(ranks: usize, mailbox: &dyn Mailbox) -> Vec<usize> {
    (0..ranks).filter(|&peer| peer != mailbox.rank()).collect()
}

/// Connects every rank to every other.
fn connect_all(ranks: usize) -> Vec<Result<Description, String>> {
    ThreadMailbox::run(ranks, TIMEOUT, |mailbox| {
        let (config, peers) = (devices_of(mailbox.rank()), others(ranks, mailbox));
        let rc = connect_to(&config, mailbox, &peers);
        rc.map(|rc| rc.describe()).map_err(|error| error.to_string())
    })
}

/// The ports of each of two hosts' `each` ranks, which have the peers that `is_peer` says.
fn spread(each: usize, is_peer: fn(usize, usize) -> bool) -> Vec<String> {
    ThreadMailbox::run(2 * each, TIMEOUT, |mailbox| {
        let (rank, mut peers) = (mailbox.rank(), others(2 * each, mailbox));
        peers.retain(|&peer| is_peer(rank.min(peer), rank.max(peer)));
        let config = Config { rail: Some(rank % each), ..devices_of(rank / each) };
        let mut link = connect_to(&config, mailbox, &peers).unwrap().describe();
        link.settings.remove("ports").or(link.device).unwrap()
    })
}

fn devices(ranks: usize) -> Vec<String> {
    connect_all(ranks).into_iter().map(|end| end.unwrap().device.unwrap()).collect()
}

#[test]
fn a_healthy_fabric_is_probed_without_breaking_a_rule() {
    let host = wired(LinkLayer::Infiniband, &["x x", "x x", "x x"]);
    isolated(host, || assert_eq!(devices(3), ["a0", "b0", "c0"])).assert_clean();
}

#[test]
fn a_healthy_roce_fabric_is_probed_without_breaking_a_rule() {
    let host = wired(LinkLayer::Ethernet, &["x", "x", "x"]);
    isolated(host, || assert_eq!(devices(3), ["a0", "b0", "c0"])).assert_clean();
}

#[test]
fn rails_are_found_although_one_host_has_their_names_crossed() {
    let host = wired(LinkLayer::Infiniband, &["x y", "x y", "y x", "x y"]);
    isolated(host, || assert_eq!(devices(4), ["a0", "b0", "c1", "d0"]));
}

#[test]
fn four_dead_ends_among_twelve_ports_are_passed_over_and_named() {
    let a = "a1 a2 a3 a4 r0 r1 r2 r3 r4 r5 r6 r7";
    let b = "b1 b2 b3 b4 r0 r1 r2 r3 r4 r5 r6 r7";
    isolated(wired(LinkLayer::Infiniband, &[a, b]), || {
        let ends = Vec::from_iter(connect_all(2).into_iter().map(Result::unwrap));
        assert_eq!(
            [ends[0].device.as_deref(), ends[1].device.as_deref()],
            [Some("a4"), Some("b4")]
        );
        assert_says(ends[0].notes.join(" "), &["did not arrive on a0:1 to b0:1"]);
    });
}

#[test]
fn crossed_roce_ports_are_found() {
    isolated(wired(LinkLayer::Ethernet, &["x y", "y x"]), || assert_eq!(devices(2), ["a0", "b1"]));
}

#[test]
fn a_slower_port_never_replaces_a_faster_one() {
    isolated(wired(LinkLayer::Infiniband, &["Storage x", "Storage y"]), || {
        let words = ["a1:1 to b1:1 at 400 Gb/s", "slower a0:1 to b0:1 at 100", "THIS_HOST=a0:1"];
        assert_says(connect_all(2).remove(0).unwrap_err(), &words);
    });
}

#[test]
fn in_a_ring_without_a_switch_each_peer_has_its_port_for_sends_and_writes() {
    isolated(wired(LinkLayer::Infiniband, &["ab ca", "bc ab", "ca bc"]), || {
        ThreadMailbox::run(3, TIMEOUT, |mailbox| {
            let (rank, peers) = (mailbox.rank(), others(3, mailbox));
            let mut rc = connect_to(&devices_of(rank), mailbox, &peers).unwrap();
            assert_says(rc.describe().notes.join(" "), &["different ports", "0:1", "1:1"]);
            let exposed = rc.expose(fabbench_fabric::Buffer::new(3).unwrap()).unwrap();
            let mut bytes = rc.allocate(3).unwrap();
            bytes.fill(1);
            let (bytes, own) = (bytes.lend(), Burst::of(1).at(rank));
            let remotes = allgather(mailbox, &peers, &exposed.remote()).unwrap();
            for (link, remote) in remotes.iter().enumerate() {
                let sent = rc.access(link, Access::Write, &bytes, own, remote).unwrap();
                rc.wait_sent(sent, deadline()).unwrap();
            }
            barrier(mailbox, &peers).unwrap();
            assert_eq!(*exposed.revoke().unwrap(), [0, 1, 2].map(|from| u8::from(from != rank)));
        });
    })
    .assert_clean();
}

#[test]
fn four_hosts_with_a_cable_between_each_two_reach_each_other() {
    let hosts = ["ab ac ad", "bd ab bc", "cd bc ac", "ad bd cd"];
    isolated(wired(LinkLayer::Ethernet, &hosts), || {
        for end in connect_all(4) {
            assert_says(&end.unwrap().settings["ports"], &["0:1", "1:1", "2:1"]);
        }
    });
}

#[test]
fn pairs_of_ranks_take_a_rail_each_and_pass_over_dead_ends() {
    isolated(wired(LinkLayer::Infiniband, &["lost x y z Slow", "z y x gone Slow"]), || {
        assert_eq!(spread(3, |low, high| high == low + 3), ["a1", "a2", "a3", "b2", "b1", "b0"]);
    });
}

#[test]
fn ranks_keep_a_port_each_where_the_rails_are_joined() {
    isolated(wired(LinkLayer::Infiniband, &["x x x", "x x x"]), || {
        assert_eq!(spread(3, |_, _| true), ["a0", "a1", "a2", "b0", "b1", "b2"]);
    })
    .assert_clean();
}

#[test]
fn ranks_on_separate_rails_still_reach_each_other() {
    isolated(wired(LinkLayer::Infiniband, &["x y", "x y"]), || {
        let ports = spread(2, |low, high| low < 2 && high >= 2);
        assert_eq!(ports, ["a0", "a1", "b0:1, b1:1", "b0:1, b1:1"]);
    });
}

/// Counts the peers that a rank arranges probes with.
struct Counting<'a>(&'a mut ThreadMailbox, BTreeSet<usize>);

impl Mailbox for Counting<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn patience(&self) -> Duration {
        self.0.patience()
    }

    fn post(&mut self, peer: usize, text: String) -> Result<()> {
        self.1.extend(text.contains("first_number").then_some(peer));
        self.0.post(peer, text)
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        self.0.take(peer, wait)
    }
}

#[test]
fn behind_switches_a_rank_probes_only_its_neighbours() {
    isolated(wired(LinkLayer::Infiniband, &["x y"; 6]), || {
        let probed = ThreadMailbox::run(6, TIMEOUT, |mailbox| {
            let (config, peers) = (devices_of(mailbox.rank()), others(6, mailbox));
            let mut counting = Counting(mailbox, BTreeSet::new());
            connect_to(&config, &mut counting, &peers).unwrap();
            counting.1.len()
        });
        assert_eq!(probed, [1, 2, 2, 2, 2, 1]);
    });
}

#[test]
fn a_lone_port_that_is_slow_to_answer_is_waited_for() {
    // Longer than the three rounds that ports with an alternative get.
    let late = |port: &mut fabbench_model::Port| port.delay = Duration::from_millis(2000);
    let host = wired(LinkLayer::Ethernet, &["x", "x"]).port(0, late).port(1, late);
    isolated(host, || {
        ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            connect::<RcTransport>(&devices_of(mailbox.rank()), mailbox).map(drop).unwrap()
        });
    });
}

#[test]
fn all_pairs_of_ports_that_reach_each_other_are_listed() {
    isolated(wired(LinkLayer::Infiniband, &["x y lost Storage", "y x gone Storage"]), || {
        let found = ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            let (config, peer) = (devices_of(mailbox.rank()), 1 - mailbox.rank());
            let pairs = reachable_ports(&config, mailbox, peer).unwrap();
            Vec::from_iter(pairs.iter().map(|(own, far)| format!("{}-{}", own.device, far.device)))
        });
        assert_eq!(found, [["a0-b1", "a1-b0", "a3-b3"], ["b1-a0", "b0-a1", "b3-a3"]]);
    });
}
