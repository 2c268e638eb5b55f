//! The ssh route, with shell scripts in the place of ssh.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fabbench_testkit::require;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

/// A home, a temporary folder, and a launcher's binary that the "hosts" may lose.
struct Site(TempDir);

/// For a script whose hosts do not have the launcher's binary.
const BARE: &str = "rm -f \"$SITE/it's here\"";

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        site.folder("home", 0o755);
        site.folder("tmp", 0o1777);
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn folder(&self, name: &str, mode: u32) {
        fs::create_dir_all(self.path(name)).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    /// Each connection runs `script` with the host in `$1`, and then the remote command in a bare
    /// environment.
    fn command(&self, script: &str, arguments: &str) -> Command {
        let log_in = r#"exec env -i PATH="$PATH" HOME="$SITE/home" TMPDIR="$SITE/tmp" $OWN ${LOGIN:-sh} -c "$2""#;
        fs::write(self.path("ssh"), format!("{script}\n{log_in}\n")).unwrap();
        let _ = fs::hard_link(FIXTURE, self.path("it's here"));
        let mut command = launching(Command::new(self.path("it's here")), arguments);
        command.args(["--ssh", "sh ssh"]).env("SITE", self.0.path()).current_dir(self.0.path());
        command
    }

    fn run(&self, script: &str, arguments: &str) -> Ended {
        run(&mut self.command(script, arguments))
    }

    fn program_used(&self, script: &str) -> PathBuf {
        self.run(script, "--hosts a,b --say 1:program").replies()[0].into()
    }

    /// Gives the hosts a program that the bootstrap script will find first.
    fn shadow(&self, program: &str, body: &str) -> String {
        self.folder("bin", 0o755);
        fs::write(self.path("body"), format!("#!/bin/sh\n{body}\n")).unwrap();
        // A file that this process wrote could still be open in another test's child, and not run.
        let mut install = Command::new("install");
        assert!(
            install
                .arg(self.path("body"))
                .arg(self.path("bin").join(program))
                .status()
                .unwrap()
                .success()
        );
        format!("{BARE}; PATH=$SITE/bin:$PATH")
    }
}

#[test]
fn two_names_for_one_host_share_local_ranks() {
    let ended = Site::new().run("", "--hosts a,b,a");
    assert_eq!(ended.places(), ["a 0/3 local 0/3", "b 1/3 local 1/3", "a 2/3 local 2/3"]);
}

#[test]
fn a_binary_that_the_host_sees_is_used_in_place_despite_chatter() {
    let site = Site::new();
    let chatter =
        r"echo Welcome; head -c 100000 /dev/zero; printf '\377@fabbench no newline'; echo oops >&2";
    assert_eq!(site.program_used(chatter), site.path("it's here"));
    assert!(files_in(&site.path("home")).is_empty());
}

#[test]
fn every_login_shell_will_do() {
    let shells = ["/bin/bash", "/bin/tcsh", "/usr/bin/fish"];
    require!(shells.iter().all(|shell| Path::new(shell).exists()), "bash, tcsh and fish");
    for shell in shells {
        let site = Site::new();
        assert!(
            site.program_used(&format!("{BARE}; LOGIN={shell}")).starts_with(site.path("home"))
        );
    }
}

#[test]
fn a_missing_binary_is_copied_once_to_a_private_cache() {
    let site = Site::new();
    let copy = site.program_used(BARE);
    let cache = site.path("home/.cache/fabbench");
    assert_eq!(copy, cache.join(files_in(&cache).concat()).join("fabbench"));
    assert_eq!(fs::metadata(cache).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(fs::read(&copy).unwrap() == fs::read(FIXTURE).unwrap());
    assert_eq!(site.program_used(&site.shadow("mktemp", "exit 1")), copy);
}

#[test]
fn a_binary_at_the_same_path_is_judged_by_its_content() {
    let replace = |edit| {
        format!(
            "cp \"$SITE/it's here\" new; {edit}; touch -t 200101010101 new; mv new \"$SITE/it's here\""
        )
    };
    let site = Site::new();
    let same = site.run(&replace(":"), "--hosts a --say 0:program");
    assert_eq!(Path::new(same.replies()[0]), site.path("it's here"));
    let site = Site::new();
    let other =
        site.run(&replace("printf X | dd of=new conv=notrunc"), "--hosts a --say 0:program");
    assert!(Path::new(other.replies()[0]).starts_with(site.path("home")));
}

#[test]
fn a_cache_that_is_unusable_or_open_to_others_is_passed_over() {
    let spoilers: [fn(&Site); 3] = [
        |site| fs::write(site.path("home/.cache"), "not a folder").unwrap(),
        |site| site.folder("home/.cache/fabbench", 0o777),
        |site| site.folder("home/.cache", 0o777),
    ];
    for spoil in spoilers {
        let site = Site::new();
        spoil(&site);
        assert!(site.program_used(BARE).starts_with(site.path("tmp")));
        site.folder("tmp", 0o777);
        site.run(BARE, "--hosts a").assert_failed(3, &["a: failed", "private", "--remote-binary"]);
    }
}

#[test]
fn a_failed_copy_says_why_and_leaves_no_file() {
    let site = Site::new();
    let ended = site.run(&format!("{BARE}; trap '' XFSZ; ulimit -f 100"), "--hosts a");
    ended.assert_failed(3, &["copying the binary", "too large"]);
    eventually("the partial copy goes", || {
        files_in(&site.path("home/.cache/fabbench")).iter().all(|name| !name.starts_with("part"))
    });
}

#[test]
fn a_slow_copy_outlasts_the_timeout() {
    let site = Site::new();
    let pieces = fs::metadata(FIXTURE).unwrap().len().div_ceil(256 << 10);
    let slow = format!("sleep {}; PATH=${{PATH#*:}} exec dd \"$@\"", 5.0 / pieces as f64);
    assert_eq!(site.run(&site.shadow("dd", &slow), "--hosts a --timeout 4").places().len(), 2);
}

#[test]
fn a_binary_that_cannot_run_names_the_way_out() {
    let site = Site::new();
    let ended = site.run(&site.shadow("uname", "echo sparc64"), "--hosts a");
    ended.assert_failed(3, &["a: failed", "the host is sparc64", "--remote-binary"]);
    let script = site.shadow("old", "echo \"version GLIBC_2.34 not found\" >&2; exit 1");
    let ended = site.run(&script, "--hosts a --remote-binary old");
    ended.assert_failed(3, &["starting the agent", "GLIBC_2.34 not found", "--remote-binary"]);
    let ended = site.run(BARE, &format!("--hosts a --say 0:program --remote-binary '{FIXTURE}'"));
    assert_eq!(ended.replies(), [FIXTURE]);
}

#[test]
fn another_version_is_refused_before_any_rank_starts() {
    let ended =
        Site::new().run("[ $1 = a ] || { echo '@fabbench agent 0.0.1'; exec cat; }", "--hosts a,b");
    ended.assert_failed(
        3,
        &["b: failed while checking versions", "0.0.1", env!("CARGO_PKG_VERSION")],
    );
    assert_eq!(ended.out, "");
}

#[test]
fn only_fabric_settings_are_forwarded_and_a_hosts_own_win() {
    let orders = ["0:env FI_FIXTURE", "1:env FI_FIXTURE", "1:env I_MPI_FABRICS", "0:env SECRET"];
    let site = Site::new();
    let mut command = site.command("[ $1 = a ] || OWN=FI_FIXTURE=own", "--hosts a,b");
    command.args(orders.map(|order| format!("--say={order}")));
    command.envs([("FI_FIXTURE", "a 'b'"), ("I_MPI_FABRICS", "ofi"), ("SECRET", "x")]);
    assert_eq!(run(&mut command).replies(), ["a 'b'", "own", "ofi", "unset"]);
}

const REFUSING_B: &str = "[ $1 != b ] || { echo 'Permission denied (publickey).' >&2; exit 255; }";

#[test]
fn a_refused_login_is_reported_with_the_output_of_ssh() {
    let ended = Site::new().run(REFUSING_B, "--hosts a,b");
    ended.assert_failed(
        3,
        &["b: failed while connecting", "255: Permission denied", "`ssh b true`"],
    );
    run(&mut launch("--hosts a --ssh ./no-such-ssh"))
        .assert_failed(3, &["cannot run ./no-such-ssh"]);
}

#[test]
fn a_tolerant_job_goes_on_without_the_hosts_that_fail() {
    let site = Site::new();
    let ended = site.run(REFUSING_B, "--hosts a,b,c --tolerant --say 1:hello");
    assert_eq!(ended.lines("absent "), ["b"]);
    assert_eq!(ended.places(), ["a 0/2 local 0/2", "c 1/2 local 1/2"]);
    assert!(site.run(REFUSING_B, "--hosts b --tolerant").places().is_empty());
}

#[test]
fn a_login_that_only_chatters_times_out() {
    let ended = Site::new().run("while echo wait; do sleep 0.1; done", "--hosts a --timeout 0.5");
    ended.assert_failed(3, &["a: failed while connecting", "no progress for 500ms"]);
}

#[test]
fn logins_run_in_parallel_up_to_a_bound_and_can_be_interrupted() {
    let site = Site::new();
    let job = Running::start(&mut site.command(": >tmp/$$; exec sleep 60", "--hosts n[1-70]"));
    eventually("64 logins are under way", || files_in(&site.path("tmp")).len() >= 64);
    signal(job.pid(), Signal::INT);
    job.end().assert_failed(3, &["interrupted"]);
    let logins: Vec<_> =
        files_in(&site.path("tmp")).iter().map(|pid| pid.parse().unwrap()).collect();
    assert_eq!(logins.len(), 64);
    await_gone(&logins);
}
