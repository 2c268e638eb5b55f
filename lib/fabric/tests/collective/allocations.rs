//! A program that has run once runs again without allocating.

use crate::PATIENCE;
use fabbench_fabric::collective::{Algorithm, Call, Collective, Credited, Program, Schedule};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{Mailbox, ThreadMailbox, Transport};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn only_the_first_run_allocates() {
    for size in [8, 4096] {
        let call = Call::new(Collective::Allreduce, 2, size);
        ThreadMailbox::run(2, PATIENCE, |mailbox| {
            let schedule = Schedule::new(&call, Algorithm::Rabenseifner, mailbox.rank()).unwrap();
            let peers = Vec::from_iter(schedule.peers());
            let config = shm::Config::default();
            let mut transport = Credited::<Shm>::connect(&config, mailbox, &peers).unwrap();
            let mut buffer = transport.allocate(schedule.footprint()).unwrap().lend();
            let mut program = Program::new(&schedule, &peers).unwrap();
            let counts = [(); 50].map(|()| {
                program.run_until(&mut transport, &mut buffer, Instant::now() + PATIENCE).unwrap();
                ALLOCATIONS.get()
            });
            assert!(counts[0] > 0, "the allocator is not counting");
            assert_eq!(counts[0], counts[49]);
        });
    }
}
