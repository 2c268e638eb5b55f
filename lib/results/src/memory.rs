//! Where a series' buffers are.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The kind of memory that holds a buffer.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum MemoryKind {
    /// The CPU's memory.
    #[default]
    Host,
    /// The memory of a GPU or another accelerator.
    Gpu,
    /// Memory that the GPU's driver moves between the host and the GPU.
    Managed,
}

/// The memory at the two ends. It is saved as `gpu`, or as `host-to-gpu` if the ends differ.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Memory {
    /// Where the data is sent from.
    pub src: MemoryKind,
    /// Where it arrives.
    pub dst: MemoryKind,
}

impl Memory {
    /// The memory in words, such as `gpu memory`. Empty for host memory.
    pub fn describe(self) -> String {
        if self == Self::default() { String::new() } else { format!("{self} memory") }
    }
}

impl From<MemoryKind> for Memory {
    fn from(kind: MemoryKind) -> Self {
        Self { src: kind, dst: kind }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { src, dst } = self;
        if src == dst { write!(out, "{src}") } else { write!(out, "{src}-to-{dst}") }
    }
}

impl FromStr for Memory {
    type Err = strum::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase();
        let (src, dst) = text.split_once("-to-").unwrap_or((&text, &text));
        Ok(Self { src: src.parse()?, dst: dst.parse()? })
    }
}

impl TryFrom<String> for Memory {
    type Error = strum::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Memory> for String {
    fn from(memory: Memory) -> Self {
        memory.to_string()
    }
}
