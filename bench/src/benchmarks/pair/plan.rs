//! What a run of point-to-point tests measures. The run records it.

use crate::catalog::{Effort, Op, Test};
use crate::protocol::pair::Handling;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Plan {
    pub tests: Vec<Planned>,
    pub rounds: u64,
    pub handling: Handling,
    pub rate: Option<u64>,
    /// Whether the user named the sizes. Default ones that a transport cannot carry are left out.
    pub sizes_named: bool,
    /// Whether the user named the time or the count for each size.
    #[serde(skip)]
    pub effort_named: bool,
    /// Whether the user named the depth of a queue.
    #[serde(skip)]
    pub queues_named: bool,
}

/// One test, with every default filled in.
#[derive(Debug, Serialize)]
pub struct Planned {
    pub test: Test,
    pub op: Op,
    /// Windows in flight, or with `fills_link` the fewest.
    pub depth: u64,
    /// Whether the window is fabbench's choice: neither the user's nor another tool's.
    #[serde(skip)]
    pub default_window: bool,
    /// Whether as many windows are kept in flight as the link needs.
    pub fills_link: bool,
    /// Whether small messages step through a page, on the transports that can do so.
    pub stepped_addresses: bool,
    pub sizes: Vec<Message>,
}

/// One size of one test.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Message {
    pub bytes: usize,
    pub window: u64,
    pub effort: Effort,
}
