//! One test on one group of ranks, as the launcher runs it: connect, sweep the sizes, disconnect.

use super::figures;
use super::roles::Parts;
use crate::catalog::Shape;
use crate::cli::{TransportName, name_of};
use crate::commands::p2p::plan::{Message, Plan, Planned};
use crate::control::Phase;
use crate::driver::sweep::{Benchmark, Case, Dose, FILL_RATE, SLACK, sweep};
use crate::exit::Failure;
use crate::job::Crew;
use crate::measure::layout::Layout;
use crate::output::Output;
use crate::protocol::pair::{Outcome, Part, Pattern, Setup, Step};
use crate::transport::Needs;
use fabbench_results::{Condition, Conditions, Round, Series, text};
use std::collections::HashSet;
use std::time::Duration;

/// What the other pairs of a loaded test stream: (size, window).
const LOAD: (usize, u64) = (256 << 10, 8);

struct Bout<'a> {
    crew: &'a mut Crew,
    plan: &'a Plan,
    planned: &'a Planned,
    parts: &'a Parts,
    sizes: Vec<Message>,
    /// The size of each buffer, for each of the parts.
    capacities: Vec<usize>,
    counter_readers: HashSet<usize>,
    steps: u64,
}

pub fn run(
    crew: &mut Crew,
    plan: &Plan,
    planned: &Planned,
    parts: &Parts,
    output: &mut Output,
) -> Result<(), Failure> {
    let ranks: Vec<usize> = parts.iter().map(|(rank, _)| *rank).collect();
    let mut bout = Bout {
        crew,
        plan,
        planned,
        parts,
        sizes: planned.sizes.clone(),
        capacities: Vec::new(),
        counter_readers: HashSet::new(),
        steps: 0,
    };
    bout.connect(output)?;
    bout.fit_sizes(bout.crew.max_message(&ranks), output)?;
    bout.capacities = parts.iter().map(|(_, part)| bout.capacity(part)).collect();
    bout.counter_readers = bout.crew.counter_readers(&ranks);
    output.begin(|| bout.crew.run_info(plan))?;
    let cases = bout.cases(&ranks, output.label());
    sweep(&mut bout, cases, plan.rounds, output)?;
    bout.crew.warn_of_interference(planned.test.name, output)?;
    output.announce(format_args!("disconnecting"));
    bout.crew.dismiss(&ranks)
}

impl Bout<'_> {
    fn connect(&mut self, output: &mut Output) -> Result<(), Failure> {
        let setups: Vec<(usize, Setup)> =
            self.parts.iter().map(|(rank, part)| (*rank, self.setup(*rank, part))).collect();
        self.crew.check_memory(
            setups.iter().map(|(rank, setup)| (*rank, self.memory(&setup.part) as u64)),
        )?;
        let local = self
            .parts
            .iter()
            .find(|(rank, part)| part.leads && self.crew.share_a_host(*rank, part.partners[0]));
        if let Some((rank, part)) = local.filter(|_| self.crew.hosts.len() > 1) {
            let (test, partner, host) =
                (self.planned.test.name, part.partners[0], self.crew.label(*rank));
            output.warn(format!("in {test}, ranks {rank} and {partner} are both on {host}: their traffic crosses no link"))?;
        }
        self.crew.connect(setups, output)
    }

    fn setup(&self, rank: usize, part: &Part) -> Setup {
        let window = self.shapes(part).map(|(_, window)| window).max().unwrap_or(1);
        let needs = Needs { buffer_bytes: self.memory(part), in_flight: window * self.depth(part) };
        Setup {
            fabric: self.crew.fabric(rank, needs),
            part: part.clone(),
            op: self.planned.op,
            handling: self.plan.handling,
            interval: self.rate().map_or(Duration::ZERO, interval),
        }
    }

    /// Exchanges a second, if this test is paced.
    fn rate(&self) -> Option<u64> {
        self.plan.rate.filter(|_| self.planned.test.pattern == Pattern::Paced)
    }

    /// Every (size, window) that a rank will meet.
    fn shapes(&self, part: &Part) -> impl Iterator<Item = (usize, u64)> {
        self.sizes.iter().map(move |message| self.shape(part, (message.bytes, message.window)))
    }

    fn shape(&self, part: &Part, measured: (usize, u64)) -> (usize, u64) {
        match part.probe {
            Some(_) if self.planned.op.is_atomic() => (measured.0, LOAD.1),
            Some(_) => LOAD,
            None => measured,
        }
    }

    fn depth(&self, part: &Part) -> u64 {
        if part.probe.is_some() && !self.plan.handling.hands_on() { 2 } else { self.planned.depth }
    }

    fn capacity(&self, part: &Part) -> usize {
        let handling = self.plan.handling;
        self.shapes(part)
            .map(|(size, window)| Layout::new(size, window, handling).capacity(handling))
            .max()
            .unwrap_or(0)
    }

    fn memory(&self, part: &Part) -> usize {
        let (outboxes, inboxes) = part.buffers(self.planned.op, self.plan.handling);
        self.capacity(part).saturating_mul((outboxes + inboxes) * part.partners.len())
    }

    /// Leaves out default sizes that the transport cannot carry, and refuses named ones.
    fn fit_sizes(&mut self, limit: usize, output: &mut Output) -> Result<(), Failure> {
        let Some(over) = self.sizes.iter().find(|message| message.bytes > limit) else {
            return Ok(());
        };
        let (transport, most) = (self.crew.transport, text::size(limit as u64));
        let why =
            if transport == TransportName::Ud { "the path's MTU" } else { "the device's limit" };
        if self.plan.sizes_named || self.sizes[0].bytes > limit {
            let (asked, hosts) = (text::size(over.bytes as u64), self.between());
            return Err(Failure::bad_input(format_args!(
                "{transport} carries at most {most} in a message {hosts} ({why}), not {asked}. Give smaller --sizes"
            )));
        }
        self.sizes.retain(|message| message.bytes <= limit);
        output.note(format!("sizes above {most} are left out: that is {why}"))
    }

    fn cases(&self, ranks: &[usize], label: &str) -> Vec<Case> {
        let Planned { test, op, depth, .. } = self.planned;
        let leaders: Vec<usize> =
            self.parts.iter().filter(|(_, part)| part.leads).map(|(rank, _)| *rank).collect();
        let followers: Vec<usize> =
            self.parts.iter().filter(|(_, part)| !part.leads).map(|(rank, _)| *rank).collect();
        let directions = if test.pattern == Pattern::TwoWay { 2 } else { 1 };
        let (sources, targets) = (self.crew.hosts_of(&leaders), self.crew.hosts_of(&followers));
        // Ranks that share a host reach each other faster than its port's rate.
        let links = sources.len().min(targets.len()) * usize::from(sources.is_disjoint(&targets));
        let series = Series {
            test: test.name.to_owned(),
            op: name_of(op),
            src: self.crew.labels(&leaders),
            dst: self.crew.labels(&followers),
            sample: figures::sample_kind(test.pattern, *op),
            verify: name_of(&self.plan.handling.verify),
            line_rate_gbit_s: (self
                .crew
                .line_rate(ranks)
                .filter(|_| links > 0 && test.pattern.is_stream()))
            .map(|rate| rate * (links * directions) as f64),
            ..self.crew.series(ranks, label)
        };
        let case = |message: &Message| Case {
            series: Series {
                size_bytes: message.bytes as u64,
                window: test.pattern.is_stream().then_some(message.window),
                ..series.clone()
            },
            effort: message.effort,
            bytes_per_sample: (message.bytes as u64)
                .saturating_mul(message.window * depth * leaders.len() as u64),
        };
        self.sizes.iter().map(case).collect()
    }

    /// Everything besides the test's name that defines its figures.
    fn conditions(&self, outcomes: &[Outcome]) -> Conditions {
        let handling = self.plan.handling;
        let from_cache = self.crew.transport == TransportName::Shm
            && !handling.hands_on()
            && handling.cold_bytes == 0;
        let conditions = [
            outcomes.first().and_then(|outcome| outcome.arrival.clone()),
            self.planned.default_window.then_some(Condition::DefaultWindow),
            from_cache.then_some(Condition::CacheResident),
            handling.touch.then_some(Condition::BuffersTouched),
            (handling.cold_bytes > 0).then_some(Condition::ColdCache),
            self.rate().map(Condition::Paced),
        ];
        conditions.into_iter().flatten().collect()
    }

    fn between(&self) -> String {
        match &self.parts[..] {
            [(one, _), (other, _)] => {
                format!("between {} and {}", self.crew.label(*one), self.crew.label(*other))
            }
            all => format!("on {} ranks", all.len()),
        }
    }

    /// Runs one step on all ranks, or without `loaded`, on those that are not load.
    fn step(
        &mut self,
        message: Message,
        dose: Dose,
        loaded: bool,
    ) -> Result<(Step, Vec<Outcome>), Failure> {
        self.steps += 1;
        let window = message.window.div_ceil(dose.shrink);
        let size = if self.planned.op.is_atomic() {
            message.bytes
        } else {
            message.bytes.div_ceil(dose.shrink.div_ceil(message.window) as usize)
        };
        let step = |((rank, part), &capacity): (&(usize, Part), &usize)| {
            let (size, window) = self.shape(part, (size, window));
            let (warm_up, samples) =
                if part.probe.is_some() { (2, 0) } else { (dose.warm_up, dose.samples) };
            let (depth, read_counters) = (self.depth(part), self.counter_readers.contains(rank));
            (
                *rank,
                Some(Step {
                    size,
                    window,
                    depth,
                    warm_up,
                    samples,
                    seed: self.steps,
                    capacity,
                    read_counters,
                    loaded,
                }),
            )
        };
        let requests: Vec<_> = self
            .parts
            .iter()
            .zip(&self.capacities)
            .filter(|((_, part), _)| loaded || part.probe.is_none())
            .map(step)
            .collect();
        let filling = self.capacities.iter().copied().max().unwrap_or(0) as f64 / FILL_RATE;
        // The follower of a paced test sees nothing between one exchange and the next.
        let pause = self.rate().map_or(Duration::ZERO, interval) * SLACK;
        let phase = Phase {
            doing: format!(
                "measuring {} at size {} {}",
                self.planned.test.name,
                text::size(size as u64),
                self.between()
            ),
            patience: dose.patience.max(Duration::from_secs_f64(filling)).max(pause),
        };
        let first = requests[0].1.expect("just made");
        let outcomes: Vec<Outcome> = self.crew.session.ask(&phase, requests.iter().copied())?;
        for ((rank, _), outcome) in requests.iter().zip(&outcomes) {
            self.crew.note_cpu_use(*rank, outcome.costs.cpu);
        }
        Ok((first, outcomes))
    }
}

fn interval(rate: u64) -> Duration {
    Duration::from_secs(1).div_f64(rate as f64)
}

impl Benchmark for Bout<'_> {
    fn measure(&mut self, case: usize, series: &mut Series, dose: Dose) -> Result<Round, Failure> {
        let (Planned { test, op, .. }, message) = (self.planned, self.sizes[case]);
        let (step, outcomes) = self.step(message, dose, false)?;
        series.conditions = self.conditions(&outcomes);
        let round = figures::round(test, *op, &step, &outcomes);
        if test.shape != Shape::Loaded {
            return Ok(round);
        }
        let (step, outcomes) = self.step(message, dose, true)?;
        Ok(Round { idle: Some(round.samples), ..figures::round(test, *op, &step, &outcomes) })
    }
}
