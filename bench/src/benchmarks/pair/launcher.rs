//! The launcher's side of a test between pairs.

use super::in_flight::{self, Depth, Limit};
use super::plan::{Message, Plan, Planned};
use super::roles::Roles;
use crate::benchmarks::figures;
use crate::benchmarks::layout::Layout;
use crate::catalog::{Effort, Op, Shape, Style};
use crate::cli::name_of;
use crate::control::{Phase, Requests, each};
use crate::driver::{Adjustment, Benchmark, Case, Counts, FILL_RATE, Measured, SLACK, StepKind};
use crate::exit::{Failure, refuse_if};
use crate::job::Job;
use crate::measure::timer::LONG_PAUSE;
use crate::output::Output;
use crate::protocol::pair::{Addresses, Handling, PairReply, Role, Setup, Step};
use crate::transport::Needs;
use fabbench_fabric::verbs;
use fabbench_results::{Condition, Memory, Round, Series, text};
use std::collections::BTreeMap;
use std::time::Duration;

/// What the other pairs of a loaded test stream: (size, window).
const LOAD: (usize, u64) = (256 << 10, 8);

/// One test on one group of ranks.
pub struct PairBenchmark<'a> {
    plan: &'a Plan,
    planned: &'a Planned,
    roles: Roles,
    /// Those of the planned sizes that the transport can carry.
    sizes: Vec<Message>,
    handling: Handling,
    /// The windows in flight, for each of the sizes.
    depths: Vec<u64>,
    /// The messages in flight that each link's queues were asked to hold. 0 if the plan fixes that.
    queues: u64,
    /// On the idle link, if what is in flight is sized by it.
    round_trip: Option<Duration>,
    /// What keeps the link from being full, with the largest size at which it does.
    limits: BTreeMap<Limit, usize>,
    /// Changes each rank's verbs settings.
    pub tune: &'a dyn Fn(&mut verbs::Config),
}

impl<'a> PairBenchmark<'a> {
    pub fn new(job: &Job, plan: &'a Plan, planned: &'a Planned, roles: Roles) -> Self {
        let addresses = match planned.stepped_addresses && job.capabilities().steps_addresses {
            true if planned.op.is_atomic() => Addresses::SteppedEvenly,
            true => Addresses::Stepped,
            false if planned.test.is_mpi_one_sided() => Addresses::Apart,
            false => Addresses::Same,
        };
        // Shared memory has no delay to cover.
        let fills_link = planned.fills_link && !job.capabilities().shared_memory;
        Self {
            plan,
            planned,
            sizes: planned.sizes.clone(),
            handling: Handling { addresses, ..plan.handling },
            depths: vec![planned.depth; planned.sizes.len()],
            queues: if fills_link {
                in_flight::FIRST_QUEUES.div_ceil(most_partners(&roles))
            } else {
                0
            },
            round_trip: None,
            limits: BTreeMap::new(),
            roles,
            tune: &|_| (),
        }
    }

    /// The columns of one size's row.
    pub fn series(&self, job: &Job, label: &str, message: &Message) -> Series {
        let (Planned { test, op, .. }, handling) = (self.planned, self.handling);
        let (leaders, followers) = (self.side(true), self.side(false));
        let directions = test.pattern.directions(*op) as usize;
        let (sources, targets) = (job.hosts_of(&leaders), job.hosts_of(&followers));
        // Ranks that share a host reach each other faster than its port's rate.
        let cables = job.count_cables(&leaders).min(job.count_cables(&followers));
        let links = cables * usize::from(sources.is_disjoint(&targets));
        let line_rate =
            job.line_rate(&self.ranks()).filter(|_| links > 0 && test.pattern.is_stream());
        let mut conditions = handling.conditions(job.capabilities().shared_memory);
        conditions.insert_if(self.planned.default_window, Condition::DefaultWindow);
        conditions.insert_if(
            test.is_mpi_one_sided() && test.style == Style::Imb,
            Condition::NonAggregate,
        );
        if test.is_mpi_one_sided() && test.style == Style::Osu && job.capabilities().needs_mpi {
            conditions.insert(Condition::WindowCreation("mpi_win_allocate".into()));
            conditions.insert(Condition::Synchronization("mpi_win_flush".into()));
        }
        conditions.extend(self.rate().map(Condition::Paced));
        let [near, far] = [&leaders, &followers].map(|side| job.memory_kind(side));
        let (src, dst) = if *op == Op::Read { (far, near) } else { (near, far) };
        Series {
            memory: Memory { src, dst },
            test: test.name.to_owned(),
            op: name_of(op),
            src: job.labels(&leaders),
            dst: job.labels(&followers),
            size_bytes: message.bytes as u64,
            window: test.pattern.is_stream().then_some(message.window),
            in_flight: test.pattern.is_stream().then_some(message.window * self.planned.depth),
            sample: figures::sample_kind(test.pattern, *op),
            conditions,
            verify: name_of(&handling.verify),
            line_rate_gbit_s: line_rate.map(|rate| rate * (links * directions) as f64),
            ..job.series(&self.ranks(), label)
        }
    }

    fn side(&self, leads: bool) -> Vec<usize> {
        self.roles.iter().filter(|(_, role)| role.leads == leads).map(|(rank, _)| *rank).collect()
    }

    /// Exchanges a second, if this test is paced.
    fn rate(&self) -> Option<u64> {
        self.plan.rate.filter(|_| self.planned.test.pattern.is_paced())
    }

    /// Between the intended starts of paced exchanges.
    fn interval(&self) -> Duration {
        self.rate().map_or(Duration::ZERO, |rate| Duration::from_secs(1).div_f64(rate as f64))
    }

    /// Every (size, window) that a rank will meet.
    fn shapes(&self, role: &Role) -> impl Iterator<Item = (usize, u64)> {
        self.sizes.iter().map(move |message| self.shape(role, (message.bytes, message.window)))
    }

    fn shape(&self, role: &Role, measured: (usize, u64)) -> (usize, u64) {
        match role.load_for {
            Some(_) if self.planned.op.is_atomic() => (measured.0, LOAD.1),
            Some(_) => LOAD,
            None => measured,
        }
    }

    fn depth(&self, role: &Role, measured: u64) -> u64 {
        if role.load_for.is_some() && !self.handling.touches_data() { 2 } else { measured }
    }

    /// The size of each of a rank's buffers.
    fn capacity(&self, role: &Role) -> usize {
        let handling = self.handling;
        let capacity = |(size, window)| Layout::new(size, window, handling).capacity(handling);
        self.shapes(role).map(capacity).max().unwrap_or(0)
    }

    fn memory(&self, role: &Role) -> usize {
        let (send_buffers, receive_buffers) = role.buffers(self.planned.op, self.handling);
        self.capacity(role).saturating_mul((send_buffers + receive_buffers) * role.partners.len())
    }

    /// The most messages in flight on a link. Queues on an adapter take locked memory, so they grow
    /// only into what the buffers leave of it.
    fn most_in_flight(&self, job: &Job) -> u64 {
        let each = in_flight::locked_bytes(job.capabilities().datagrams);
        let fitting = self.roles.iter().filter_map(|(rank, role)| {
            let locked = if job.gpu(*rank).is_some() { 0 } else { self.memory(role) };
            let spare = job.memlock(*rank)?.saturating_sub(locked as u64);
            Some(spare / each)
        });
        let on_adapter = job.max_in_flight(&self.ranks()).is_some();
        let most = fitting.filter(|_| on_adapter).fold(in_flight::MOST, u64::min);
        ((1 << most.max(1).ilog2()) / most_partners(&self.roles)).max(self.queues)
    }

    /// Leaves out default sizes that the transport cannot carry, and refuses named ones.
    fn fit_sizes(&mut self, job: &Job, output: &mut Output) -> Result<(), Failure> {
        let limit = job.max_message(&self.ranks());
        let Some(over) = self.sizes.iter().find(|message| message.bytes > limit) else {
            return Ok(());
        };
        let [most, asked] = [limit, over.bytes].map(|bytes| text::size(bytes as u64));
        let why =
            if job.capabilities().datagrams { "the path's MTU" } else { "the device's limit" };
        let (transport, hosts) = (job.transport, self.between(job));
        refuse_if(
            self.plan.sizes_named || self.sizes[0].bytes > limit,
            format_args!(
                "{transport} carries at most {most} in a message {hosts} ({why}), not {asked}. Give smaller --sizes"
            ),
        )?;
        self.sizes.retain(|message| message.bytes <= limit);
        output.note(format!("sizes above {most} are left out: that is {why}"))
    }

    /// Refuses a window that the queues cannot hold, unless the user chose their depth too.
    fn check_window(&self, job: &Job) -> Result<(), Failure> {
        let window = self.sizes.iter().map(|message| message.window).max().unwrap_or(1);
        let most =
            job.max_in_flight(&self.ranks()).map_or(window, |room| room / self.planned.depth);
        let hosts = self.between(job);
        refuse_if(
            window > most && !self.plan.queues_named,
            format_args!(
                "the queues {hosts} hold a window of at most {most} messages, not {window}. Give a smaller --window"
            ),
        )
    }

    /// Notes the limits that deeper queues would not remove.
    fn note_limits(&mut self, job: &Job, case: usize, wanted: Depth, windows_in_a_round: u64) {
        let bytes = self.sizes[case].bytes;
        // Each round waits once for a round trip, which must be under a twentieth of it.
        if windows_in_a_round / 10 < wanted.needed - 2 {
            self.limits.insert(Limit::ShortRounds, bytes);
        }
        if let Some((reads, gigabits)) = self.most_reads(job).zip(job.line_rate(&self.ranks()))
            && let Some(round_trip) = self.round_trip.filter(|_| self.planned.op == Op::Read)
            && 8.0 * reads as f64 * (bytes as f64) < gigabits * 1e9 * round_trip.as_secs_f64()
        {
            self.limits.insert(Limit::Reads(reads), bytes);
        }
    }

    /// The reads or atomics that the adapters keep in flight, if the test has any.
    fn most_reads(&self, job: &Job) -> Option<u64> {
        let reads = self.roles.iter().filter_map(|(rank, _)| job.description(*rank)?.max_reads);
        reads.min().filter(|_| self.planned.op.fetches())
    }

    fn between(&self, job: &Job) -> String {
        match &self.roles[..] {
            [(one, _), (other, _)] => {
                format!("between {} and {}", job.label(*one), job.label(*other))
            }
            all => format!("on {} ranks", all.len()),
        }
    }

    fn step(&self, role: &Role, counts: Counts, seed: u64) -> Step {
        let (Message { bytes, window, .. }, depth) =
            (self.sizes[counts.case], self.depths[counts.case]);
        let (bytes, window, depth) = match counts.kind {
            StepKind::RoundTrip => (bytes.min(8), 1, 1),
            _ => (bytes, window, depth),
        };
        let shrink = if self.planned.op.is_atomic() { 1 } else { counts.shrink.div_ceil(window) };
        let (size, window) =
            self.shape(role, (bytes.div_ceil(shrink as usize), window.div_ceil(counts.shrink)));
        // The warm-up must fill the queues once.
        let (warm_up, samples) = if role.load_for.is_some() {
            (2, 0)
        } else {
            (counts.warm_up.max(depth - 1), counts.samples)
        };
        let (depth, capacity) = (self.depth(role, depth), self.capacity(role));
        Step {
            size,
            window,
            depth,
            warm_up,
            samples,
            seed,
            capacity,
            loaded: counts.kind == StepKind::Loaded,
        }
    }
}

fn most_partners(roles: &Roles) -> u64 {
    roles.iter().map(|(_, role)| role.partners.len() as u64).max().unwrap_or(1)
}

impl Benchmark for PairBenchmark<'_> {
    type Setup = Setup;
    type Step = Step;
    type Timing = PairReply;

    fn name(&self) -> &str {
        self.planned.test.name
    }

    fn ranks(&self) -> Vec<usize> {
        self.roles.iter().map(|(rank, _)| *rank).collect()
    }

    fn prepare(&mut self, job: &mut Job, output: &mut Output) -> Result<(), Failure> {
        [true, false].iter().try_for_each(|&leads| job.check_memory_kind(&self.side(leads)))?;
        job.check_memory(self.roles.iter().map(|(rank, role)| (*rank, self.memory(role) as u64)))?;
        let leaders = self.roles.iter().filter(|(_, role)| role.leads && job.hosts.len() > 1);
        let mut pairs = leaders.map(|(rank, role)| (*rank, role.partners[0]));
        match pairs.find(|&(rank, partner)| job.share_a_host(rank, partner)) {
            Some((rank, partner)) => output.warn(format!(
                "in {}, ranks {rank} and {partner} are both on {}: their traffic crosses no link",
                self.name(),
                job.label(rank)
            )),
            None => Ok(()),
        }
    }

    fn setups(&self, job: &Job) -> Result<Requests<Setup>, Failure> {
        Ok(each(self.roles.iter().map(|(rank, role)| {
            let window = self.shapes(role).map(|(_, window)| window).max().unwrap_or(1);
            let in_flight = self.queues.max(window * self.depth(role, self.planned.depth));
            let mut transport =
                job.config(*rank, Needs { buffer_bytes: self.memory(role), in_flight });
            if let Some(config) = transport.verbs_mut() {
                // Incast and a load are meant to share one port.
                config.rail.take_if(|_| self.planned.test.shape != Shape::AllPairs);
                (self.tune)(config);
            }
            let setup = Setup {
                transport,
                posts_receives_early: job.capabilities().needs_posted_receives,
                role: role.clone(),
                op: self.planned.op,
                handling: self.handling,
                interval: self.interval(),
            };
            (*rank, setup)
        })))
    }

    fn cases(&mut self, job: &Job, output: &mut Output) -> Result<Vec<Case>, Failure> {
        self.fit_sizes(job, output)?;
        self.check_window(job)?;
        let windows = self.planned.depth * self.side(true).len() as u64;
        let case = |message: &Message| Case {
            series: self.series(job, output.label(), message),
            effort: message.effort,
            bytes_per_sample: (message.bytes as u64).saturating_mul(message.window * windows),
        };
        Ok(self.sizes.iter().map(case).collect())
    }

    fn has_load(&self) -> bool {
        self.planned.test.shape == Shape::Loaded
    }

    fn sleeps(&self) -> bool {
        self.interval() >= LONG_PAUSE
    }

    fn needs_round_trip(&self) -> bool {
        self.queues > 0
    }

    fn note_round_trip(&mut self, round_trip: Duration, cases: &mut [Case]) {
        self.round_trip = Some(round_trip);
        for case in cases.iter_mut().filter(|_| !self.plan.effort_named) {
            case.effort = case.effort.covering(round_trip, self.plan.rounds);
        }
    }

    /// Keeps more windows in flight, in deeper queues if need be, until they cover the round trip.
    fn adjust(&mut self, job: &Job, case: usize, latest: &Round) -> Option<Adjustment> {
        let (round_trip, window) = (self.round_trip?, self.sizes[case].window);
        let time_limit = round_trip * SLACK;
        let probe = |samples: u64| {
            let counts = Counts::new(case, samples.max(in_flight::LEAST_WINDOWS));
            Some(Adjustment::Probe(Counts { warm_up: 1, time_limit, ..counts }))
        };
        // A round cannot have more windows in flight than it has.
        let in_a_round = match self.sizes[case].effort {
            Effort::Samples { count, .. } => count.div_ceil(self.plan.rounds),
            Effort::Time(_) => u64::MAX,
        };
        let can_grow = in_a_round > self.depths[case];
        if can_grow && in_flight::are_too_few(&latest.samples, self.side(true).len() as u64) {
            return probe(0);
        }
        let wanted = Depth::of(round_trip, &latest.samples);
        self.note_limits(job, case, wanted, in_a_round);
        if !can_grow {
            return None;
        }
        let needed = wanted.needed.min(in_a_round).saturating_mul(window);
        let (most, room) = (self.most_in_flight(job), job.max_in_flight(&self.ranks()));
        // Queues that hold less than was asked have met the device's limit, or the user's.
        if room.is_some_and(|room| needed > room && room >= self.queues) && self.queues < most {
            self.queues = needed.min(most).next_power_of_two().min(most);
            return Some(Adjustment::Reconnect);
        }
        let room = room.unwrap_or(in_flight::MOST).min(most) / window;
        let (depth, before) = (wanted.ample.min(room).min(in_a_round), self.depths[case]);
        if depth <= before + before / 4 {
            if wanted.needed / 2 > before && room < in_a_round {
                self.limits.insert(Limit::Queues, self.sizes[case].bytes);
            }
            return None;
        }
        self.depths[case] = depth;
        probe(2 * depth)
    }

    fn limitations(&self, job: &Job) -> Vec<String> {
        let (test, hosts) = (self.name(), self.between(job));
        let explain = |(limit, &size): (&Limit, &usize)| {
            let why = limit.explain(&text::size(size as u64), self.round_trip?);
            Some(format!("in {test} {hosts}, {why}"))
        };
        self.limits.iter().filter_map(explain).collect()
    }

    fn steps(&self, job: &Job, counts: Counts, seed: u64) -> (Phase, Requests<Step>) {
        let working = || {
            self.roles
                .iter()
                .filter(|(_, role)| counts.kind == StepKind::Loaded || role.load_for.is_none())
        };
        let mut steps: Requests<Step> = Vec::new();
        for (rank, role) in working() {
            match (self.step(role, counts, seed), steps.last_mut()) {
                (step, Some((ranks, same))) if step == *same => ranks.push(*rank),
                (step, _) => steps.push((vec![*rank], step)),
            }
        }
        let capacity = steps.iter().map(|(_, step)| step.capacity).max().unwrap_or(0);
        let filling = Duration::from_secs_f64(capacity as f64 / FILL_RATE);
        let size = text::size(steps[0].1.size as u64);
        let doing = format!("measuring {} at size {size} {}", self.name(), self.between(job));
        // The follower of a paced test sees nothing between one exchange and the next.
        let time_limit = counts.time_limit.max(filling).max(self.interval() * SLACK);
        (Phase { doing, time_limit }, steps)
    }

    fn figures(&self, job: &Job, counts: Counts, mut replies: Vec<PairReply>) -> Measured {
        let step = self.step(&self.roles[0].1, counts, 0);
        let round = figures::pair(&self.planned.test, self.planned.op, &step, &replies);
        let room = job.max_in_flight(&self.ranks()).unwrap_or(u64::MAX);
        let room = self.most_reads(job).map_or(room, |reads| reads.min(room));
        let posted = step.depth.min(step.samples) * step.window;
        let in_flight = self.planned.test.pattern.is_stream().then_some(posted.min(room));
        Measured {
            wall_time: round.elapsed,
            round,
            condition: replies[0].arrival.take(),
            in_flight,
        }
    }
}
