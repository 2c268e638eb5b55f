//! The all-ranks engine: its formulas from made-up times, and its loops with threads as ranks.

use crate::benchmarks::all_ranks::extremes::{self, Collector};
use crate::benchmarks::all_ranks::runner::{RankPlan, Runner};
use crate::benchmarks::all_ranks::{collective, rank};
use crate::benchmarks::figures;
use crate::catalog::exchange::ExchangePattern;
use crate::measure::payload::Verify;
use crate::measure::timer::Timer;
use crate::protocol::all_ranks::{
    Exchange, Method, Operation, OverlapFormula, Overlapped, Plan, Step, Timing, Work,
};
use crate::protocol::pair::{Addresses, Handling};
use fabbench_fabric::collective::{Algorithm, Call, Collective, Executor, InProgress, Schedule};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    ThreadMailbox, Transport,
};
use fabbench_results::{Round, Row, Series};
use quanta::{Clock, Mock};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// The replies after 100 iterations, each of which takes `nanos(rank, iteration)` on each rank.
fn timings(ranks: usize, divisor: u64, nanos: fn(usize, u64) -> u64) -> Vec<Timing> {
    const BYTES: usize = 100 * extremes::ENTRY_BYTES;
    let (mut output, mut timings) = ([i64::MIN; BYTES / 8], Vec::new());
    for rank in 0..ranks {
        let times: Vec<u64> = (0..100).map(|iteration| nanos(rank, iteration)).collect();
        timings.push(Timing { own_nanos: times.iter().sum(), ..Timing::default() });
        let mut input = [0; BYTES];
        extremes::encode(rank, &times, &[], &mut input);
        for (most, &entry) in output.iter_mut().zip(input.as_chunks().0) {
            *most = i64::from_ne_bytes(entry).max(*most);
        }
    }
    let mut collector = Collector::new(ranks, divisor);
    collector.add(output.map(i64::to_ne_bytes).as_flattened(), 100);
    timings[0].extremes = Some(collector.finish());
    timings
}

fn made_up(work: Work, ranks: usize, divisor: u64, nanos: fn(usize, u64) -> u64) -> Round {
    figures::all_ranks(&work, timings(ranks, divisor, nanos), true)
}

type Loop = fn(&mut Runner<Instrumented>, &Step) -> Result<Timing>;

/// Runs one step on three ranks over shared memory, each with a fake clock. Messages of `lost_size`
/// bytes never reach their buffers. Returns the round, and the allocations of all ranks.
fn run_step(run: Loop, work: Work, samples: u64, lost_size: Option<usize>) -> Result<(Round, u64)> {
    let faults = Faults { lost_size, cancelled: Arc::default() };
    let step = Step { work, warm_up: 1, samples, seed: 1 };
    let mut results = ThreadMailbox::run(3, Duration::from_secs(60), |mailbox| {
        let plan = RankPlan::new(mailbox.rank(), &Plan { ranks: 3, works: vec![work] })?;
        let ((clock, mock), mut timing) = (Clock::mock(), None);
        let transport = Instrumented::connect(&faults, mailbox, &plan.peers)?;
        let transport = Instrumented { clock: Some(mock), ..transport };
        let mut runner = Runner::new(transport, Timer::new(clock, Arc::default(), true), plan)?;
        let allocations = allocation_counter::measure(|| timing = Some(run(&mut runner, &step)));
        let timing = timing.unwrap().inspect_err(|_| faults.cancelled.store(true, Relaxed))?;
        Ok::<_, Error>((timing, allocations.count_total))
    });
    results
        .retain(|result| !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut));
    let (timings, allocations): (Vec<_>, Vec<u64>) = results.into_iter().collect::<Result<_>>()?;
    Ok((figures::all_ranks(&work, timings, true), allocations.iter().sum()))
}

fn samples_of(work: Work, samples: u64, lost_size: Option<usize>) -> Result<u64> {
    Ok(run_step(rank::run, work, samples, lost_size)?.0.samples.count())
}

#[derive(Clone)]
struct Faults {
    lost_size: Option<usize>,
    /// Frees the other ranks once one has failed, as a launcher would.
    cancelled: Arc<AtomicBool>,
}

struct Instrumented {
    shm: Shm,
    faults: Faults,
    bin: Lent,
    /// Each send takes a microsecond.
    clock: Option<Arc<Mock>>,
}

impl Instrumented {
    fn unless_cancelled(&self, done: bool) -> Result<bool> {
        if self.faults.cancelled.load(Relaxed) {
            Err(Error::new(ErrorKind::TimedOut, "cancelled"))
        } else {
            Ok(done)
        }
    }
}

impl Transport for Instrumented {
    type Config = Faults;

    fn connect(faults: &Faults, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let shm = Shm::connect(&shm::Config::default(), mailbox, peers)?;
        Ok(Self {
            shm,
            faults: faults.clone(),
            clock: None,
            bin: Buffer::new(faults.lost_size.unwrap_or(0))?.lend(),
        })
    }

    fn describe(&self) -> Description {
        self.shm.describe()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.shm.allocate(len)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.shm.register(buffer)
    }

    fn progress(&mut self) -> Result<()> {
        self.shm.progress()
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.shm.poll_sent(sent).and_then(|done| self.unless_cancelled(done))
    }
}

// SAFETY: every report is that of `Shm`.
unsafe impl Messaging for Instrumented {
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        self.clock.iter().for_each(|clock| clock.increment(1000));
        self.shm.send(link, buffer, burst)
    }

    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        if self.faults.lost_size == Some(burst.len) {
            return self.shm.recv(link, &self.bin, burst.at(0));
        }
        self.shm.recv(link, buffer, burst)
    }

    fn poll_received(&mut self, received: Received) -> Result<bool> {
        self.shm.poll_received(received).and_then(|done| self.unless_cancelled(done))
    }
}

pub fn operation(collective: Collective, ranks: usize, verify: Verify) -> Operation {
    let call = Call::new(collective, ranks, 1000);
    Operation { call, algorithm: Algorithm::auto(&call), method: Method::CommonStart, verify }
}

fn after_barrier(collective: Collective, ranks: usize, verify: Verify) -> Work {
    let method = Method::AfterBarrier;
    Work::Collective(Operation { method, ..operation(collective, ranks, verify) })
}

fn late(collective: Collective, time: fn(usize, u64) -> u64) -> Option<u32> {
    made_up(after_barrier(collective, 5, Verify::Ends), 5, 1, time).late_rank
}

#[test]
fn a_stall_that_moves_between_ranks_is_in_every_sample_though_means_hide_it() {
    let work = Work::Collective(operation(Collective::Allreduce, 4, Verify::Ends));
    let moving = |rank, iteration| if iteration as usize % 4 == rank { 5000 } else { 1000 };
    let series = Series { test: "allreduce".into(), ranks: 4, ..Series::default() };
    let row = Row::of(&series, &[made_up(work, 4, 1, moving)]);
    assert_eq!((row.samples, row.min_us, row.mean_us), (Some(100), Some(5.0), Some(5.0)));
    assert_eq!([row.rank_min_us, row.rank_avg_us, row.rank_max_us], [Some(2.0); 3]);
    assert_eq!((row.bandwidth_mb_s, row.bus_bandwidth_mb_s), (Some(200.0), Some(300.0)));
    assert_eq!(row.late_rank, None);
}

#[test]
fn overlap_is_of_the_ranks_averages_in_osu_and_of_the_longest_rank_in_imb() {
    for (formula, figures) in
        [(OverlapFormula::Osu, [3.0, 4.0, 5.5, 50.0]), (OverlapFormula::Imb, [4.0, 5.0, 8.0, 20.0])]
    {
        let mut timings = timings(2, 1, |rank, _| [2000, 4000][rank]);
        for (timing, [compute, overall]) in timings.iter_mut().zip([[3, 3], [5, 8]]) {
            let [compute_nanos, overall_nanos] = [compute * 100_000, overall * 100_000];
            timing.overlapped = Some(Overlapped { compute_nanos, overall_nanos });
        }
        let method = Method::NonBlocking(formula);
        let work = Operation { method, ..operation(Collective::Bcast, 2, Verify::Off) };
        let round = figures::all_ranks(&Work::Collective(work), timings, true);
        let series = Series { rank_means_only: true, ranks: 2, ..Series::default() };
        let row = Row::of(&series, &[round]);
        assert_eq!(row.rank_min_us, (formula == OverlapFormula::Osu).then_some(2.0));
        assert_eq!(
            [row.mean_us, row.compute_us, row.overall_us, row.overlap_pct],
            figures.map(Some)
        );
    }
}

#[test]
fn a_rank_is_named_if_it_finishes_late_or_starts_late() {
    assert_eq!(late(Collective::Allreduce, |rank, _| if rank == 3 { 300 } else { 100 }), Some(3));
    assert_eq!(late(Collective::Barrier, |rank, _| if rank == 1 { 100 } else { 300 }), Some(1));
}

#[test]
fn a_small_lag_one_long_stall_or_a_roots_work_is_not_lateness() {
    assert_eq!(late(Collective::Allreduce, |rank, _| if rank == 3 { 150 } else { 100 }), None);
    let once = |rank, at| if (rank, at) == (2, 7) { 1 << 40 } else { 100 + (rank as u64 + at) % 5 };
    assert_eq!(late(Collective::Allreduce, once), None);
    assert_eq!(late(Collective::Gather, |rank, _| if rank == 0 { 900 } else { 100 }), None);
}

#[test]
fn a_lost_message_fails_a_collective_unless_checks_are_off() {
    for (verify, passes) in [(Verify::Off, true), (Verify::Ends, false), (Verify::All, false)] {
        let work = after_barrier(Collective::Alltoall, 3, verify);
        assert_eq!(samples_of(work, 5, None).unwrap(), 5);
        match samples_of(work, 5, Some(1000)) {
            Ok(_) => assert!(passes),
            Err(error) => {
                assert!(!passes && error.cause().contains("result of alltoall is wrong"), "{error}")
            }
        }
    }
}

fn exchange(pattern: ExchangePattern, ranks: usize, verify: Verify) -> Work {
    let handling = Handling { verify, touch: false, cold_bytes: 0, addresses: Addresses::Same };
    Work::Exchange(Exchange { pattern, ranks, size: 3000, handling })
}

#[test]
fn each_formula_is_imbs() {
    // An iteration takes 12 us on one rank and 4.8 us on eleven, which is 5.4 us on average.
    for (pattern, micros, megabytes) in [
        (ExchangePattern::Sendrecv, 5.4, 500.0),
        (ExchangePattern::Exchange, 5.4, 1000.0),
        (ExchangePattern::Replace, 5.4, 3000.0),
        (ExchangePattern::Unirandom, 5.4, 3000.0),
        (ExchangePattern::Corandom, 5.4, 3000.0),
        (ExchangePattern::Birandom, 2.7, 6000.0),
        (ExchangePattern::Stencil2d, 1.35, 12_000.0),
        (ExchangePattern::Stencil3d, 0.9, 18_000.0),
    ] {
        let round =
            made_up(exchange(pattern, 12, Verify::Off), 12, pattern.divisor(), |rank, _| {
                if rank == 5 { 12_000 } else { 4800 }
            });
        let row = Row::of(&Series::default(), &[round]);
        assert_eq!(
            (row.rank_avg_us, row.bandwidth_mb_s),
            (Some(micros), Some(megabytes)),
            "{pattern:?}"
        );
        assert_eq!((row.samples, row.mean_us), (Some(100), row.rank_max_us));
    }
}

#[test]
fn a_lost_message_fails_an_exchange_unless_checks_are_off() {
    for pattern in [
        ExchangePattern::Exchange,
        ExchangePattern::Replace,
        ExchangePattern::Unirandom,
        ExchangePattern::Corandom,
    ] {
        for verify in [Verify::Off, Verify::Ends, Verify::All] {
            let work = exchange(pattern, 3, verify);
            assert_eq!(samples_of(work, 3, None).unwrap(), 3);
            let failure = samples_of(work, 3, Some(work.size())).err();
            let noticed =
                failure.is_some_and(|error| error.cause().starts_with("verification failed"));
            assert_eq!(noticed, verify != Verify::Off, "{pattern:?} with {verify:?}");
        }
    }
}

#[test]
fn a_sample_holds_the_slowest_ranks_own_sends_and_no_iteration_allocates() {
    use ExchangePattern::{Corandom, Exchange, Replace, Sendrecv, Unirandom};
    let mut cases = vec![
        // The root sends twice, and the barriers' sends are in no sample.
        (after_barrier(Collective::Bcast, 3, Verify::Ends), Some(2e6)),
        (after_barrier(Collective::Alltoall, 3, Verify::Ends), Some(2e6)),
    ];
    for verify in [Verify::Ends, Verify::All] {
        for (pattern, picos) in [(Sendrecv, 1e6), (Exchange, 2e6), (Replace, 1e6), (Corandom, 1e6)]
        {
            cases.push((exchange(pattern, 3, verify), Some(picos)));
        }
        cases.push((exchange(Unirandom, 3, verify), None));
    }
    let Work::Exchange(mut touched) = exchange(Sendrecv, 3, Verify::Ends) else { unreachable!() };
    touched.handling.touch = true;
    cases.push((Work::Exchange(touched), Some(1e6)));
    for (work, picos) in cases {
        let [(_, few), (round, many)] =
            [10, 60].map(|samples| run_step(rank::run, work, samples, None).unwrap());
        assert!(picos.is_none() || round.samples.mean_picos() == picos, "{work:?}: {round:?}");
        // Setting up allocates, and the histogram's final copy grows with its distinct values.
        assert!(many <= few + 5, "{work:?} allocates {few} times for 10 samples and {many} for 60");
    }
}

/// Stands for a library with collectives of its own, which need three tests of a microsecond each.
struct Library;
struct Request<'a>(&'a Mock, u32);

impl Executor<Instrumented> for Library {
    fn prepare(_: &mut Instrumented, _: &Schedule, _: &[usize]) -> Result<Self> {
        Ok(Self)
    }

    fn start<'a>(
        &'a mut self,
        transport: &'a mut Instrumented,
        _: &'a mut Lent,
    ) -> Result<impl InProgress + 'a> {
        Ok(Request(transport.clock.as_ref().unwrap(), 3))
    }
}

impl InProgress for Request<'_> {
    fn test(&mut self) -> Result<bool> {
        if self.1 > 0 {
            self.0.increment(1000);
            self.1 -= 1;
        }
        Ok(self.1 == 0)
    }
}

#[test]
fn an_outside_librarys_collective_is_timed_until_it_tests_complete_and_is_verified() {
    let run: Loop = |runner, step| match step.work {
        Work::Collective(operation) => collective::run::<_, Library>(runner, operation, step),
        Work::Exchange(_) => unreachable!(),
    };
    let step = |verify| run_step(run, after_barrier(Collective::Allreduce, 3, verify), 5, None);
    assert_eq!(step(Verify::Off).unwrap().0.samples.mean_picos(), Some(3e6));
    // It has moved no data.
    assert_eq!(step(Verify::Ends).err().map(|error| error.kind()), Some(ErrorKind::Corrupt));
}
