//! InfiniBand, RoCE and iWARP through libibverbs.
//!
//! [`RcTransport`] and [`UdTransport`] choose ports and addresses, and manage the queues. They are
//! built on the safe wrappers here, which can be used alone. Every object keeps those that it was
//! made from alive, so they can be dropped in any order.
//!
//! The examples use the first adapter, and do nothing on a host without one.
//!
//! # Messages over RC
//! ```
//! use fabbench_fabric::verbs::{self, Config, RcTransport};
//! use fabbench_fabric::{Burst, Mailbox, Messaging, Result, ThreadMailbox, Transport, exchange};
//! use std::time::{Duration, Instant};
//!
//! fn greet(mailbox: &mut impl Mailbox) -> Result<()> {
//!     let (peers, deadline) = ([1 - mailbox.rank()], Instant::now() + mailbox.patience());
//!     let mut rc = RcTransport::connect(&Config::default(), mailbox, &peers)?;
//!     let (mut outgoing, mut incoming) = (rc.allocate(5)?, rc.allocate(5)?.lend());
//!     outgoing.copy_from_slice(b"hello");
//!     let received = rc.recv(0, &incoming, Burst::of(5))?;
//!     exchange(mailbox, &peers, |_| ())?; // Both receives are posted.
//!     let sent = rc.send(0, &outgoing.lend(), Burst::of(5))?;
//!     rc.wait_received(received, deadline)?;
//!     rc.wait_sent(sent, deadline)?;
//!     assert_eq!(incoming.borrow_back()?, b"hello");
//!     exchange(mailbox, &peers, |_| ()).map(drop) // Neither end leaves early.
//! }
//! # let ports = verbs::ports().unwrap_or_default();
//! # if verbs::Port::choose(&ports, &Config::default()).is_err() { return }
//! ThreadMailbox::run(2, Duration::from_secs(10), |mailbox| greet(mailbox).unwrap());
//! ```
//!
//! # A datagram, with the wrappers alone
//! ```
//! use fabbench_fabric::verbs::{self, state::Unreliable, *};
//! use fabbench_fabric::{Buffer, Burst};
//! use std::time::{Duration, Instant};
//!
//! # if Port::choose(&verbs::ports().unwrap_or_default(), &Config::default()).is_err() { return Ok(()) }
//! let port = Port::choose(&verbs::ports()?, &Config::default())?;
//! let path = Path::between(&port, &port, true)?;
//! let device = Device::open(&port.device)?;
//! let domain = ProtectionDomain::new(&device)?;
//! let mut completions = CompletionQueue::new(&device, 1024)?;
//! let pair = QueuePair::<Unreliable, _>::new(&domain, &mut completions, None, &Default::default())?;
//! let mut pair = pair.init(&path)?.ready_to_receive()?.ready_to_send()?;
//! let itself = pair.add_destination(AddressHandle::new(&domain, &path)?, pair.endpoint())?;
//!
//! let mut buffer = Buffer::new(128)?;
//! domain.register(&mut buffer, MemoryOptions::default())?;
//! buffer[64..69].copy_from_slice(b"hello");
//! let mut buffer = buffer.lend();
//! pair.receives().unwrap().post(&buffer, Burst::of(GRH_LEN + 5))?;
//! pair.send_to(itself, &buffer, Burst::of(5).at(64), 7)?;
//!
//! let deadline = Instant::now() + Duration::from_secs(10);
//! while (pair.sends_done(), pair.receives().unwrap().done()) != (1, 1) {
//!     completions.poll(|done| assert!(done.receipt().is_none_or(|it| it.immediate == Some(7))))?;
//!     assert!(Instant::now() < deadline);
//! }
//! assert_eq!(&buffer.borrow_back()?[GRH_LEN..][..5], b"hello");
//! # Ok::<(), fabbench_fabric::Error>(())
//! ```

pub mod state;

mod adapter;
mod chain;
mod completion;
mod config;
mod create;
mod device;
mod domain;
mod handle;
mod names;
mod outbox;
mod path;
mod port;
mod post;
mod queue_pair;
mod rc;
mod receive;
mod request;
mod slots;
mod ud;

pub use completion::{Completion, CompletionQueue, Receipt};
pub use config::Config;
pub use create::QueueOptions;
pub use device::{Device, ports};
pub use domain::{AddressHandle, MemoryOptions, ProtectionDomain};
pub use names::Event;
pub use path::Path;
pub use port::{Gid, Network, Port, PortState};
pub use queue_pair::{Endpoint, QueuePair};
pub use rc::RcTransport;
pub use receive::{ReceiveQueue, SharedReceiveQueue};
pub use ud::{GRH_LEN, UdTransport};
