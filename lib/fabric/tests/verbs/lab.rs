//! The same suites on soft-RoCE and soft-iWARP. Each test boots a guest and runs itself there.

use crate::*;
use fabbench_lab::{Driver, Guests, Kernel};
use fabbench_testkit::require;

const STEP: &str = "FABBENCH_GUEST_STEP";

fn on_soft_roce(test: &str, kernel: Kernel) {
    match std::env::var(STEP).as_deref() {
        Ok("suites") => return suites(),
        Ok(_) => return little_locked_memory(),
        Err(_) => require!(Guests::available(), Guests::NEEDS),
    }
    let guest = Guests::single(kernel).unwrap();
    let program = std::env::current_exe().unwrap();
    let unprivileged = "prlimit --memlock=1048576 setpriv --reuid=65534";
    for (step, prefix) in [("suites", "sysctl vm.nr_hugepages=24 &&"), ("memlock", unprivileged)] {
        let command =
            format!("export {STEP}={step}; {prefix} {program:?} --ignored --exact lab::{test}");
        let output = guest.run("a", &command, Duration::from_secs(900)).unwrap();
        assert_says(output.checked().unwrap(), &["1 passed"]);
    }
}

fn suites() {
    let chosen =
        on_both_ends(&Config::default(), |rc: &mut RcTransport, _| rc.describe()).remove(0);
    assert_eq!(
        [&chosen.settings["posting"], &chosen.settings["software_device"]],
        ["ibv_wr", "true"]
    );
    assert_says(&chosen.settings["gid"], &["1 (", "RoCE v2"]);
    let like_iwarp = r#""rdma_cm": true, "credits": true, "queue_pairs": 2, "traffic_class": 8"#;
    for json in ["", like_iwarp, r#""huge_pages": true"#].iter().chain(&RC_OPTIONS) {
        rc_conforms(&config(json));
    }
    [""].iter().chain(&UD_OPTIONS).for_each(|json| ud_conforms(&config(json)));
    assert_says(refusal::<RcTransport>(r#""gid_index": 9"#), &["no GID at index 9", "RoCE v2"]);
}

fn little_locked_memory() {
    on_both_ends(&Config::default(), |rc: &mut RcTransport, _| {
        // The buffer, and a page for empty messages for each of the two ends in this process.
        let parts = ["needs 2105344 bytes", "allows 1048576", "limits.conf"];
        assert_says(rc.allocate(2 << 20).unwrap_err(), &parts);
    });
}

#[test]
#[ignore = "long: boots a guest"]
fn linux_6_1() {
    on_soft_roce("linux_6_1", Kernel::V6_1);
}

#[test]
#[ignore = "long: boots a guest"]
fn linux_6_12() {
    on_soft_roce("linux_6_12", Kernel::V6_12);
}

#[test]
#[ignore = "long: boots a guest"]
fn soft_iwarp() {
    if std::env::var_os(STEP).is_some() {
        let options = [r#""queue_pairs": 2, "send_depth": 3"#, r#""shared_receive_queue": true"#];
        [""].iter().chain(&options).for_each(|json| rc_conforms(&config(json)));
        return assert_says(refusal::<UdTransport>(""), &["iWARP, which has no UD"]);
    }
    require!(Guests::available(), Guests::NEEDS);
    let guest = Guests::builder(&[Kernel::V6_1]).driver(Driver::Siw).boot().unwrap();
    let program = std::env::current_exe().unwrap();
    let command = format!("{STEP}=suites {program:?} --ignored --exact lab::soft_iwarp");
    let output = guest.run("a", &command, Duration::from_secs(900)).unwrap();
    assert_says(output.checked().unwrap(), &["1 passed"]);
}
