//! The ranks as the rig of an acceptance run, and a rank's side of it.

use super::opening::Alone;
use super::pairs::{Bout, Ending, Request};
use super::preflight::Roster;
use super::{Args, unwritable};
use crate::benchmarks::pair::figures::sample_kind;
use crate::cli::{TransportName, name_of};
use crate::control::{Mishap, Phase, Rank};
use crate::exit::{Failure, tell};
use crate::job::{Crew, Host};
use crate::measure::payload::VERIFICATION_FAILED;
use crate::protocol::pair::Op;
use fabbench_accept::journal::Journal;
use fabbench_accept::{Backend, Batch, Entry, Link, Metric, Plan, Reading, Stage};
use fabbench_inventory::{Counters, default_root};
use fabbench_results::{Condition, Conditions, Round, Row, RunWriter, Series};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// From this expected rate on, a link needs large windows.
const FAST_GBPS: f64 = 9.0;
/// How often progress goes into a log, where no bar can be drawn.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Serves one turn: a reading of counters, an opening, or one of p2p's tests.
pub fn serve(rank: &mut Rank) -> fabbench_fabric::Result<()> {
    match rank.request()? {
        Request::Counters(device, port) => {
            rank.reply(&Counters::read(&default_root(), &device, port))
        }
        Request::Open(fabric) => fabric.run(rank, Alone),
        Request::Pair(setup) => setup.fabric.run(rank, &*setup),
    }
}

pub struct Ranks<'a> {
    args: &'a Args,
    plan: &'a Plan,
    crew: Crew,
    roster: Roster,
    writer: RunWriter,
    journal: Journal,
    bar: ProgressBar,
    logged: Instant,
    seed: u64,
    /// Whether any pair has given a figure.
    works: bool,
}

impl<'a> Ranks<'a> {
    pub fn new(
        args: &'a Args,
        plan: &'a Plan,
        crew: Crew,
        roster: Roster,
        writer: RunWriter,
        journal: Journal,
    ) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}");
        let bar =
            ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self {
            args,
            plan,
            crew,
            roster,
            writer,
            journal,
            bar,
            logged: Instant::now(),
            seed: 0,
            works: false,
        }
    }

    pub fn dismiss(self) -> (Crew, RunWriter) {
        self.bar.finish_and_clear();
        (self.crew, self.writer)
    }

    fn pair(&self, link: Link) -> Result<(usize, usize), Failure> {
        let rank = |host| self.roster.ranks.get(&(host, link.rail)).copied();
        rank(link.from).zip(rank(link.to)).ok_or_else(|| {
            Failure::incomplete(
                "a port of the earlier run is no longer active, so its links cannot be retested",
            )
        })
    }

    fn is_fast(&self, link: Link) -> bool {
        let ports = self.plan.layout.rails[link.rail].ports.iter().flatten();
        let mut rates =
            ports.filter_map(|port| Some(port.wire_gbps.unwrap_or(port.rate.as_ref()?.gbps)));
        // libfabric shows no rate, and the adapters that need it are the fastest.
        let has_adapter = |host: &Host| host.inventory.usable_ports().iter().any(|p| !p.software);
        rates.any(|gbps| gbps >= FAST_GBPS)
            || self.crew.transport == TransportName::Ofi && self.crew.hosts.iter().any(has_adapter)
    }

    /// An option that no pair takes is no fault of the fabric. One that some take blames the others.
    fn check_options(&self, endings: &[Ending]) -> Result<(), Failure> {
        let refusal = |ending: &Ending| match ending {
            Err(Mishap::Failed { rank, message, refused: true }) => {
                Some(format!("{}: {message}", self.crew.label(*rank)))
            }
            _ => None,
        };
        let in_doubt = !self.works && self.args.site.verbs.any_given();
        match endings.iter().map(refusal).collect::<Option<Vec<_>>>().as_deref() {
            Some([first, ..]) if in_doubt => Err(Failure::bad_input(first)),
            _ => Ok(()),
        }
    }

    fn outcome(
        &mut self,
        order: Batch,
        bout: &Bout,
        link: Link,
        ending: Ending,
    ) -> Result<Option<Reading>, Failure> {
        let (from, to) = self.pair(link)?;
        Ok(Some(match ending {
            Ok(round) => self.figure(order, bout, (from, to), round)?,
            Err(Mishap::Departed) => return Ok(None),
            Err(Mishap::Stalled(message)) => Reading::Broken(message),
            Err(Mishap::Failed { rank, message, .. }) => {
                let (corrupt, host) =
                    (message.starts_with(VERIFICATION_FAILED), self.crew.label(rank));
                let message = format!("{host}: {message}");
                match corrupt {
                    true => {
                        Reading::Corrupt(if rank == to { link } else { link.reversed() }, message)
                    }
                    false => Reading::Broken(message),
                }
            }
        }))
    }

    /// Saves a round as a row, unless it is one of a soak's endless intervals.
    fn figure(
        &mut self,
        order: Batch,
        bout: &Bout,
        (from, to): (usize, usize),
        round: Round,
    ) -> Result<Reading, Failure> {
        self.works = true;
        let pattern = bout.test.pattern;
        let series = Series {
            test: bout.test.name.to_owned(),
            op: name_of(&Op::Send),
            src: self.crew.label(from).to_owned(),
            dst: self.crew.label(to).to_owned(),
            size_bytes: bout.size as u64,
            window: pattern.is_stream().then_some(bout.window),
            sample: sample_kind(pattern, Op::Send),
            conditions: conditions(order, pattern.is_stream()),
            verify: name_of(&bout.handling.verify),
            ..self.crew.series(&[from, to], &self.args.label)
        };
        let row = match order.stage {
            Stage::Soak => Row::of(&series, &[round]),
            _ => self.writer.append(&series, &[round])?,
        };
        Ok(match row.bandwidth_mb_s {
            Some(megabytes) => Reading::Bandwidth(megabytes * 8.0 / 1000.0),
            None => Reading::Latency(
                row.p50_us.unwrap_or_default(),
                row.p99_us.or(row.max_us).unwrap_or_default(),
            ),
        })
    }
}

fn conditions(order: Batch, is_stream: bool) -> Conditions {
    let mut conditions = Conditions::from_iter([match order.stage {
        _ if order.metric == Metric::Bisection => Condition::Bisection,
        Stage::FirstPass | Stage::Soak => Condition::UnderLoad,
        Stage::GroupRetest => Condition::RetestInGroup,
        Stage::Retest => Condition::RetestAlone,
        Stage::Reference => Condition::ReferenceAlone,
    }]);
    conditions.insert_if(order.all_rails, Condition::AllRails);
    conditions.insert_if(order.relaxed_ordering, Condition::RelaxedOrdering);
    conditions.insert_if(is_stream, Condition::DefaultWindow);
    conditions
}

impl Backend for Ranks<'_> {
    type Error = Failure;

    fn measure(&mut self, order: Batch, links: &[Link]) -> Result<Vec<Option<Reading>>, Failure> {
        let fast = links.first().is_some_and(|&link| self.is_fast(link));
        let bout = Bout::new(order, fast, self.plan.oversubscribed, self.args.site.timeout)?;
        let pairs = links.iter().map(|&link| self.pair(link)).collect::<Result<Vec<_>, _>>()?;
        let endings = bout.run(&mut self.crew, &pairs, &mut self.seed)?;
        self.check_options(&endings)?;
        links
            .iter()
            .zip(endings)
            .map(|(&link, ending)| self.outcome(order, &bout, link, ending))
            .collect()
    }

    /// Asks ranks without a port too, so that one which has fallen silent is noticed.
    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, Failure> {
        let request = |(&(host, rail), &rank): (&(usize, usize), &usize)| {
            let port = self.plan.layout.port(host, rail).cloned().unwrap_or_default();
            vec![(rank, Request::Counters(port.device, port.number))]
        };
        let requests = Vec::from_iter(self.roster.ranks.iter().map(request));
        let replies = self.crew.session.ask_groups(&Phase::new("reading counters"), &requests)?;
        let readings = self.roster.ranks.keys().zip(replies);
        Ok(readings.filter_map(|(&port, reply)| Some((port, reply.ok()?.pop()?))).collect())
    }

    fn lost_hosts(&self) -> Vec<(usize, String)> {
        let departed = &self.crew.session.departed;
        let lost = self
            .roster
            .ranks
            .iter()
            .filter_map(|(&(host, _), rank)| Some((host, departed.get(rank)?.clone())));
        self.roster.absent.iter().cloned().chain(lost).collect()
    }

    fn save(&mut self, entries: &[Entry]) -> Result<(), Failure> {
        for entry in entries {
            if let Entry::HostLost(host, _) = entry {
                self.bar.suspend(|| {
                    tell(format_args!("Going on without {}", self.plan.layout.hosts[*host]))
                });
            }
        }
        self.journal.save(entries).map_err(unwritable(self.writer.folder()))
    }

    fn progress(&mut self, stage: &str, done: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(done);
        self.bar.set_message(stage.to_owned());
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_INTERVAL {
            tell(format_args!("{done} of {total} {stage} done"));
            self.logged = Instant::now();
        }
    }
}
