//! Safe, zero-copy messaging over ibverbs, PSM2, libfabric, MPI, shared memory and TCP.
//!
//! A [`Transport`] joins this rank to its peers by numbered *links*, and implements those of
//! [`Messaging`], [`Rma`] and [`Datagram`] that it can. Messages leave from and arrive in
//! [`Buffer`]s. Once the links are up, only the `wait_*` helpers wait for a peer, and they take a
//! deadline. The exceptions are a small send in [`psm2`], and [`mpi`] where it is asked to block.
#![warn(missing_docs)]

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/library.md")]
mod manual {}

pub mod collective;
pub mod conformance;
pub mod foreign;
pub mod gpu;
pub mod mpi;
pub mod nccl;
pub mod ofi;
pub mod psm2;
pub mod shm;
pub mod tagged;
pub mod tcp;
pub mod verbs;

mod burst;
mod error;
mod interface;
mod mailbox;
mod memory;
mod transport;

pub use burst::Burst;
pub use error::{Error, ErrorKind, Result};
pub use mailbox::{
    Mailbox, TcpMailbox, ThreadMailbox, allgather, barrier, exchange, receive_mail, send_mail,
};
pub use memory::{Buffer, Exposed, GpuBuffer, Lent, MemoryKind, Remote};
pub use transport::{
    Access, Arrival, Datagram, Description, ExchangeCalls, Messaging, Received, Rma, Sent,
    Transport,
};
