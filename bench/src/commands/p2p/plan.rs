//! What a `p2p` run will measure, checked before anything starts.

use super::Args;
use crate::benchmarks::pair::plan::{Message, Plan, Planned};
use crate::benchmarks::pair::rank::MOST_DATAGRAMS_IN_A_WINDOW;
use crate::catalog::{Op, Pattern, Shape, Style, Test};
use crate::cli::{Sizes, name_of};
use crate::exit::{Failure, refuse_if};
use crate::measure::payload::Verify;
use crate::protocol::pair::{Addresses, Handling};

const ATOMIC_BYTES: usize = 8;
/// The default sizes for many pairs, whose whole sweeps would be slow to measure and to read.
const FEW_LATENCY_SIZES: &[usize] = &[8];
const FEW_BANDWIDTH_SIZES: &[usize] = &[1 << 10, 1 << 20];

impl Plan {
    pub fn new(args: &Args) -> Result<Self, Failure> {
        let handling = Handling {
            verify: args.measure.verify,
            touch: args.touch,
            cold_bytes: args.cold_cache.unwrap_or(0),
            addresses: Addresses::Same,
        };
        let mut tests: Vec<Planned> = Vec::new();
        for test in &args.test {
            if tests.iter().all(|planned| planned.test != *test) {
                tests.push(Planned::new(*test, args, handling)?);
            }
        }
        let uses =
            |wanted: fn(Pattern) -> bool| tests.iter().any(|planned| wanted(planned.test.pattern));
        let paced = uses(Pattern::is_paced);
        refuse_if(
            paced && args.rate.is_none(),
            "paced-latency needs --rate, in exchanges a second",
        )?;
        refuse_if(!paced && args.rate.is_some(), "--rate applies only to --test paced-latency")?;
        refuse_if(
            args.window.is_some() && !uses(Pattern::is_stream),
            "--window applies only to bandwidth tests",
        )?;
        refuse_if(
            !args.pairs.is_first() && tests.iter().all(|planned| planned.test.shape != Shape::Pair),
            "--pairs applies only to tests between two ranks, such as latency, bw and bibw",
        )?;
        refuse_if(
            args.touch && handling.verify == Verify::All,
            "--verify all already touches every byte; leave out --touch",
        )?;
        check_gpu_memory(args, &tests)?;
        Ok(Self {
            tests,
            rounds: args.measure.rounds,
            handling,
            rate: args.rate,
            sizes_named: args.measure.sizes.is_some(),
            effort_named: args.measure.duration.is_some() || args.measure.iters.is_some(),
            queues_named: args.job.verbs.tx_depth.or(args.job.verbs.rx_depth).is_some(),
        })
    }

    pub fn is_one_sided(&self) -> bool {
        self.tests.iter().any(|planned| planned.op != Op::Send)
    }

    pub fn least_ranks(&self) -> usize {
        self.tests.iter().map(|planned| planned.test.least_ranks()).max().unwrap_or(2)
    }
}

/// Refuses whatever needs the CPU to reach the messages.
fn check_gpu_memory(args: &Args, tests: &[Planned]) -> Result<(), Failure> {
    if !args.job.names_gpu() {
        let has_way = args.job.verbs.gpu_registration.is_some();
        return refuse_if(has_way, "--gpu-registration applies only to --memory cuda");
    }
    let exchange = tests.iter().map(|planned| planned.test).find(|test| test.pattern().is_some());
    let needs_cpu = [
        (args.touch, "--touch"),
        (args.measure.verify == Verify::All, "--verify all"),
        (args.cold_cache.is_some(), "--cold-cache"),
        (exchange.is_some(), exchange.map_or("", |test| test.name)),
    ];
    needs_cpu.into_iter().try_for_each(|(given, what)| {
        refuse_if(
            given,
            format_args!(
                "{what} needs messages that the CPU can reach; leave it out, or pass --memory host"
            ),
        )
    })
}

impl Planned {
    pub fn check_ranks(&self, ranks: usize) -> Result<(), Failure> {
        let test = &self.test;
        let (name, least) = (test.name, test.least_ranks());
        refuse_if(ranks < least, format_args!("{name} needs at least {least} ranks, not {ranks}"))?;
        let flat = test.pattern().is_some_and(|pattern| pattern.grid(ranks).contains(&1));
        refuse_if(
            flat,
            format_args!(
                "{name} cannot make a grid of {ranks} ranks; use a multiple of {}",
                least / 2
            ),
        )?;
        let paired = matches!(test.shape, Shape::AllPairs | Shape::Loaded);
        refuse_if(
            paired && ranks % 2 == 1,
            format_args!("{name} pairs its ranks, so it needs an even number, not {ranks}"),
        )
    }

    fn new(test: Test, args: &Args, handling: Handling) -> Result<Self, Failure> {
        let op = match (test.op, args.op) {
            // perftest's atomic tests take either operation.
            (Some(implied), Some(named))
                if implied != named
                    && !(implied.is_atomic()
                        && named.is_atomic()
                        && test.style == Style::Perftest) =>
            {
                let (name, implied, named) = (test.name, name_of(&implied), name_of(&named));
                return Err(Failure::bad_input(format_args!(
                    "{name} measures {implied}, but --op is {named}"
                )));
            }
            (implied, named) => named.or(implied).unwrap_or(Op::Send),
        };
        let (first, last) =
            if op.is_atomic() { (ATOMIC_BYTES, ATOMIC_BYTES) } else { test.size_range() };
        let many_pairs = !args.pairs.is_first() && test.shape == Shape::Pair && !op.is_atomic();
        let sizes = match &args.measure.sizes {
            Some(named) => named.0.clone(),
            None if many_pairs && test.pattern.is_stream() => FEW_BANDWIDTH_SIZES.into(),
            None if many_pairs => FEW_LATENCY_SIZES.into(),
            None => Sizes::doubling(first, last).0,
        };
        refuse_if(
            op.is_atomic() && sizes != [ATOMIC_BYTES],
            "atomics are 8 bytes long; leave out --sizes",
        )?;
        let message = |bytes| {
            let window =
                args.window.filter(|_| test.pattern.is_stream()).unwrap_or(test.window(bytes));
            Message { bytes, window, effort: args.measure.effort(test.effort(op, bytes, window)) }
        };
        // A window that is being handled cannot also be in flight.
        let depth = if handling.touches_data() { 1 } else { test.depth() };
        let default_window =
            test.pattern.is_stream() && test.style == Style::Own && args.window.is_none();
        let fills_link = default_window && depth > 1;
        // Into a shared receive queue, only identical messages may use several queue pairs.
        let must_repeat = args.job.verbs.srq && args.job.verbs.qps > Some(1);
        let stepped_addresses = test.pattern.is_stream()
            && matches!(test.style, Style::Own | Style::Perftest)
            && !must_repeat;
        let planned = Self {
            test,
            op,
            depth,
            default_window,
            fills_link,
            stepped_addresses,
            sizes: sizes.into_iter().map(message).collect(),
        };
        planned.check_transport(args, handling).map(|()| planned)
    }

    fn check_transport(&self, args: &Args, handling: Handling) -> Result<(), Failure> {
        let (transport, op) = (args.job.transport, name_of(&self.op));
        if self.op != Op::Send {
            refuse_if(
                !transport.capabilities().one_sided,
                format_args!(
                    "{transport} has no one-sided operations; --op {op} needs --transport rc or mpi"
                ),
            )?;
            let name = self.test.name;
            refuse_if(
                args.job.settled_transport().capabilities().needs_mpi
                    && self.test.shape != Shape::Pair,
                format_args!("on mpi, --op {op} applies only to tests of one pair, not to {name}"),
            )?;
            refuse_if(
                self.test.pattern.is_one_at_a_time()
                    && self.op == Op::Write
                    && handling.verify == Verify::All,
                format_args!(
                    "the target of {name} learns of no write, so it cannot check each; use --verify ends"
                ),
            )?;
            refuse_if(handling.touch, "--touch applies only to --op send")?;
            refuse_if(
                !self.test.pattern.allows(self.op),
                format_args!("{} has no form with --op {op}", self.test.name),
            )?;
        }
        let several_pairs = args.job.verbs.qps.is_some_and(|count| count > 1);
        refuse_if(
            self.op == Op::CmpSwap && several_pairs,
            "each cmp-swap expects the one before it, an order that several --qps do not keep",
        )?;
        if transport.capabilities().datagrams {
            let can = self.test.shape == Shape::Pair && self.test.pattern.runs_on_datagrams();
            refuse_if(
                !can,
                format_args!(
                    "{} needs a reliable transport; ud runs latency, bw and bibw",
                    self.test.name
                ),
            )?;
            refuse_if(
                handling.touch || handling.cold_bytes > 0,
                "ud has neither --touch nor --cold-cache",
            )?;
            let too_wide = args.window.is_some_and(|window| window > MOST_DATAGRAMS_IN_A_WINDOW);
            refuse_if(
                too_wide,
                format_args!("ud takes a --window of at most {MOST_DATAGRAMS_IN_A_WINDOW}"),
            )?;
        }
        Ok(())
    }
}
