//! The subcommands: from arguments to a plan, and to an exit status.

pub mod accept;
pub mod coll;
pub mod doctor;
pub mod history;
pub mod p2p;
pub mod selftest;
