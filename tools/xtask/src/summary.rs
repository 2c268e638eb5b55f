//! Counts results in the output of `cargo test`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Default)]
pub struct Summary {
    passed: usize,
    failed: usize,
    /// What failed: tests, test programs and checks.
    failures: Vec<String>,
    /// How many tests were skipped for want of each thing.
    needs: BTreeMap<String, usize>,
    /// The running program's skipped tests, which its own summary will call passed.
    skipping: BTreeSet<String>,
    /// Whether the latest program's summary counted a failure; a crash prints no summary.
    failure_counted: bool,
}

impl Summary {
    pub fn read(&mut self, line: &str) {
        // With one test thread, the harness has already begun the line.
        let skip = line.split_once("SKIPPED ").and_then(|(_, rest)| rest.split_once(": needs "));
        if let Some((test, need)) = skip {
            if self.skipping.insert(test.to_owned()) {
                *self.needs.entry(need.to_owned()).or_default() += 1;
            }
        } else if let Some(summary) = line.strip_prefix("test result: ") {
            self.passed += count(summary, " passed").saturating_sub(self.skipping.len());
            self.failed += count(summary, " failed");
            self.failure_counted = count(summary, " failed") > 0;
            self.skipping.clear();
        } else if let Some(test) =
            line.strip_prefix("---- ").and_then(|it| it.strip_suffix(" stdout ----"))
        {
            self.failures.push(test.to_owned());
        } else if let Some((_, rerun)) = line.split_once("error: test failed, to rerun pass ") {
            if !std::mem::take(&mut self.failure_counted) {
                self.fail(&format!("the test program {rerun} crashed or hung"));
            }
            self.skipping.clear();
        }
    }

    /// Counts a failure that no test reported.
    pub fn fail(&mut self, what: &str) {
        self.failed += 1;
        self.failures.push(what.to_owned());
    }

    pub fn failed(&self) -> usize {
        self.failed
    }
}

/// The number before `label` in a summary like `ok. 3 passed; 0 failed; 1 ignored`.
fn count(summary: &str, label: &str) -> usize {
    let number = |(before, _): (&str, _)| before.rsplit(' ').next()?.parse().ok();
    summary.split_once(label).and_then(number).unwrap_or(0)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (need, tests) in &self.needs {
            writeln!(f, "Skipped {tests} that need {need}")?;
        }
        for failure in &self.failures {
            writeln!(f, "Failed: {failure}")?;
        }
        let skipped: usize = self.needs.values().sum();
        write!(f, "{} passed, {} failed, {skipped} skipped", self.passed, self.failed)
    }
}

#[cfg(test)]
mod tests {
    fn summary(output: &str) -> String {
        let mut summary = super::Summary::default();
        output.lines().for_each(|line| summary.read(line.trim_start()));
        summary.to_string()
    }

    #[test]
    fn a_skipped_test_is_counted_once_and_not_as_passed() {
        let output = "SKIPPED boots: needs QEMU
            SKIPPED boots: needs root
            test result: ok. 12 passed; 0 failed; 1 ignored
            test boots ... SKIPPED boots: needs QEMU
            test result: ok. 1 passed; 0 failed; 0 ignored";
        assert_eq!(summary(output), "Skipped 2 that need QEMU\n11 passed, 0 failed, 2 skipped");
    }

    #[test]
    fn failures_and_crashes_are_counted_and_named() {
        let output = "---- adds stdout ----
            test result: FAILED. 2 passed; 1 failed; 0 ignored
            error: test failed, to rerun pass `-p one --lib`
            test aborts ... error: test failed, to rerun pass `-p two --lib`";
        assert_eq!(
            summary(output),
            "Failed: adds\nFailed: the test program `-p two --lib` crashed or hung\n\
             2 passed, 2 failed, 0 skipped"
        );
    }
}
