//! The executor, with ranks as threads.

use crate::{TIMEOUT, every_algorithm};
use fabbench_fabric::collective::{
    Algorithm, Call, Check, Collective, Datatype, Operator, Program, Reduction, Routed, Schedule,
    Spread, routed,
};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::tcp::{self, Tcp};
use fabbench_fabric::{
    Burst, ErrorKind, Mailbox, Messaging, ThreadMailbox, Transport, conformance, exchange,
};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// Every algorithm at sizes on both sides of the transports' limits, with reductions in turn.
fn schedules(ranks: usize, rank: usize) -> Vec<Schedule> {
    let cases = every_algorithm().flat_map(|pair| [8, 264, 20_008].map(|size| (pair, size)));
    let schedule = |(turn, ((collective, algorithm), size)): (usize, _)| {
        let reduction =
            Reduction { operator: Operator::ALL[turn / 4 % 3], datatype: Datatype::ALL[turn % 4] };
        let (root, spread) = (turn % ranks, Spread::Uneven);
        Schedule::new(&Call { collective, ranks, size, root, reduction, spread }, algorithm, rank)
    };
    cases.enumerate().map(schedule).collect::<Result<_, _>>().unwrap()
}

pub fn verify_all<T: Messaging>(ranks: usize, config: impl Fn(usize) -> T::Config + Sync) {
    ThreadMailbox::run(ranks, TIMEOUT, |mailbox| {
        let schedules = schedules(ranks, mailbox.rank());
        let peers = Vec::from_iter(BTreeSet::from_iter(schedules.iter().flat_map(Schedule::peers)));
        let mut transport = T::connect(&config(mailbox.rank()), mailbox, &peers).unwrap();
        let footprint = schedules.iter().map(Schedule::footprint).max().unwrap();
        let mut buffer = transport.allocate(footprint).unwrap().lend();
        for (schedule, seed) in schedules.iter().zip(0..) {
            let (check, mut program) =
                (Check::new(schedule, seed), Program::new(schedule, &peers).unwrap());
            check.prepare(buffer.borrow_back().unwrap());
            program.run_until(&mut transport, &mut buffer, Instant::now() + TIMEOUT).unwrap();
            check.verify(buffer.borrow_back().unwrap()).unwrap();
        }
        exchange(mailbox, &peers, |_| ()).unwrap();
    });
}

#[test]
fn every_algorithm_is_right_on_shm() {
    [1, 2, 5].into_iter().for_each(|ranks| verify_all::<Shm>(ranks, |_| shm::Config::default()));
}

#[test]
fn every_algorithm_is_right_on_tcp() {
    verify_all::<Tcp>(3, |_| tcp::Config::loopback());
}

fn routes(neighbours: Vec<usize>) -> routed::Config<shm::Config, tcp::Config> {
    routed::Config { local: shm::Config::default(), remote: tcp::Config::loopback(), neighbours }
}

#[test]
fn every_algorithm_is_right_when_only_some_peers_are_local() {
    let hosts = [0, 0, 1, 2, 1];
    verify_all::<Routed<Shm, Tcp>>(hosts.len(), |rank| {
        routes((0..hosts.len()).filter(|&other| hosts[other] == hosts[rank]).collect())
    });
}

#[test]
fn routing_conforms_either_way() {
    for config in [routes(vec![0, 1]), routes(vec![])] {
        ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            conformance::messaging::<Routed<Shm, Tcp>>(&config, mailbox).unwrap()
        });
    }
}

#[test]
fn a_program_refuses_a_buffer_that_it_cannot_have_and_gives_up_on_a_silent_peer() {
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let peers = [1 - mailbox.rank()];
        let mut shm = Shm::connect(&shm::Config::default(), mailbox, &peers).unwrap();
        if mailbox.rank() == 1 {
            return;
        }
        let call = Call::new(Collective::Allreduce, 2, 64);
        let schedule = Schedule::new(&call, Algorithm::Ring, 0).unwrap();
        assert!(Program::new(&schedule, &[]).is_err());
        let mut program = Program::new(&schedule, &peers).unwrap();
        let [mut short, mut busy, mut free] =
            [1, 0, 0].map(|less| shm.allocate(schedule.footprint() - less).unwrap().lend());
        shm.recv(0, &busy, Burst::of(1)).unwrap();
        let deadline = Instant::now() + Duration::from_millis(10);
        let mut failure =
            |buffer| program.run_until(&mut shm, buffer, deadline).unwrap_err().kind();
        assert_eq!(failure(&mut short), ErrorKind::InvalidInput);
        assert_eq!(failure(&mut busy), ErrorKind::InvalidInput);
        assert_eq!(failure(&mut free), ErrorKind::TimedOut);
    });
}
