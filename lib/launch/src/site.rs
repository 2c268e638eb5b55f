//! What a scheduler or MPI launcher says about this process.

pub const TOKEN_VARIABLE: &str = "FABBENCH_TOKEN";
