//! One test on one group of ranks, as the launcher runs it: connect, sweep the sizes, disconnect.

use super::figures;
use super::in_flight::{self, Depth};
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
use crate::protocol::pair::{Addresses, Handling, Outcome, Part, Pattern, Setup, Step};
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
    handling: Handling,
    sizes: Vec<Message>,
    /// The windows in flight, for each of the sizes.
    depths: Vec<u64>,
    /// The messages in flight that each link's queues were asked to hold.
    queues: u64,
    /// On the idle link, if what is in flight is sized by it.
    round_trip: Option<Duration>,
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
    let on_verbs = matches!(crew.transport, TransportName::Rc | TransportName::Ud);
    let addresses = match planned.stepped_addresses && on_verbs {
        true if planned.op.is_atomic() => Addresses::SteppedEvenly,
        true => Addresses::Stepped,
        false => Addresses::Same,
    };
    // Shared memory has no delay to cover.
    let fills_link = planned.fills_link && crew.transport != TransportName::Shm;
    let mut bout = Bout {
        crew,
        plan,
        planned,
        parts,
        handling: Handling { addresses, ..plan.handling },
        sizes: planned.sizes.clone(),
        depths: vec![planned.depth; planned.sizes.len()],
        queues: if fills_link { in_flight::FIRST_QUEUES / most_partners(parts) } else { 0 },
        round_trip: None,
        capacities: Vec::new(),
        counter_readers: HashSet::new(),
        steps: 0,
    };
    bout.connect(output)?;
    bout.fit_sizes(bout.crew.max_message(&ranks), output)?;
    bout.check_window(&ranks)?;
    bout.capacities = parts.iter().map(|(_, part)| bout.capacity(part)).collect();
    bout.counter_readers = bout.crew.counter_readers(&ranks);
    output.begin(|| bout.crew.run_info(plan))?;
    if fills_link {
        output.announce(format_args!("measuring the round trip for {}", planned.test.name));
        bout.round_trip = Some(bout.measure_round_trip()?);
    }
    let cases = bout.cases(&ranks, output.label());
    sweep(&mut bout, cases, plan.rounds, output)?;
    bout.crew.warn_of_interference(planned.test.name, output)?;
    output.announce(format_args!("disconnecting"));
    bout.crew.dismiss(&ranks)
}

fn most_partners(parts: &Parts) -> u64 {
    parts.iter().map(|(_, part)| part.partners.len() as u64).max().unwrap_or(1)
}

impl Bout<'_> {
    fn connect(&mut self, output: &mut Output) -> Result<(), Failure> {
        let setups = self.setups();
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

    /// The usual time from posting a short message until the stream may post the next in its place.
    fn measure_round_trip(&mut self) -> Result<Duration, Failure> {
        let message = Message { bytes: self.sizes[0].bytes.min(8), window: 1, ..self.sizes[0] };
        let dose = Dose { warm_up: 2, samples: 8, shrink: 1, patience: Duration::ZERO };
        let (step, outcomes) = self.step(message, 1, dose, false)?;
        let round = figures::round(&self.planned.test, self.planned.op, &step, &outcomes);
        Ok(Duration::from_nanos(round.samples.percentile_picos(50.0).unwrap_or(0) / 1000))
    }

    /// The messages that may be in flight on a link, after connecting again with deeper queues if
    /// those would not hold `needed`.
    fn make_room(&mut self, needed: u64, output: &mut Output) -> Result<u64, Failure> {
        let ranks = Vec::from_iter(self.parts.iter().map(|(rank, _)| *rank));
        let most = in_flight::MOST / most_partners(self.parts);
        let Some(room) = self.crew.max_in_flight(&ranks) else { return Ok(most) };
        // Queues that hold less than was asked have met the device's limit, or the user's.
        if needed <= room || room < self.queues || self.queues >= most {
            return Ok(room.min(most));
        }
        self.queues = needed.min(most).next_power_of_two().min(most);
        self.crew.dismiss(&ranks)?;
        self.crew.connect(self.setups(), output)?;
        self.make_room(needed, output)
    }

    fn setups(&self) -> Vec<(usize, Setup)> {
        self.parts.iter().map(|(rank, part)| (*rank, self.setup(*rank, part))).collect()
    }

    fn setup(&self, rank: usize, part: &Part) -> Setup {
        let window = self.shapes(part).map(|(_, window)| window).max().unwrap_or(1);
        let in_flight = self.queues.max(window * self.depth(part, self.planned.depth));
        let needs = Needs { buffer_bytes: self.memory(part), in_flight };
        Setup {
            fabric: self.crew.fabric(rank, needs),
            part: part.clone(),
            op: self.planned.op,
            handling: self.handling,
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

    fn depth(&self, part: &Part, measured: u64) -> u64 {
        if part.probe.is_some() && !self.plan.handling.hands_on() { 2 } else { measured }
    }

    fn capacity(&self, part: &Part) -> usize {
        let handling = self.handling;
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

    /// Refuses a window that the queues cannot hold, unless the user chose their depth too.
    fn check_window(&self, ranks: &[usize]) -> Result<(), Failure> {
        let window = self.sizes.iter().map(|message| message.window).max().unwrap_or(1);
        let most = self.crew.max_in_flight(ranks).map_or(window, |room| room / self.planned.depth);
        if window <= most || self.plan.queues_named {
            return Ok(());
        }
        let hosts = self.between();
        Err(Failure::bad_input(format_args!(
            "the queues {hosts} hold a window of at most {most} messages, not {window}. Give a smaller --window"
        )))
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
            effort: match self.round_trip.filter(|_| !self.plan.effort_named) {
                Some(round_trip) => message.effort.covering(round_trip, self.plan.rounds),
                None => message.effort,
            },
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
        depth: u64,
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
            let (depth, read_counters) =
                (self.depth(part, depth), self.counter_readers.contains(rank));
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
    fn calibrate(
        &mut self,
        case: usize,
        series: &mut Series,
        probe: &Round,
        output: &mut Output,
    ) -> Result<Option<Duration>, Failure> {
        let Some(round_trip) = self.round_trip else { return Ok(None) };
        let (window, mut sample) = (self.sizes[case].window, None);
        let mut wanted = Depth::of(round_trip, &probe.samples);
        loop {
            let room = self.make_room(wanted.needed.saturating_mul(window), output)? / window;
            let (depth, before) = (wanted.ample.min(room), self.depths[case]);
            if depth <= before + before / 4 {
                return Ok(sample);
            }
            self.depths[case] = depth;
            let dose =
                Dose { warm_up: 1, samples: 2 * depth, shrink: 1, patience: round_trip * SLACK };
            let round = self.measure(case, series, dose)?;
            sample = Some(round.elapsed.div_f64(dose.samples as f64));
            wanted = Depth::of(round_trip, &round.samples);
        }
    }

    fn measure(&mut self, case: usize, series: &mut Series, dose: Dose) -> Result<Round, Failure> {
        let (Planned { test, op, .. }, message) = (self.planned, self.sizes[case]);
        let depth = self.depths[case];
        // The warm-up must fill the queues once.
        let dose = Dose { warm_up: dose.warm_up.max(depth - 1), ..dose };
        let (step, outcomes) = self.step(message, depth, dose, false)?;
        series.conditions = self.conditions(&outcomes);
        series.in_flight = test.pattern.is_stream().then_some(depth * message.window);
        let round = figures::round(test, *op, &step, &outcomes);
        if test.shape != Shape::Loaded {
            return Ok(round);
        }
        let (step, outcomes) = self.step(message, depth, dose, true)?;
        Ok(Round { idle: Some(round.samples), ..figures::round(test, *op, &step, &outcomes) })
    }
}
