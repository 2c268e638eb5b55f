//! Runs the calling test again as several processes, since libpsm2 allows one rank in each.

use fabbench_fabric::psm2::Environment;
use fabbench_fabric::{Mailbox, Result};
use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A mailbox whose messages are files in a folder.
pub struct Rank {
    number: usize,
    pub count: usize,
    folder: PathBuf,
    /// How many messages have gone from one rank to another.
    counts: HashMap<(usize, usize), usize>,
}

impl Rank {
    fn next_file(&mut self, from: usize, to: usize) -> (PathBuf, &mut usize) {
        let count = self.counts.entry((from, to)).or_default();
        (self.folder.join(format!("{from}-{to}-{count}")), count)
    }
}

impl Mailbox for Rank {
    fn rank(&self) -> usize {
        self.number
    }

    fn patience(&self) -> Duration {
        TIMEOUT
    }

    fn post(&mut self, peer: usize, message: String) -> Result<()> {
        let (path, count) = self.next_file(self.number, peer);
        *count += 1;
        fs::write(path.with_extension("draft"), message).unwrap();
        fs::rename(path.with_extension("draft"), path).unwrap();
        Ok(())
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        let deadline = Instant::now() + wait;
        assert!(!self.folder.join("failed").exists(), "another rank has failed");
        let (path, count) = self.next_file(peer, self.number);
        while !path.exists() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        Ok(fs::read_to_string(path).ok().inspect(|_| *count += 1))
    }
}

/// In a rank's process, runs `work`. In the test's own, has `shell` run a script that starts the
/// ranks and return what it printed.
pub fn in_processes(
    count: usize,
    environment: impl Fn(usize, usize) -> Environment,
    shell: impl FnOnce(&str) -> String,
    work: impl FnOnce(&mut Rank),
) {
    if let (Ok(number), Some(folder)) = (env::var("TEST_RANK"), env::var_os("TEST_MAIL")) {
        let (number, folder) = (number.parse().unwrap(), folder.into());
        return work(&mut Rank { number, count, folder, counts: HashMap::new() });
    }
    let (program, test) = (env::current_exe().unwrap(), thread::current());
    let mut script = String::from("exec 2>&1; export TEST_MAIL=$(mktemp -d)\n");
    for rank in 0..count {
        for (name, value) in environment(rank, count) {
            script += &format!("{name}={value} ");
        }
        let (limit, test) = (3 * TIMEOUT.as_secs(), test.name().unwrap());
        script += &format!(
            "TEST_RANK={rank} timeout -s KILL {limit} {program:?} --include-ignored --exact {test} \
             >\"$TEST_MAIL/log{rank}\" 2>&1 && echo rank ended well || touch \"$TEST_MAIL/failed\" &\n"
        );
    }
    let output = shell(&(script + "wait; cat \"$TEST_MAIL\"/log*; rm -r \"$TEST_MAIL\""));
    for sign in ["1 passed", "rank ended well"] {
        assert_eq!(output.matches(sign).count(), count, "{output}");
    }
}

/// Runs a script on this machine, under `wrapper`.
pub fn under(wrapper: &str, script: &str) -> String {
    let output = Command::new(wrapper).args(["bash", "-c", script]).output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}
