//! `cargo xtask test`.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use fabbench_lab::workspace_root;

use crate::shell::{cargo, succeed};
use crate::summary::Summary;
use crate::{lints, package, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the long tests: soaks, repeated trials, large simulations, fuzzing and packaging
    #[arg(long)]
    long: bool,
    /// Run only the tests whose names contain this, and none of the other checks
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // The build needs only Rust, so it uses the CPU that installing and linting leave idle.
    let mut build = cargo_test("--no-run", args);
    let mut build = build.arg("--quiet").spawn().context("cannot start cargo")?;
    if let Err(error) = setup::run(args.long) {
        build.kill()?;
        build.wait()?;
        return Err(error);
    }
    let mut summary = Summary::default();
    if !args.long && args.filter.is_none() {
        for (name, mut check) in lints::all()? {
            eprintln!("== {name}");
            if let Err(error) = succeed(&mut check) {
                eprintln!("{error:#}");
                summary.fail(name);
            }
        }
    }
    eprintln!("== tests");
    if !build.wait()?.success() {
        summary.fail("building the tests");
    } else {
        run_tests(test_programs(args), &mut summary)?;
        if !args.long {
            // Apart, because under a runner all doctests would share one process.
            run_tests(cargo_test("--doc", args), &mut summary)?;
        }
    }
    if args.long && args.filter.is_none() {
        eprintln!("== packaging");
        if let Err(error) = package::run(&package::Args { all: true }) {
            summary.fail(&format!("packaging: {error:#}"));
        }
    }
    println!("\n{summary}");
    Ok(ExitCode::from(u8::from(summary.failed() > 0)))
}

fn cargo_test(selection: &str, args: &Args) -> Command {
    // Optimised, since debug builds are too slow under emulation. The overflow checks get a
    // folder of their own, so that nobody measures with them by mistake.
    let mut test = cargo("test --workspace --release --no-fail-fast --color=never");
    test.env("CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS", "true");
    if !args.long {
        // These tests time nothing, and this shortens their build.
        test.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "2").env("CARGO_PROFILE_RELEASE_LTO", "off");
    }
    test.env("CARGO_TARGET_DIR", workspace_root().join("target/checked"));
    test.arg(selection).args(&args.filter);
    test
}

/// Cargo runs one test program at a time, so the guests of different programs never compete.
fn test_programs(args: &Args) -> Command {
    let mut tests = cargo_test("--tests", args);
    let limit = if args.long { "3h" } else { "20m" };
    let runner = format!("timeout --foreground --verbose --kill-after=10 {limit}");
    tests.args(["--config", &format!("target.'cfg(unix)'.runner='{runner}'")]);
    if args.long {
        // One at a time: they load the machine, and some of them measure.
        tests.args(["--", "--ignored", "--test-threads=1"]);
    }
    tests
}

fn run_tests(mut tests: Command, summary: &mut Summary) -> Result<()> {
    let (output, writer) = io::pipe()?;
    tests.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut cargo = tests.spawn().context("cannot start cargo")?;
    // Our copies of the pipe's writing end would keep it open.
    drop(tests);
    let failed_before = summary.failed();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        summary.read(&line);
    }
    if !cargo.wait()?.success() && summary.failed() == failed_before {
        summary.fail("cargo test");
    }
    Ok(())
}
