//! What the adapter model and the tests that use it tell each other: a host's hardware and faults
//! one way, and what happened on the fabric the other.
#![forbid(unsafe_code)]

mod event;
mod export;
mod gpu;
mod host;

pub use event::{Event, Kind, Rule};
pub use gpu::{GPU_FILE_PREFIX, Gpu, NcclFault};
pub use host::{Device, Fault, Gid, GidType, Host, Link, LinkLayer, Port, Speed, Stage};

/// An address in this IPv4 /24 reaches only itself, as on a VLAN that leads nowhere.
pub const UNROUTED: [u8; 3] = [203, 0, 113];
/// The variable that names the fabric's folder. Only processes that share it meet.
pub const FABRIC_VARIABLE: &str = "FABBENCH_MODEL_FABRIC";
/// The variable that holds this process's [`Host`] as JSON.
pub const HOST_VARIABLE: &str = "FABBENCH_MODEL_HOST";
/// The file in the fabric's folder that holds one [`Event`] a line, as JSON.
pub const EVENTS_FILE: &str = "events.jsonl";
/// The file in the fabric's folder that sets off [`Fault::LostOnceCut`].
pub const CUT_FILE: &str = "cut";
