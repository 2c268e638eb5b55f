//! perftest, on the adapter model's timed link. Both tools run on the real libmlx5, and no data moves.

use super::figures;
use crate::comparison::Comparison;
use crate::runner::{Runner, output, serve_and_run, shell};
use crate::verdict::Target::{EverySize, Mean};
use crate::verdict::{FABBENCH, Goal};
use anyhow::Result;
use fabbench_model::{Fabric, Host};
use std::fmt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const PERFTEST: &str = "perftest";
const SMALL: u64 = 4096;
const SHORT: Link = Link { gigabits: 100, micros: 1 };
const USUAL: Link = Link { gigabits: 400, micros: 3 };
const LONG: Link = Link { gigabits: 800, micros: 500 };

/// Requests a call, and requests in flight. perftest refuses more than 15,000 in flight.
const TUNINGS: [(u64, u64); 2] = [(32, 1024), (64, 14_976)];
const DEFAULT_DEPTH: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
struct Link {
    gigabits: u64,
    /// The delay each way.
    micros: u64,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} Gb/s and {} us", self.gigabits, self.micros)
    }
}

impl Link {
    /// Gives `work` a way to make shell commands that share one port on this link.
    fn run(self, work: impl FnOnce(&dyn Fn(&str) -> Command) -> Result<String>) -> Result<String> {
        self.run_on(Host::without_data, work)
    }

    fn run_on(
        self,
        adjust: fn(Host) -> Host,
        work: impl FnOnce(&dyn Fn(&str) -> Command) -> Result<String>,
    ) -> Result<String> {
        let mut fabric = Fabric::new_in(Path::new("/dev/shm"));
        let host = Host::new("a").timed(self.gigabits, Duration::from_micros(self.micros));
        let node = fabric.add(adjust(host));
        work(&|line| {
            let mut command = shell(line);
            command.envs(node.env());
            command
        })
    }

    /// Enough messages for about 30 ms and 100 round trips, in a multiple of every batch.
    fn messages(self, size: u64, in_flight: u64) -> u64 {
        const FASTEST_PER_MICRO: f64 = 30.0;
        let round_trip = 2.0 * self.micros as f64;
        let by_rate = self.gigabits as f64 * 125.0 / size as f64;
        let per_micro = by_rate.min(in_flight as f64 / round_trip).min(FASTEST_PER_MICRO);
        ((per_micro * f64::max(30e3, 100.0 * round_trip)) as u64).next_multiple_of(64)
    }
}

/// One bandwidth test, as each tool names it.
pub struct Test {
    name: &'static str,
    ours: &'static str,
    theirs: &'static str,
}

pub const SEND: Test = Test { name: "send", ours: "rc --test bw", theirs: "ib_send_bw" };
pub const WRITE: Test =
    Test { name: "write", ours: "rc --test bw --op write", theirs: "ib_write_bw" };
const READ: Test = Test { name: "read", ours: "rc --test bw --op read", theirs: "ib_read_bw" };
const BOTH_WAYS: Test =
    Test { name: "two-way send", ours: "rc --test bibw", theirs: "ib_send_bw -b" };
const DATAGRAM: Test = Test { name: "ud", ours: "ud --test bw", theirs: "ib_send_bw -c UD" };

impl<'a> Comparison<'a> {
    /// The arguments start with the transport's name.
    fn add_fabbench(&mut self, runner: &'a Runner, link: Link, measure: &str, arguments: &str) {
        let (measure, line) = (
            measure.to_owned(),
            runner.fabbench(&format!("p2p --verify off --transport {arguments}")),
        );
        self.add(FABBENCH, move || {
            figures(&measure, &runner.rows(&link.run(|shell| output(&mut shell(&line)))?)?)
        });
    }

    fn add_perftest(
        &mut self,
        runner: &'a Runner,
        link: Link,
        measure: &str,
        tool: &str,
        line: String,
    ) {
        let measure = measure.to_owned();
        self.add(tool, move || {
            let (server, client) =
                (format!("taskset -c 1 {line} -F"), format!("taskset -c 0 {line} -F 127.0.0.1"));
            let printed =
                link.run(|shell| serve_and_run(&mut shell(&server), &mut shell(&client)))?;
            figures(&measure, &runner.rows(&printed)?)
        });
    }

    /// Adds fabbench with its defaults, and perftest with each tuning. On the usual link, perftest
    /// also runs with its defaults.
    fn add_bandwidth(&mut self, runner: &'a Runner, test: &Test, link: Link, sizes: &[u64]) {
        let Test { name, ours, theirs } = test;
        let measure = format!("{name} on {link} MB/s");
        let list = Vec::from_iter(sizes.iter().map(u64::to_string)).join(",");
        self.add_fabbench(runner, link, &measure, &format!("{ours} --sizes {list}"));
        for &size in sizes {
            let line = |depth: u64| {
                let in_flight = if *theirs == READ.theirs { 16 } else { depth };
                format!("{theirs} -N -s {size} -n {}", link.messages(size, in_flight))
            };
            // Any tuning fills the link with large messages.
            for (batch, depth) in &TUNINGS[..if size > SMALL { 1 } else { TUNINGS.len() }] {
                let mut tuning = format!("-l {batch} -Q {batch} -t {depth}");
                if theirs.starts_with(SEND.theirs) {
                    tuning += &format!(" -r {} --recv_post_list {batch}", (2 * depth).min(16_384));
                }
                let tuned = format!("env MLX5_SINGLE_THREADED=1 {} {tuning}", line(*depth));
                self.add_perftest(runner, link, &measure, &format!("{PERFTEST} {tuning}"), tuned);
            }
            if link == USUAL && size <= SMALL {
                self.add_perftest(runner, link, &measure, PERFTEST, line(DEFAULT_DEPTH));
            }
        }
        let title = format!("Modelled link of {link}, {name} bandwidth");
        self.goals.push(Goal::new(
            format!("{title}, against the best tuned perftest"),
            &measure,
            EverySize(0.97),
        ));
        if link == USUAL {
            // The others have no target but to be no slower.
            let target =
                if [SEND.name, WRITE.name].contains(name) { Mean(3.0) } else { EverySize(0.97) };
            let title = format!("{title} to 4 KiB, against default perftest");
            self.goals.push(Goal::new(title, measure, target).at(0..=SMALL).against(PERFTEST));
        }
    }
}

pub fn bandwidth<'a>(runner: &'a Runner, test: &Test) -> Comparison<'a> {
    let mut comparison = Comparison::default();
    for link in [SHORT, USUAL, LONG] {
        comparison.add_bandwidth(runner, test, link, &[64, 512, SMALL, 1 << 20]);
    }
    comparison
}

pub fn other_bandwidths(runner: &Runner) -> Comparison<'_> {
    let mut comparison = Comparison::default();
    for test in [READ, BOTH_WAYS, DATAGRAM] {
        comparison.add_bandwidth(runner, &test, USUAL, &[64, SMALL]);
    }
    comparison
}

/// The shortest delay shows most of what a tool adds.
pub fn latency(runner: &Runner) -> Comparison<'_> {
    let (mut comparison, link) = (Comparison::on_this_host(), Link { gigabits: 400, micros: 1 });
    for operation in ["send", "write", "read"] {
        let measure = format!("{operation} median us");
        comparison.add_fabbench(
            runner,
            link,
            &measure,
            &format!("rc --test latency --op {operation} --sizes 8"),
        );
        comparison.add_perftest(
            runner,
            link,
            &measure,
            PERFTEST,
            format!("ib_{operation}_lat -s 8 -n 20000"),
        );
        let title =
            format!("Modelled link of {link}, median 8 B latency against `ib_{operation}_lat`");
        comparison.goals.push(Goal::new(title, measure, EverySize(1.0 / 1.02)));
    }
    comparison
}

/// Here data moves, since credits travel in it.
pub fn allreduce(runner: &Runner) -> Comparison<'_> {
    let mut comparison = Comparison::on_this_host();
    for link in [USUAL, Link { micros: 30, ..USUAL }] {
        let measure = format!("allreduce at {} us each way median us", link.micros);
        for (tool, test) in [(FABBENCH, "coll --test allreduce"), ("latency", "p2p --test latency")]
        {
            let line =
                runner.fabbench(&format!("{test} --transport rc --sizes 8:1K --duration 20ms"));
            let measure = measure.clone();
            comparison.add(tool, move || {
                let printed = link.run_on(|host| host, |shell| output(&mut shell(&line)))?;
                figures(&measure, &runner.rows(&printed)?)
            });
        }
        let title = format!("Modelled link of {link}, `allreduce` to 1 KiB against `latency`");
        comparison.goals.push(Goal::new(title, measure, EverySize(1.0 / 1.3)));
    }
    comparison
}
