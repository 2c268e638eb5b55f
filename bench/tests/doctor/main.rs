//! `fabbench doctor` as users run it. The checks themselves are tested in `fabbench-doctor`.

#[path = "../support/wiring.rs"]
pub mod cabling;
mod command;
mod gpu;
mod lab;
mod libraries;
mod model;
#[path = "../support/mod.rs"]
pub mod support;
mod wiring;

use fabbench_doctor::{Check, Status};
use std::process::Command;
use support::{FABBENCH, fabbench};

fn doctor() -> Command {
    // A long timeout, so that a loaded machine fails no probe.
    fabbench("doctor --format json --timeout 60s")
}

#[derive(Debug)]
struct Report {
    code: i32,
    checks: Vec<Check>,
}

impl Report {
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        Self::parse(output.status.code().unwrap(), &stdout, &stderr)
    }

    #[track_caller]
    fn parse(code: i32, stdout: &str, stderr: &str) -> Self {
        let json: serde_json::Value = serde_json::from_str(stdout).expect(stderr);
        Self { code, checks: serde_json::from_value(json["checks"].clone()).unwrap() }
    }

    /// Asserts that a check has this status and these words, and returns it.
    #[track_caller]
    fn has(&self, status: Status, id: &str, words: &[&str]) -> &Check {
        let says = |check: &&Check| words.iter().all(|word| check.to_string().contains(word));
        let found =
            self.checks.iter().filter(says).find(|check| check.status == status && check.id == id);
        found.unwrap_or_else(|| panic!("no {status:?} of {id} with {words:?} in {self:#?}"))
    }

    /// Asserts that this is the only failure.
    #[track_caller]
    fn fails_only(&self, id: &str, words: &[&str]) -> &Check {
        let failures = self.checks.iter().filter(|check| check.status == Status::Fail);
        assert_eq!((self.code, failures.count()), (1, 1), "{self:#?}");
        self.has(Status::Fail, id, words)
    }

    #[track_caller]
    fn passes(&self) -> &Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }
}
