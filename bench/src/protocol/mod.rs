//! What the launcher and the ranks say to each other.

pub mod all_ranks;
pub mod pair;
