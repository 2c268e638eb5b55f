//! The kinds of memory that a buffer can be in.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Where a buffer's bytes are. A buffer keeps its kind for life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The host's memory, in ordinary pages.
    #[default]
    Host,
    /// The host's memory, in reserved pages of 2 MiB.
    HugePages,
    /// A GPU's memory, as a [`GpuBuffer`](crate::GpuBuffer) has.
    Gpu,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host memory",
            Self::HugePages => "2 MiB huge pages",
            Self::Gpu => "GPU memory",
        })
    }
}
