//! Tests that need the binary's own modules. They are compiled as a part of it.

mod all_ranks;
mod manual;
