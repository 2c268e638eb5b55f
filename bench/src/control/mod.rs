//! How the launcher directs ranks: requests and replies, mail between ranks, and signs of life.
//!
//! All of it travels on the launcher's own links, never on the fabric under test.

mod groups;
mod launcher;
mod rank;
mod watchdog;

pub use groups::Mishap;
pub use launcher::{Phase, Session};
pub use rank::{Rank, Survey};

use fabbench_fabric::psm2::Environment;
use fabbench_fabric::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

/// How often idle ranks hear that the launcher is still there.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// From the launcher to a rank.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Sets the rank's deadlines. Comes first, and is answered with a [`Survey`].
    Begin {
        timeout: Duration,
    },
    /// Comes second, while the rank has one thread and can still change its environment.
    Equip(Environment),
    Sit(Seat),
    Request(Value),
    Mail {
        from: usize,
        letter: String,
    },
    Ping,
    /// Drop the current test, its links and its mail. Answered with [`Report::CalledOff`].
    CallOff,
}

/// From a rank to the launcher.
#[derive(Serialize, Deserialize)]
enum Report {
    Reply(Value),
    /// `refused` if the request itself asked for what the device lacks.
    Failed {
        message: String,
        refused: bool,
    },
    Mail {
        to: usize,
        letter: String,
    },
    /// The rank's [`Pulse`], or nothing if it is waiting for another rank's mail.
    Pong(Option<u64>),
    /// Nothing more of the test that was called off will follow.
    CalledOff,
}

/// Where a rank runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub cpu: Option<usize>,
    /// Whether it shares CPUs with other ranks, so that its waits must yield.
    pub crowded: bool,
}

/// A number that changes whenever a rank gets something done.
///
/// Timed loops look at no deadline. They only store here, and the launcher judges.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Pulse {
    count: AtomicU64,
    called_off: AtomicBool,
}

impl Pulse {
    #[inline]
    pub fn set(&self, value: u64) {
        self.count.store(value, Ordering::Relaxed);
    }

    pub fn beat(&self) {
        self.set(self.get().wrapping_add(1));
    }

    /// Fails once the launcher has called the test off. A long wait looks here.
    pub fn heed(&self) -> Result<()> {
        if self.called_off.load(Ordering::Relaxed) { Err(called_off()) } else { Ok(()) }
    }

    fn get(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }
}

#[cold]
fn called_off() -> Error {
    Error::new(ErrorKind::Transfer, "the test was called off")
}
