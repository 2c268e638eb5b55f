//! A program that has run once runs again without allocating.

use crate::TIMEOUT;
use fabbench_fabric::collective::{Algorithm, Call, Collective, Credited, Program, Schedule};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{Mailbox, ThreadMailbox, Transport};
use std::time::Instant;

#[test]
fn only_the_first_run_allocates() {
    for size in [8, 4096] {
        let call = Call::new(Collective::Allreduce, 2, size);
        ThreadMailbox::run(2, TIMEOUT, |mailbox| {
            let schedule = Schedule::new(&call, Algorithm::Rabenseifner, mailbox.rank()).unwrap();
            let peers = Vec::from_iter(schedule.peers());
            let config = shm::Config::default();
            let mut transport = Credited::<Shm>::connect(&config, mailbox, &peers).unwrap();
            let mut buffer = transport.allocate(schedule.footprint()).unwrap().lend();
            let mut program = Program::new(&schedule, &peers).unwrap();
            let mut run = |_| {
                program.run_until(&mut transport, &mut buffer, Instant::now() + TIMEOUT).unwrap();
            };
            let counts = [1, 49].map(|runs| {
                allocation_counter::measure(|| (0..runs).for_each(&mut run)).count_total
            });
            assert!(counts[0] > 0, "the allocator is not counting");
            assert_eq!(counts[1], 0);
        });
    }
}
