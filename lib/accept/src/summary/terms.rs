//! Holds a run of `p2p` to those terms of a spec that concern single links.

use std::collections::BTreeSet;

use fabbench_results::compare::Outcome;
use fabbench_results::text::{count, join};

use super::{Ends, Figure, LARGE, Ports, Summary, Test, bytes};
use crate::line_rate::LEAST_PERCENT;
use crate::{Metric, Spec};

/// The spec's latencies are for 8 B, and messages up to this size take hardly longer.
const SMALL: u64 = 64;
const MOST_LINES: usize = 8;
const ONE_WAY: &str = "a stream in one direction, such as --test bw";
const PING_PONG: &str = "a ping-pong, such as --test latency";

#[derive(Default)]
struct Findings {
    /// How many limits were compared with a figure or a fact.
    checks: usize,
    failures: Vec<String>,
    /// What was measured, but could not be judged.
    problems: Vec<String>,
    /// The keys for which a test was run.
    covered: BTreeSet<&'static str>,
}

impl Summary {
    pub(super) fn judge(&self, ports: &Ports, spec: &Spec) -> (Outcome, Vec<String>) {
        let mut findings = Findings::default();
        for (host, port) in ports {
            let (terms, end) = (spec.terms_of(port), join([host, &port.name()], " "));
            findings.checks +=
                usize::from(terms.rate_gbps.is_some()) + usize::from(!terms.firmware.is_empty());
            let (breaches, mut unknown) = terms.hold(port);
            if port.device.is_empty() && !terms.max_per_hour.is_empty() {
                unknown.push("the spec limits counters, but this transport shows none");
            }
            findings.failures.extend(breaches.iter().map(|words| format!("{end}: {words}")));
            findings.problems.extend(unknown.iter().map(|words| format!("{end}: {words}")));
        }
        let terms = |ends: &Ends| ends.ports(ports).next().map_or(spec, |(_, p)| spec.terms_of(p));
        for test in &self.tests {
            for (ends, figure) in &test.links {
                if ends.is_within_a_host()
                    && ends.ports(ports).all(|(_, port)| port.device.is_empty())
                {
                    let why = "this run crossed no link and no adapter; name two --hosts";
                    return Findings { problems: vec![why.into()], ..Findings::default() }
                        .conclude(&Spec::default());
                }
                let collapse = self.intervals.get(ends).and_then(|link| link.collapse());
                findings.judge_link(test, ends, (figure, collapse), terms(ends), ports);
            }
        }
        for (ends, growth) in self.growth() {
            if growth.by.is_none() && terms(ends).hourly_limit(&growth).is_some() {
                findings
                    .problems
                    .push(format!("{ends}: {growth}; clear the counters with `perfquery -R`"));
            }
            let excess = terms(ends).excess(&growth, self.time.as_secs() as u32 + 1);
            findings.failures.extend(excess.map(|words| format!("{ends}: {words}")));
        }
        // A figure of the same kind that the limit does not fit must not read as if it had passed.
        let ran = |streams| self.tests.iter().any(|test| test.is_stream == streams);
        let ran_on_gpu = self.tests.iter().any(|test| test.is_stream && test.on_gpu);
        for (key, is_asked, test) in [
            (
                "min_gpu_bandwidth_gbps",
                ran_on_gpu && spec.min_gpu_bandwidth_gbps.is_some(),
                ONE_WAY,
            ),
            ("min_bandwidth_gbps", ran(true) && spec.min_bandwidth_gbps.is_some(), ONE_WAY),
            ("max_median_us", ran(false) && spec.max_median_us.is_some(), PING_PONG),
            ("max_p99_us", ran(false) && spec.max_p99_us.is_some(), PING_PONG),
        ] {
            if is_asked && !findings.covered.contains(key) {
                findings
                    .problems
                    .push(format!("{key} fits none of these figures; it needs {test}"));
            }
        }
        if findings.checks == 0 && findings.problems.is_empty() {
            findings.problems.push("nothing in the spec applies to these tests".into());
        }
        findings.conclude(spec)
    }
}

impl Findings {
    /// A `collapse` is the bandwidth and the end of an interval. It is judged in place of the mean.
    fn judge_link(
        &mut self,
        test: &Test,
        ends: &Ends,
        (best, collapse): (&Figure, Option<(f64, f64)>),
        terms: &Spec,
        ports: &Ports,
    ) {
        let Some(metric) = test.metric else { return };
        let value = Some(collapse.map_or(best.value, |(gbps, _)| gbps));
        let limits = match metric {
            Metric::Latency => vec![
                ("max_median_us", terms.max_median_us, value),
                ("max_p99_us", terms.max_p99_us, best.p99_us),
            ],
            _ => {
                let (key, limit, ways) = match metric {
                    Metric::OneWay => ("min_bandwidth_gbps", terms.min_bandwidth_gbps, 1.0),
                    _ => ("min_two_way_gbps", terms.min_two_way_gbps, 2.0),
                };
                let rates = ends.ports(ports).filter_map(|(_, port)| port.expected_gbps);
                // The line rate of a bond is that of the one member that a queue pair uses.
                let line = best.line_rate_pct.map(|percent| best.value / ways / (percent / 100.0));
                let expected = rates.reduce(f64::min).zip(line).map(|(gbps, line)| gbps.min(line));
                if expected.is_none() && terms.min_percent_of_expected > Some(0.0) {
                    self.problems.push(format!(
                        "{ends}: min_percent_of_expected needs a line rate, and there is none"
                    ));
                }
                // Healthy adapters read more slowly than they write.
                let usual = (!test.reads && best.largest_size >= LARGE).then_some(LEAST_PERCENT);
                let least = (expected.zip(terms.min_percent_of_expected.or(usual)))
                    .map(|(gbps, percent)| gbps * ways * metric.least_share(percent));
                let for_gpu = (terms.min_gpu_bandwidth_gbps)
                    .filter(|_| test.on_gpu && metric == Metric::OneWay);
                vec![
                    (key, limit, value),
                    ("min_percent_of_expected", least, value),
                    ("min_gpu_bandwidth_gbps", for_gpu, value),
                ]
            }
        };
        let when = collapse.map(|(_, end)| format!(", in the interval up to {end} s"));
        let link = format!("{} on {ends}{}", test.name, when.unwrap_or_default());
        for (key, limit, value) in limits {
            let Some(limit) = limit else { continue };
            self.covered.insert(key);
            let Some(value) = value else {
                self.problems.push(format!("{link}: {key} needs 100 samples; give more --iters"));
                continue;
            };
            self.checks += 1;
            let (misses, fair, sizes) = match metric {
                Metric::Latency => (value > limit, best.size <= SMALL, "8"),
                _ => (value < limit, best.largest_size >= LARGE, "1M"),
            };
            let [value, limit] = [value, limit].map(|figure| metric.show(figure));
            let words =
                format!("{link}: {value} at {}, and {key} asks for {limit}", bytes(best.size));
            match (misses, fair) {
                (true, true) => self.failures.push(words),
                (true, false) => self.problems.push(format!("{words}; measure --sizes {sizes}")),
                (false, _) => {}
            }
        }
    }

    fn conclude(mut self, spec: &Spec) -> (Outcome, Vec<String>) {
        let asked = |has: fn(&Spec) -> bool| [spec].into_iter().chain(&spec.class).any(has);
        let keys = [
            ("min_bandwidth_gbps", asked(|terms| terms.min_bandwidth_gbps.is_some())),
            ("min_two_way_gbps", asked(|terms| terms.min_two_way_gbps.is_some())),
            ("max_median_us", asked(|terms| terms.max_median_us.is_some())),
            ("max_p99_us", asked(|terms| terms.max_p99_us.is_some())),
            ("min_percent_of_expected", asked(|terms| terms.min_percent_of_expected > Some(0.0))),
            ("max_percent_below_peers", asked(|terms| terms.max_percent_below_peers.is_some())),
            ("min_bisection_gbps", spec.min_bisection_gbps.is_some()),
            ("min_gpu_bandwidth_gbps", asked(|terms| terms.min_gpu_bandwidth_gbps.is_some())),
            ("min_nccl_bus_gb_s", spec.min_nccl_bus_gb_s.is_some()),
            ("ports_per_host", asked(|terms| terms.ports_per_host.is_some())),
        ];
        let left = keys.iter().filter(|(key, asked)| *asked && !self.covered.contains(key));
        let left = join(left.map(|(key, _)| key), ", ");
        if self.covered.is_empty() && !left.is_empty() && self.problems.is_empty() {
            self.problems.push("the spec limits none of the figures that were measured".into());
        }
        let outcome = Outcome::of(self.failures.len(), &self.problems);
        let headline = match outcome {
            Outcome::Pass => format!("PASS: the spec is met in {}", count(self.checks, "check")),
            Outcome::Regression => {
                format!("FAIL: the spec is missed in {}", count(self.failures.len(), "check"))
            }
            Outcome::Undecided => "UNDECIDED: the spec could not be judged".to_owned(),
        };
        let failures = self.failures.iter().map(|words| format!("Failed: {words}"));
        let problems = self.problems.iter().map(|words| format!("Problem: {words}"));
        let mut lines = Vec::from_iter(failures.chain(problems).take(MOST_LINES));
        if !left.is_empty() {
            lines.push(format!("Not covered by these tests: {left}. `fabbench accept` judges all"));
        }
        lines.push(headline);
        (outcome, lines)
    }
}
