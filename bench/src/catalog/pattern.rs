//! What a pair of ranks does, and with which operation.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    Send,
    Write,
    WriteImm,
    Read,
    FetchAdd,
    CmpSwap,
}

impl Op {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CmpSwap)
    }

    /// Whether data comes back to the initiator, so that one operation is a whole round trip.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    PingPong,
    /// Ping-pong at the fixed rate of `--rate`.
    Paced,
    /// One-sided operations, each of which is complete before the next starts.
    OneAtATime,
    /// Both ranks send one message at once.
    PingPing,
    Stream,
    TwoWay,
}

/// Only a pattern's timed loops name it. Everything else asks for these properties.
impl Pattern {
    /// A sample is a window of messages, and the figure is a bandwidth.
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Stream | Self::TwoWay)
    }

    /// Each message is answered before the next is sent.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::PingPong | Self::Paced | Self::OneAtATime)
    }

    /// Even a write is answered only by its completion.
    pub fn is_one_at_a_time(self) -> bool {
        self == Self::OneAtATime
    }

    /// Each rank sends one message and receives one, and only then goes on.
    pub fn is_exchange(self) -> bool {
        self == Self::PingPing
    }

    pub fn is_paced(self) -> bool {
        self == Self::Paced
    }

    /// Whether only the leader posts data.
    pub fn is_one_way(self, op: Op) -> bool {
        matches!(self, Self::Stream | Self::OneAtATime) || self.is_ping_pong() && op.fetches()
    }

    /// Whether a sample is half of what was timed.
    pub fn halves(self, op: Op) -> bool {
        self == Self::PingPong && !op.fetches()
    }

    /// The directions whose bytes count in its bandwidth.
    pub fn directions(self, op: Op) -> u64 {
        1 + u64::from(self == Self::TwoWay || self.halves(op))
    }

    pub fn allows(self, op: Op) -> bool {
        self != Self::PingPing || !op.fetches()
    }

    pub fn runs_on_datagrams(self) -> bool {
        matches!(self, Self::PingPong | Self::Stream | Self::TwoWay)
    }
}
