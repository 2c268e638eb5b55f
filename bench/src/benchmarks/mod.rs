//! The two timing engines.

pub mod all_ranks;
pub mod pair;
