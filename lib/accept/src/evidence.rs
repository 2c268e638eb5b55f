//! All that has been measured. Its size depends on the links, and has a limit however long a run is.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fabbench_doctor::Check;
use fabbench_inventory::{Counters, Growth};
use serde::{Deserialize, Serialize};

use crate::matrix::{Cell, Matrix};
use crate::{AllReduce, GpuEnd, GpuResult, Link, Metric, Reading, Stage, Tuning};

/// The most bad intervals that a report lists. The journal has them all.
const MOST_BAD_INTERVALS: usize = 10_000;

/// Seconds since 1970, shown in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(u32);

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as u32)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = UNIX_EPOCH + Duration::from_secs(self.0.into());
        let text = humantime::format_rfc3339_seconds(time).to_string();
        f.write_str(&text.replace('T', " ").replace('Z', " UTC"))
    }
}

/// One piece of evidence, as the journal keeps it. The aliases are the names in format 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The time of the entries that follow.
    Time(Time),
    /// A command starts to measure. It may continue an earlier one.
    Started {
        /// The hosts that it does not start.
        absent: BTreeSet<usize>,
        /// The hosts whose earlier figures were discarded.
        renewed: BTreeSet<usize>,
    },
    /// Doctor's failures and warnings, each after its device and port. They replace earlier ones.
    Checks(Vec<(Option<(String, u8)>, Check)>),
    /// The whole run sends in this way.
    Tuned(Tuning),
    /// A measurement.
    Measured {
        /// Of what.
        #[serde(alias = "test")]
        metric: Metric,
        /// Where.
        link: Link,
        /// At which stage of the run.
        #[serde(alias = "setting")]
        stage: Stage,
        /// How the data was sent.
        #[serde(default)]
        tuning: Tuning,
        /// How it ended.
        #[serde(alias = "outcome")]
        reading: Reading,
    },
    /// The last attempt of a measurement in a run on one host.
    WithinHost {
        /// Of what.
        metric: Metric,
        /// From the port of one rail to that of another, or to itself.
        rails: (usize, usize),
        /// How it ended.
        reading: Reading,
    },
    /// The test of one direction of a GPU's path. It replaces an earlier one.
    Gpu(GpuEnd, GpuResult),
    /// NCCL's all-reduce. A command's first is on all its hosts.
    AllReduce(AllReduce),
    /// A link carried nothing for this long, in the soak.
    Outage(Link, Duration),
    /// A link had this low a two-way bandwidth in an interval of the soak.
    SlowInterval(Link, f64),
    /// It was then slow alone too, and neither of its ports was.
    SlowAlone(Link, f64),
    /// A port that had passed now fails with every partner. The link starts or ends at it.
    PortFailed(usize, Link, Metric, Reading),
    /// A link failed every time with one flow label, and passed with another.
    BadPath {
        /// In what.
        metric: Metric,
        /// Which link.
        link: Link,
        /// The label with which it failed.
        bad: u32,
        /// The other.
        good: u32,
    },
    /// The counters of a host's port on a rail, before any traffic.
    Baseline(usize, usize, Counters),
    /// The same counters, after all traffic.
    FinalCounters(usize, usize, Counters),
    /// A host is gone, and how.
    #[serde(alias = "died")]
    HostLost(usize, String),
    /// So much more of the soak is done.
    Soaked(Duration),
}

/// How often something went wrong on a link, and the first time that it did.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub count: u64,
    pub message: String,
    pub time: Time,
}

pub(crate) type Incidents = BTreeMap<Link, Incident>;

/// A link's intervals under load.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Soak {
    pub intervals: u64,
    /// The lowest figure, and when it was measured.
    pub worst: Option<(f64, Time)>,
    pub sum: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct FailedPort {
    pub link: Link,
    pub metric: Metric,
    pub reading: Reading,
    pub time: Time,
}

/// A port's counters over all the commands that tested it. The time between them does not count.
#[derive(Clone, Debug, Default)]
pub(crate) struct PortCounters {
    /// A first reading that has no final one yet.
    pub baseline: Option<(Counters, Time)>,
    pub names: BTreeSet<String>,
    pub growth: BTreeMap<String, Growth>,
    pub seconds: u32,
}

impl PortCounters {
    fn finish(&mut self, after: &Counters, now: Time) {
        let Some((before, start)) = self.baseline.take() else { return };
        for growth in Counters::growth(&before, after) {
            let none_yet = Growth { by: Some(0), ..growth.clone() };
            let total = self.growth.entry(growth.name).or_insert(none_yet);
            total.by = total.by.zip(growth.by).map(|(old, new)| old.saturating_add(new));
        }
        self.names.extend(before.0.into_keys());
        self.seconds = self.seconds.saturating_add(now.0.saturating_sub(start.0));
    }
}

/// What is known of a cluster.
#[derive(Debug, Default)]
pub struct Evidence {
    hosts: usize,
    /// The time of the latest entry.
    pub(crate) now: Time,
    /// When each command started to measure.
    pub(crate) starts: Vec<Time>,
    pub(crate) absent: BTreeSet<usize>,
    pub(crate) checks: Vec<Check>,
    pub(crate) tuning: Tuning,
    pub(crate) matrices: BTreeMap<(usize, Metric), Matrix>,
    pub(crate) references: Vec<(Link, f64)>,
    pub(crate) within_host: Vec<(Metric, (usize, usize), Reading)>,
    pub(crate) gpus: BTreeMap<GpuEnd, GpuResult>,
    /// Of the latest command only.
    pub(crate) all_reduces: Vec<AllReduce>,
    /// Those that ended in an error before the last start. Only a repair of a host clears one.
    pub(crate) failed_all_reduces: Vec<AllReduce>,
    pub(crate) errors: Incidents,
    pub(crate) corruptions: Incidents,
    /// Errors and outages during the soak.
    pub(crate) flaps: Incidents,
    pub(crate) slow_alone: Incidents,
    /// The flow label with which a link failed, and one with which it passed.
    pub(crate) bad_paths: BTreeMap<(Metric, Link), (u32, u32)>,
    pub(crate) bad_intervals: Vec<(Time, Link, String)>,
    pub(crate) soaks: BTreeMap<Link, Soak>,
    /// By host.
    pub(crate) soaked: Vec<Duration>,
    /// By host and rail, as is the next.
    pub(crate) failed_ports: BTreeMap<(usize, usize), FailedPort>,
    pub(crate) counters: BTreeMap<(usize, usize), PortCounters>,
    pub(crate) lost: BTreeMap<usize, (Time, String)>,
    /// Hosts that an earlier command lost, and that were started again.
    pub(crate) lost_earlier: BTreeMap<usize, (Time, String)>,
}

impl Evidence {
    /// Nothing yet, about so many hosts.
    pub fn new(hosts: usize) -> Self {
        Self { hosts, soaked: vec![Duration::ZERO; hosts], ..Self::default() }
    }

    pub(crate) fn cell(&self, metric: Metric, link: Link) -> Cell {
        self.matrices.get(&(link.rail, metric)).map(|matrix| matrix.get(link)).unwrap_or_default()
    }

    pub(crate) fn is_alive(&self, link: Link) -> bool {
        !self.lost.contains_key(&link.from) && !self.lost.contains_key(&link.to)
    }

    /// Whether a host can take part in a measurement now.
    pub(crate) fn is_running(&self, host: usize) -> bool {
        !self.lost.contains_key(&host) && !self.absent.contains(&host)
    }

    pub(crate) fn can_measure(&self, link: Link) -> bool {
        self.is_running(link.from) && self.is_running(link.to)
    }

    pub(crate) fn add(&mut self, entry: &Entry) {
        let time = self.now;
        match *entry {
            Entry::Time(now) => self.now = now,
            Entry::Started { ref absent, ref renewed } => self.start(absent, renewed),
            Entry::Checks(ref checks) => {
                self.checks =
                    checks.iter().cloned().map(|(port, check)| Check { port, ..check }).collect();
            }
            Entry::WithinHost { metric, rails, ref reading } => {
                self.within_host.push((metric, rails, reading.clone()));
            }
            Entry::Gpu(end, ref result) => _ = self.gpus.insert(end, result.clone()),
            Entry::AllReduce(ref result) => self.all_reduces.push(result.clone()),
            Entry::Tuned(tuning) => self.tuning = tuning,
            Entry::Measured { metric, link, stage, tuning, ref reading } => {
                self.add_reading(metric, link, stage, tuning, reading);
            }
            Entry::Outage(link, length) => {
                let message = format!("no data got through for {length:.1?}");
                self.add_bad_interval(link, &message);
                add_incident(&mut self.flaps, link, &message, time);
            }
            Entry::SlowInterval(link, gbps) => {
                let figure = Metric::TwoWay.show(gbps);
                self.add_bad_interval(link, &format!("two-way bandwidth fell to {figure}"));
            }
            Entry::SlowAlone(link, gbps) => {
                add_incident(&mut self.slow_alone, link, &Metric::TwoWay.show(gbps), time);
            }
            Entry::PortFailed(host, link, metric, ref reading) => {
                let failed = FailedPort { link, metric, reading: reading.clone(), time };
                self.failed_ports.entry((host, link.rail)).or_insert(failed);
            }
            Entry::BadPath { metric, link, bad, good } => {
                self.bad_paths.insert((metric, link), (bad, good));
            }
            Entry::Baseline(host, rail, ref counters) => {
                let port = self.counters.entry((host, rail)).or_default();
                port.baseline.get_or_insert_with(|| (counters.clone(), time));
            }
            Entry::FinalCounters(host, rail, ref counters) => {
                self.counters.entry((host, rail)).and_modify(|port| port.finish(counters, time));
            }
            Entry::HostLost(host, ref why) => {
                self.lost.entry(host).or_insert_with(|| (time, why.clone()));
            }
            Entry::Soaked(length) => {
                for host in 0..self.hosts {
                    if self.is_running(host) {
                        self.soaked[host] = self.soaked[host].saturating_add(length);
                    }
                }
            }
        }
    }

    /// A host that was lost starts its soak again. A reboot will also have reset its counters.
    fn start(&mut self, absent: &BTreeSet<usize>, renewed: &BTreeSet<usize>) {
        let lost = std::mem::take(&mut self.lost).into_iter();
        let (still_lost, back): (_, BTreeMap<_, _>) =
            lost.partition(|(host, _)| absent.contains(host));
        for &host in back.keys().chain(renewed) {
            self.soaked[host] = Duration::ZERO;
            let ports = self.counters.range_mut((host, 0)..(host + 1, 0));
            ports.for_each(|(_, port)| port.baseline = None);
        }
        self.lost = still_lost;
        self.lost_earlier.extend(back);
        self.absent.clone_from(absent);
        let failed = self.all_reduces.drain(..).filter(|one| one.outcome.is_err());
        self.failed_all_reduces.extend(failed);
        self.failed_all_reduces.retain(|one| !one.hosts.iter().any(|host| renewed.contains(host)));
        self.starts.push(self.now);
    }

    fn add_reading(
        &mut self,
        metric: Metric,
        link: Link,
        stage: Stage,
        tuning: Tuning,
        reading: &Reading,
    ) {
        let time = self.now;
        match reading {
            Reading::Corrupt(way, why) => add_incident(&mut self.corruptions, *way, why, time),
            Reading::Broken(why) if stage == Stage::Soak => {
                add_incident(&mut self.flaps, link, why, time);
            }
            Reading::Broken(why) => add_incident(&mut self.errors, link.unordered(), why, time),
            _ => {}
        }
        let figure = reading.figure(metric);
        match stage {
            Stage::Recheck => {}
            Stage::Reference => self.references.extend(figure.map(|gbps| (link, gbps))),
            Stage::Soak => {
                if let Reading::Broken(why) | Reading::Corrupt(_, why) = reading {
                    self.add_bad_interval(link, why);
                }
                let soak = self.soaks.entry(link).or_default();
                if let Some(gbps) = figure.filter(|_| metric == Metric::TwoWay) {
                    (soak.intervals, soak.sum) = (soak.intervals + 1, soak.sum + gbps);
                    soak.worst = soak.worst.filter(|worst| worst.0 <= gbps).or(Some((gbps, time)));
                }
            }
            Stage::FirstPass | Stage::GroupRetest | Stage::Retest => {
                let (latencies, own) = ([Metric::Latency, Metric::Tail], [metric]);
                for &metric in if metric.is_latency() { &latencies[..] } else { &own } {
                    let matrix = self.matrices.entry((link.rail, metric));
                    let cell =
                        matrix.or_insert_with(|| Matrix::new(link.rail, self.hosts)).get_mut(link);
                    cell.update(metric, stage, tuning, reading);
                    cell.time = time;
                }
            }
        }
    }

    fn add_bad_interval(&mut self, link: Link, what: &str) {
        if self.bad_intervals.len() < MOST_BAD_INTERVALS {
            self.bad_intervals.push((self.now, link, what.to_owned()));
        }
    }
}

fn add_incident(incidents: &mut Incidents, link: Link, message: &str, time: Time) {
    let first = || Incident { count: 0, message: message.to_owned(), time };
    incidents.entry(link).or_insert_with(first).count += 1;
}
