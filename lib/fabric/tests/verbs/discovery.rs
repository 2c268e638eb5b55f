//! Ranks find the ports that reach each other, however the hosts are wired.
//!
//! One made-up host holds the devices of all: rank 0 may use `a*`, rank 1 `b*`, and so on.

use crate::*;
use fabbench_fabric::verbs::reachable_ports;
use fabbench_fabric::{Burst, Description, Messaging, barrier};
use fabbench_model::{Device, Host, LinkLayer, Speed, isolated};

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

fn own_devices(mailbox: &ThreadMailbox) -> Config {
    config(&format!(r#""device": "{}*""#, ('a'..).nth(mailbox.rank()).unwrap()))
}

/// Connects every rank to every other, and passes a message over each link.
fn connect_all(ranks: usize) -> Vec<Result<Description, String>> {
    let run = |mailbox: &mut ThreadMailbox| {
        let peers = Vec::from_iter((0..ranks).filter(|&peer| peer != mailbox.rank()));
        let mut rc = RcTransport::connect(&own_devices(mailbox), mailbox, &peers)?;
        let (outgoing, incoming) = (rc.allocate(8)?.lend(), rc.allocate(8)?.lend());
        for link in 0..peers.len() {
            rc.recv(link, &incoming, Burst::of(8))?;
        }
        barrier(mailbox, &peers)?;
        for link in 0..peers.len() {
            let sent = rc.send(link, &outgoing, Burst::of(8))?;
            rc.wait_sent(sent, deadline())?;
        }
        barrier(mailbox, &peers).map(|()| rc.describe())
    };
    ThreadMailbox::run(ranks, TIMEOUT, |mailbox| run(mailbox).map_err(|error| error.to_string()))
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
fn a_ring_without_a_switch_is_named() {
    isolated(wired(LinkLayer::Infiniband, &["ab ca", "bc ab", "ca bc"]), || {
        let words = ["rank 0 is reached through b1:1", "rank 2 is reached through b0:1", "switch"];
        assert_says(connect_all(3).remove(1).unwrap_err(), &words);
    });
}

#[test]
fn all_pairs_of_ports_that_reach_each_other_are_listed() {
    isolated(wired(LinkLayer::Infiniband, &["x y lost Storage", "y x gone Storage"]), || {
        let found = ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            let (config, peer) = (own_devices(mailbox), 1 - mailbox.rank());
            let pairs = reachable_ports(&config, mailbox, peer).unwrap();
            Vec::from_iter(pairs.iter().map(|(own, far)| format!("{}-{}", own.device, far.device)))
        });
        assert_eq!(found, [["a0-b1", "a1-b0", "a3-b3"], ["b1-a0", "b0-a1", "b3-a3"]]);
    });
}
