//! The transports: what each can do, which one `auto` takes, and how each is set up.
//!
//! Code outside this folder asks the table of [`Capabilities`], and never tests a transport's name.

mod config;
mod device;
pub mod select;
mod table;

pub use config::{Config, Needs, Visitor};
pub use device::Device;
pub use table::{Capabilities, Options, TransportName};
