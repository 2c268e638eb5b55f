//! C types and a table of functions for each system library.
//!
//! Libraries are loaded at run time, so that a program starts on a host that lacks them and can say so.

mod load;

pub mod cuda;
pub mod mlx5;
pub mod mpi;
pub mod nccl;
pub mod ofi;
pub mod psm2;
pub mod rdmacm;
pub mod verbs;

pub use libloading::Library;
pub use load::{LoadError, open};
