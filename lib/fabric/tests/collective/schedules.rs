//! What holds for every schedule.

use crate::simulator::Simulator;
use crate::{every_algorithm, seeded};
use fabbench_fabric::collective::{
    Algorithm, Call, Check, Collective, Datatype, MAX_RANKS, Operator, Reduction, Schedule, Spread,
    Step,
};
use proptest::prelude::*;
use proptest::sample::select;

fn prove(call: &Call, algorithm: Algorithm) {
    if let Err(why) = Simulator::new(call, algorithm).prove() {
        panic!("{algorithm} for {call:?}: {why}");
    }
}

/// Small, but every rank has a share of a vector, and not all the same.
fn awkward(collective: Collective, ranks: usize, root: usize) -> Call {
    let whole_vector = collective.reduces() || collective == Collective::Bcast;
    let size = if whole_vector { 4 * (ranks + ranks / 2) } else { 3 };
    Call { root, spread: Spread::Uneven, ..Call::new(collective, ranks, size) }
}

fn calls() -> impl Strategy<Value = (Call, Algorithm)> {
    let reductions = (select(&Operator::ALL[..]), select(&Datatype::ALL[..]))
        .prop_map(|(operator, datatype)| Reduction { operator, datatype });
    let spreads = select(&[Spread::Even, Spread::Uneven][..]);
    let pairs = select(Vec::from_iter(every_algorithm()));
    (pairs, 1..=64_usize, 0..150_usize, 0..64_usize, reductions, spreads).prop_map(
        |((collective, algorithm), ranks, units, root, reduction, spread)| {
            let call = Call { collective, ranks, size: 0, root: root % ranks, reduction, spread };
            (Call { size: units * call.unit(), ..call }, algorithm)
        },
    )
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_call_gives_its_result_without_buffering((call, algorithm) in calls()) {
        prove(&call, algorithm);
    }

    #[test]
    fn auto_picks_an_algorithm_that_the_collective_has(
        collective in select(&Collective::ALL[..]), ranks in 1..300_usize, power in 0..26_u32,
    ) {
        let chosen = Algorithm::auto(&Call::new(collective, ranks, 1_usize << power));
        prop_assert!(Algorithm::of(collective).any(|algorithm| algorithm == chosen));
    }
}

#[test]
fn every_algorithm_is_right_for_1_to_64_ranks() {
    for (collective, algorithm) in every_algorithm() {
        (1..=64).for_each(|ranks| prove(&awkward(collective, ranks, ranks * 2 / 3), algorithm));
    }
}

#[test]
#[ignore = "long: every root of every rank count"]
fn every_root_is_right_for_1_to_64_ranks() {
    for (collective, algorithm) in every_algorithm().filter(|(c, _)| c.has_root()) {
        for ranks in 1..=64 {
            (0..ranks).for_each(|root| prove(&awkward(collective, ranks, root), algorithm));
        }
    }
}

#[test]
#[ignore = "long: simulates 4096 ranks, in about 7 GB"]
fn every_algorithm_is_right_for_4096_ranks() {
    for (collective, algorithm) in every_algorithm() {
        prove(&awkward(collective, 4096, 1234), algorithm);
        prove(&awkward(collective, 1000, 999), algorithm);
    }
    for algorithm in Algorithm::of(Collective::Barrier) {
        [0, 1234, 4095].into_iter().for_each(|absent| holds_all_back(algorithm, 4096, absent));
    }
}

fn holds_all_back(algorithm: Algorithm, ranks: usize, absent: usize) {
    let ended =
        Simulator::new(&Call::new(Collective::Barrier, ranks, 0), algorithm).run(Some(absent));
    assert_eq!(ended, Ok(0), "{algorithm} of {ranks} ranks without rank {absent}");
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_come() {
    for algorithm in Algorithm::of(Collective::Barrier) {
        for ranks in 2..=64 {
            (0..ranks).for_each(|absent| holds_all_back(algorithm, ranks, absent));
        }
    }
}

#[test]
fn small_calls_on_many_ranks_need_few_links() {
    for collective in Collective::ALL.into_iter().filter(|collective| !collective.is_vector()) {
        let call = Call::new(collective, 4096, 8);
        for rank in [0, 1, 2048, 4095] {
            let peers = Schedule::new(&call, Algorithm::auto(&call), rank).unwrap().peers();
            assert!(peers.len() <= 24, "{collective}: {peers:?}");
        }
    }
}

#[test]
fn two_ranks_move_each_byte_once() {
    use Collective::{Allgather, Allreduce, Alltoall, Bcast};
    for (collective, local_steps) in [(Allreduce, 1), (Alltoall, 1), (Allgather, 1), (Bcast, 0)] {
        for size in [4, 1 << 20] {
            let call = Call::new(collective, 2, size);
            let schedule = Schedule::new(&call, Algorithm::auto(&call), 0).unwrap();
            let count = |kind: fn(&&Step) -> bool| schedule.steps().iter().filter(kind).count();
            assert_eq!(count(|step| matches!(step, Step::Send { .. })), 1);
            assert_eq!(
                count(|s| matches!(s, Step::Copy { .. } | Step::Reduce { .. })),
                local_steps
            );
        }
    }
}

#[test]
fn a_check_notices_any_wrong_byte_and_a_stale_result() {
    for collective in Collective::ALL.into_iter().skip(1) {
        let call = Call::new(collective, 3, 20);
        let rank = usize::from(collective == Collective::Bcast);
        let schedule = Schedule::new(&call, Algorithm::auto(&call), rank).unwrap();
        let (check, mut buffer) = (Check::new(&schedule, 1), vec![0; schedule.footprint()]);
        check.prepare(&mut buffer);
        assert!(check.verify(&buffer).is_err(), "{collective} passed without running");
        buffer[schedule.output()].iter_mut().for_each(|byte| *byte = !*byte);
        check.verify(&buffer).unwrap();
        assert!(Check::new(&schedule, 2).verify(&buffer).is_err());
        for at in schedule.input().chain(schedule.output()) {
            buffer[at] ^= 1;
            assert!(check.verify(&buffer).is_err(), "{collective}, byte {at}");
            buffer[at] ^= 1;
        }
    }
}

#[test]
fn a_call_that_makes_no_sense_is_refused() {
    let call = Call::new(Collective::Reduce, 4, 8);
    for (call, algorithm, rank, cause) in [
        (Call { ranks: 0, ..call }, Algorithm::Binomial, 0, "1 to 65536 ranks"),
        (Call { ranks: MAX_RANKS + 1, ..call }, Algorithm::Binomial, 0, "1 to 65536 ranks"),
        (Call { root: 4, ..call }, Algorithm::Binomial, 0, "from 0 to 3"),
        (Call { size: 6, ..call }, Algorithm::Binomial, 0, "whole number of f32"),
        (Call { size: usize::MAX - 3, ..call }, Algorithm::Binomial, 0, "more than any host"),
        (call, Algorithm::Bruck, 0, "reduce has no bruck"),
        (call, Algorithm::Binomial, 4, "no rank 4"),
    ] {
        let error = Schedule::new(&call, algorithm, rank).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
    }
}

#[test]
fn the_volume_is_the_vector_or_a_block_for_each_rank() {
    use Collective::*;
    let volumes = [Bcast, Reduce, Allreduce, ReduceScatter, Gather, Allgather, Alltoall]
        .map(|collective| Call::new(collective, 4, 100).volume());
    assert_eq!(volumes, [100, 100, 100, 100, 400, 400, 400]);
    let uneven = Call { spread: Spread::Uneven, ..Call::new(Alltoallv, 4, 100) };
    assert_eq!(uneven.volume(), 150 + 50 + 100 + 150);
}
