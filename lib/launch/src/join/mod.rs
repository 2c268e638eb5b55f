//! Agents that the launcher did not start itself connect to it over TCP, and prove that they belong.

mod connect;
mod contact;
mod listener;

use std::path::PathBuf;
use std::time::Duration;

pub use connect::{follow, serve_node};
pub use contact::{CONTACT_VARIABLE, Contact};
pub use fabbench_token::{Handshake, TOKEN_VARIABLE, Token};
pub use listener::{Listener, ListenerEvent};

/// This process's part in a job whose processes were all started by something else.
#[derive(Debug, Clone)]
pub struct Joining {
    pub rank: usize,
    pub size: usize,
    pub rendezvous: Rendezvous,
    /// People and container schedulers take longer to start every rank than `srun` does.
    pub by_hand: bool,
}

/// How the other ranks find rank 0.
#[derive(Debug, Clone)]
pub enum Rendezvous {
    Address {
        host: String,
        port: u16,
        token: Token,
    },
    /// Rank 0 writes its [`Contact`] to each of these that it can write.
    Files(Vec<PathBuf>),
}

impl Joining {
    /// How long to wait for the next process to connect.
    pub fn timeout(&self, timeout: Duration) -> Duration {
        timeout.saturating_mul(if self.by_hand { 6 } else { 1 })
    }

    /// What to check when the processes do not find each other.
    pub fn remedy(&self) -> String {
        match &self.rendezvous {
            Rendezvous::Address { host, port, .. } => format!(
                "start ranks 0 to {} with the same --ranks and token, and check that each can reach \
                 rank 0 at {host} port {port}",
                self.size - 1
            ),
            Rendezvous::Files(_) => "name a folder that all hosts share with --join-dir, or use --join \
                                  HOST:PORT, and check that no firewall blocks TCP between the hosts"
                .to_owned(),
        }
    }
}
