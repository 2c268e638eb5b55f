//! Real verbs: soft-RoCE between two kernels.

use crate::support::{DEADLINE, FABBENCH};
use crate::{alone, assert_blames};
use fabbench_lab::{Guests, Kernel};
use fabbench_results::Run;
use fabbench_testkit::require;

#[test]
fn acceptance_runs_over_rc() {
    require!(Guests::available(), Guests::NEEDS);
    let (_alone, guests) = (alone(), Guests::boot(&Kernel::ALL).unwrap());
    // The two directions run through different kernels, on whatever CPU is left.
    std::fs::write(guests.out().join("spec.toml"), "max_percent_below_peers = 95").unwrap();
    let command = format!(
        "{FABBENCH} accept --hosts a,b --spec spec.toml --out run --format json --timeout 60s"
    );
    let output = guests.run("a", &command, DEADLINE).unwrap();
    assert_blames(&output, 0, &[]);
    assert!(
        output.stdout.contains("emulated") && output.stdout.contains("no line rate"),
        "{output}"
    );
    let rows = Run::open(&guests.out().join("run")).unwrap().rows;
    assert!(rows.len() >= 6 && rows.iter().all(|row| row.transport == "rc"), "{rows:?}");
}

/// Networks in which names and addresses mislead. Each script runs on every guest, with its number in `$n`.
mod wiring {
    use super::*;
    use fabbench_lab::{Driver, Output};

    const BRIEF: &str = "--test latency --sizes 8 --iters 4 --rounds 1";

    fn wired(hosts: usize, driver: Driver, script: &str) -> Guests {
        let guests = Guests::builder(&vec![Kernel::V6_1; hosts]).driver(driver).boot().unwrap();
        // Emulated, these libraries take seconds to load in every run, and other tests cover them.
        let common = "for library in /usr/lib/*/lib{fabric.so.1,psm2.so.2,psm_infinipath.so.1,ucp.so.0}
            do mount --bind /dev/null $library || true; done
            ip route add default via 198.51.100.254 dev eth1
            add_port() { ip link add $1 link eth0 up type macvlan mode bridge; rdma link add $2 type rxe netdev $1; ip addr add $3 dev $1; }";
        for (n, host) in (1..).zip(guests.hosts()) {
            let script = format!("set -e; n={n}\n{common}\n{script}");
            guests.run(host, &script, DEADLINE).unwrap().checked().unwrap();
        }
        // Emulated links run at whatever pace the machine leaves them.
        std::fs::write(guests.out().join("spec.toml"), "max_percent_below_peers = 100").unwrap();
        guests
    }

    #[track_caller]
    fn expect(guests: &Guests, arguments: &str, code: i32, phrases: &[&str]) -> Output {
        let hosts = guests.hosts().join(",");
        let command = format!("{FABBENCH} {arguments} --hosts {hosts} --timeout 40s");
        let output = guests.run("a", &command, DEADLINE).unwrap();
        println!("{arguments}: {output}");
        let text = output.to_string();
        assert!(
            output.code == code && phrases.iter().all(|phrase| text.contains(phrase)),
            "{text}"
        );
        output
    }

    /// The untagged addresses lead nowhere, and a VLAN is routed.
    const ROUTED_VLAN: &str = "sysctl -qw net.ipv4.conf.eth0.arp_ignore=2
        ip addr del 192.0.2.$n/24 dev eth0; ip addr add 10.8.$n.1/24 dev eth0
        ip link add eth0.100 link eth0 up type vlan id 100; ip addr add 10.100.$n.1/24 dev eth0.100
        ip route add 10.100.0.0/16 dev eth0.100";
    const WITHOUT_RXE0: &str =
        "sysctl -qw net.ipv4.conf.all.arp_ignore=2; rdma link del rxe0; ip -4 addr flush dev eth0";

    #[test]
    #[ignore = "long: guests"]
    fn a_routed_vlan_is_found_on_roce() {
        require!(Guests::available(), Guests::NEEDS);
        let (_alone, guests) = (alone(), wired(2, Driver::Rxe, ROUTED_VLAN));
        expect(&guests, &format!("p2p {BRIEF}"), 0, &["(10.100.1.1, RoCE v2) best matches"]);
    }

    #[test]
    #[ignore = "long: guests"]
    fn a_routed_address_is_found_on_iwarp() {
        require!(Guests::available(), Guests::NEEDS);
        let script = "ip addr del 192.0.2.$n/24 dev eth0
            ip addr add 10.8.$n.1/24 dev eth0; ip addr add 10.100.$n.1/24 dev eth0
            ip route add unreachable 10.8.0.0/16; ip route add 10.100.0.0/16 dev eth0";
        let (_alone, guests) = (alone(), wired(2, Driver::Siw, script));
        expect(&guests, &format!("p2p {BRIEF}"), 0, &["did not arrive on siw0:1 (10.8.1.1)"]);
    }

    #[test]
    #[ignore = "long: guests"]
    fn two_ports_in_one_subnet_are_named_as_the_cause() {
        require!(Guests::available(), Guests::NEEDS);
        // Both interfaces answer ARP for both addresses. Here the wrong one always wins that race.
        let script = "add_port m1 rxe1 192.0.2.1$n/24; sysctl -qw net.ipv4.conf.m1.arp_ignore=8";
        let (_alone, guests) = (alone(), wired(2, Driver::Rxe, script));
        let cause = ["subnet 192.0.2.0/24", "arp_ignore"];
        expect(&guests, &format!("p2p {BRIEF} --device rxe1"), 3, &cause);
        expect(&guests, "doctor --transport rc", 1, &cause);
    }

    #[test]
    #[ignore = "long: guests"]
    fn rails_with_crossed_names_are_accepted() {
        require!(Guests::available(), Guests::NEEDS);
        let ports = "for p in 0 1; do add_port p$p rxe$p 10.0.$(((p + n) % 2)).$n/24; done";
        let (_alone, guests) =
            (alone(), wired(2, Driver::Rxe, &format!("{WITHOUT_RXE0}\n{ports}")));
        expect(&guests, &format!("p2p {BRIEF}"), 0, &["rxe0:1", "rxe1:1"]);
        expect(&guests, "accept --spec spec.toml", 0, &["PASS: 2 hosts, 2 links"]);
    }

    #[test]
    #[ignore = "long: guests"]
    fn every_command_runs_on_a_ring_without_a_switch() {
        require!(Guests::available(), Guests::NEEDS);
        let ports =
            "add_port p0 rxe0 10.0.$n.1/24; add_port p1 rxe1 10.0.$(((n + 1) % 3 + 1)).2/24";
        let (_alone, guests) =
            (alone(), wired(3, Driver::Rxe, &format!("{WITHOUT_RXE0}\n{ports}")));
        expect(&guests, &format!("p2p {BRIEF}"), 0, &[]);
        let coll = "coll --test allreduce,alltoall --sizes 8,4K --iters 4 --rounds 1";
        expect(&guests, coll, 0, &["need different ports"]);
        expect(&guests, &format!("{coll} --rdma-cm"), 0, &["need different ports"]);
        expect(&guests, "doctor --transport rc", 0, &["no switch"]);
        expect(&guests, "accept --spec spec.toml", 0, &["PASS: 3 hosts, 3 links"]);
    }
}
