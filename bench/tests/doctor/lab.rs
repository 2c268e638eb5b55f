//! Faults planted in real kernels, on soft-RoCE.

use crate::{FABBENCH, Report};
use fabbench_doctor::Status::{Pass, Warn};
use fabbench_lab::{Guests, Kernel};
use fabbench_testkit::require;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(300);

#[test]
fn healthy_guests_pass_and_memlock_mtu_and_gid_faults_are_named() {
    require!(Guests::available(), Guests::NEEDS);
    let guests = Guests::boot(&Kernel::ALL).unwrap();
    let on_b = |command: &str| drop(guests.run("b", command, DEADLINE).unwrap().checked().unwrap());
    // The checkout may lie in a home that is closed to the ordinary user below.
    let install = format!("install {FABBENCH} /tmp/fabbench");
    for host in guests.hosts() {
        guests.run(host, &install, DEADLINE).unwrap().checked().unwrap();
    }
    let doctor = |prefix: &str, arguments: &str| {
        let command =
            format!("{prefix} /tmp/fabbench doctor --format json --timeout 120s {arguments}");
        let output = guests.run("a", &command, DEADLINE).unwrap();
        Report::parse(output.code, &output.stdout, &output.stderr)
    };
    let both = || doctor("", "--hosts a,b");

    // Emulated, these take seconds to load in every run, and other tests cover them.
    let hide = "for library in /usr/lib/*/lib{fabric.so.1,psm2.so.2,psm_infinipath.so.1,ucp.so.0}; \
                do mount --bind /dev/null $library; done; true";
    for host in guests.hosts() {
        guests.run(host, hide, DEADLINE).unwrap();
    }

    let healthy = both();
    healthy.passes().has(Pass, "reach", &["MTU 4096"]);
    healthy.has(Warn, "odd-host", &["kernel is 6.12."]);
    assert!(
        healthy.checks.iter().all(|check| !check.is_finding() || check.id == "odd-host"),
        "{healthy:#?}"
    );

    let user = |bytes: u64| {
        format!("prlimit --memlock={bytes} setpriv --reuid=65534 --regid=65534 --clear-groups")
    };
    doctor(&user(64 << 20), "").passes().has(Pass, "loopback", &["rxe0"]);
    doctor(&user(65536), "").fails_only("memlock", &["allows 65536 bytes"]);

    // A shaper drops frames larger than its burst, as a switch with a small MTU does.
    on_b("tc qdisc add dev eth0 root tbf rate 1gbit burst 2000 limit 100000");
    both().fails_only("mtu", &["1 B arrives", "first size that fails is 4096 B"]);

    on_b("tc qdisc del dev eth0 root; ip link set eth0 mtu 1500; ip -4 address flush dev eth0");
    let mixed = both();
    mixed.has(Warn, "mtu", &["b: ", "1024 here, but 4096"]);
    mixed.has(Warn, "gid", &["b: ", "only link-local"]);
    mixed.has(Warn, "gid", &["match only as link-local"]);
    doctor("", "--gid-index 9").fails_only("gid", &["index 9", "192.0.2.1"]);
}
