use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use fabbench_lab::{Guests, Kernel};
use fabbench_testkit::require;

use crate::DEADLINE;

static PAIR: LazyLock<Guests> = LazyLock::new(|| Guests::boot(&Kernel::ALL).unwrap());

fn stdout(guests: &Guests, host: &str, command: &str) -> String {
    guests.run(host, command, DEADLINE).unwrap().checked().unwrap()
}

fn ping_pong(guests: &Guests, server: &str, client: &str) {
    let program = "ibv_rc_pingpong -d rxe0 -g 1 -n 10 -c";
    let serving = guests.spawn(server, program).unwrap();
    let listening = "until ss -ltn | grep -q :18515; do sleep 0.1; done";
    stdout(guests, server, listening);
    assert!(stdout(guests, client, &format!("{program} {server}")).contains("10 iters in"));
    serving.wait(DEADLINE).unwrap().checked().unwrap();
}

#[test]
fn rc_works_between_kernels() {
    require!(Guests::available(), Guests::NEEDS);
    let kernels = stdout(&PAIR, "a", "uname -r; ssh b uname -r");
    assert!(kernels.starts_with("6.1.") && kernels.contains("\n6.12."), "{kernels}");
    ping_pong(&PAIR, "b", "a");
}

#[test]
fn streams_and_status_come_back() {
    require!(Guests::available(), Guests::NEEDS);
    let output = PAIR.run("b", "hostname; echo oh >&2; exit 7", DEADLINE).unwrap();
    assert_eq!((output.code, &*output.stdout, &*output.stderr), (7, "b\n", "oh\n"));
}

#[test]
fn a_job_can_be_interrupted_and_has_a_deadline() {
    require!(Guests::available(), Guests::NEEDS);
    let job = PAIR.spawn("a", "touch /tmp/started; exec sleep 600").unwrap();
    stdout(&PAIR, "a", "until [ -e /tmp/started ]; do sleep 0.1; done");
    job.signal("INT").unwrap();
    assert_eq!(job.wait(DEADLINE).unwrap().code, 130);
    let late = PAIR.run("a", "sleep 600", Duration::from_millis(200)).unwrap_err();
    assert!(late.to_string().contains("did not end on guest a"), "{late}");
}

#[test]
fn guests_see_a_rebuilt_file_and_write_only_their_own() {
    require!(Guests::available(), Guests::NEEDS);
    let build = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = build.path().join("program");
    for text in ["first", "the second"] {
        fs::write(&file, text).unwrap();
        for host in PAIR.hosts() {
            assert_eq!(stdout(&PAIR, host, &format!("cat {file:?}")), text);
        }
    }
    assert!(!PAIR.run("a", &format!("rm {file:?}"), DEADLINE).unwrap().success());
    let result = PAIR.out().join("result");
    stdout(&PAIR, "b", &format!("touch /tmp/mine ~/mine && echo 42 >{result:?}"));
    assert_eq!(fs::read_to_string(result).unwrap(), "42\n");
}

#[test]
#[ignore = "long: boots a guest of its own"]
fn a_single_guest_talks_to_itself_and_reports_its_death() {
    require!(Guests::available(), Guests::NEEDS);
    let guest = Guests::single(Kernel::V6_12).unwrap();
    assert_eq!(stdout(&guest, "a", "nproc"), "2\n");
    ping_pong(&guest, "a", "a");
    let crash = guest.run("a", "echo c >/proc/sysrq-trigger", DEADLINE).unwrap_err();
    assert!(crash.to_string().contains("Kernel panic"), "{crash}");
}

#[test]
#[ignore = "long: boots three guests"]
fn later_guests_reach_each_other() {
    require!(Guests::available(), Guests::NEEDS);
    ping_pong(&Guests::boot(&[Kernel::V6_1; 3]).unwrap(), "b", "c");
}
