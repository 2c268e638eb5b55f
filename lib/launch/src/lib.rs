//! Starts a job's ranks, carries their control messages and ends them.
//!
//! A launcher resolves [`Where`] into a [`Placement`] and starts a [`Job`]. That runs this same
//! program as `PROGRAM agent` once per host, which must call [`agent::serve`]. Each agent runs
//! `PROGRAM rank ROLE` once per rank, which must call [`RankLink::inherit`].
//!
//! Messages are any `serde` types. No side has a background thread: the launcher moves data only
//! inside calls on its [`Job`], and an idle agent sleeps in `poll`.
//!
//! Ranks also send each other [`Mail`]. Their agents carry it, so the launcher's work grows with the
//! number of ranks and not with the number of pairs.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod agent;
mod arguments;
mod channel;
mod connection;
mod error;
mod hosts;
mod hydra;
mod identity;
mod job;
mod join;
mod mail;
mod placement;
mod process;
mod rank;
mod site;
mod ssh;
mod start;
mod wait;
mod wire;

pub use arguments::Where;
pub use error::{BadInput, Cause, HostFailure, LaunchError, LinkError};
pub use hosts::expand as expand_hosts;
pub use identity::Identity;
pub use job::{Event, Job, RankInfo};
pub use mail::Mail;
pub use placement::{DefaultRanks, MAX_HOSTS, MAX_RANKS, Placement};
pub use rank::{Incoming, RankLink, Receiver, Sender};
pub use wire::MAX_MESSAGE_BYTES;
