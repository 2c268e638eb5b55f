//! A job's secret, and the TCP handshake that proves it. The secret itself never crosses the network.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod handshake;

use std::{fmt, io};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub use handshake::Handshake;

/// The environment variable in which users give a secret.
pub const TOKEN_VARIABLE: &str = "FABBENCH_TOKEN";
const LENGTHS: std::ops::RangeInclusive<usize> = 16..=1024;

/// A challenge, or a proof.
type Block = [u8; 32];

fn random_block() -> io::Result<Block> {
    let mut block = Block::default();
    rustix::rand::getrandom(&mut block, rustix::rand::GetRandomFlags::empty())?;
    Ok(block)
}

/// Whose proof it is, so that one side's cannot be replayed as the other's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prover {
    Client,
    Server,
}

/// What the processes of one job know, and no others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token(Vec<u8>);

impl Token {
    /// A new secret.
    pub fn random() -> io::Result<Self> {
        Ok(Self(random_block()?.to_vec()))
    }

    /// A secret that a user chose, without the blanks around it. The error says what is needed.
    pub fn from_secret(secret: &str) -> Result<Self, String> {
        if LENGTHS.contains(&secret.trim().len()) {
            return Ok(Self(secret.trim().into()));
        }
        Err(format!(
            "every rank needs the same secret of {} to {} characters",
            LENGTHS.start(),
            LENGTHS.end()
        ))
    }

    fn mac(&self, prover: Prover, challenges: [&[u8]; 2]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update([prover as u8]).chain_update(challenges[0]).chain_update(challenges[1])
    }

    fn prove(&self, prover: Prover, challenges: [&[u8]; 2]) -> Block {
        self.mac(prover, challenges).finalize().into_bytes().into()
    }

    fn accepts(&self, prover: Prover, challenges: [&[u8]; 2], proof: &[u8]) -> bool {
        self.mac(prover, challenges).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
