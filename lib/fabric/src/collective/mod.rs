//! Collective operations on any [`Messaging`](crate::Messaging) transport.
//!
//! A [`Call`] says what the ranks do together. An [`Algorithm`] turns it into one [`Schedule`] per
//! rank, without touching a transport, and a [`Program`] runs a schedule. [`Check`] makes inputs
//! and knows what must come out, and [`CommonClock`] lets all ranks start at one instant.
//!
//! ```
//! use fabbench_fabric::collective::{Algorithm, Call, Check, Collective, Program, Schedule};
//! use fabbench_fabric::shm::{Config, Shm};
//! use fabbench_fabric::{Mailbox, Result, ThreadMailbox, Transport};
//! use std::time::{Duration, Instant};
//!
//! let call = Call::new(Collective::Allreduce, 3, 4096);
//! let timeout = Duration::from_secs(60);
//! let results = ThreadMailbox::run(call.ranks, timeout, |mailbox| -> Result<()> {
//!     let schedule = Schedule::new(&call, Algorithm::auto(&call), mailbox.rank())?;
//!     let peers = Vec::from_iter(schedule.peers());
//!     let mut shm = Shm::connect(&Config::default(), mailbox, &peers)?;
//!     let mut buffer = shm.allocate(schedule.footprint())?.lend();
//!
//!     let check = Check::new(&schedule, 1);
//!     check.prepare(buffer.borrow_back()?);
//!     Program::new(&schedule, &peers)?.run_until(&mut shm, &mut buffer, Instant::now() + timeout)?;
//!     check.verify(buffer.borrow_back()?)
//! });
//! assert!(results.iter().all(Result::is_ok));
//! ```
//!
//! Two transports made of others serve jobs of many ranks: [`Routed`] reaches ranks on the same host
//! through shared memory, and [`Credited`] lets a rank send before its peer has posted the receive.

mod algorithms;
mod builder;
mod call;
mod check;
mod clock;
pub mod credited;
mod program;
mod reduction;
pub mod routed;
mod schedule;

pub use algorithms::Algorithm;
pub use call::{Call, Collective, MAX_RANKS, Spread};
pub use check::Check;
pub use clock::{Agreement, CommonClock, Conversion, LocalClock, Synchronisation};
pub use credited::Credited;
pub use program::{Executor, InProgress, Program, Wait};
pub use reduction::{Datatype, Operator, Reduction, vector_instructions};
pub use routed::Routed;
pub use schedule::{Schedule, Step};
