//! The job's secret, and proofs of knowing it. The secret itself never crosses the network.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::{env, fmt};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::BadInput;

pub const TOKEN_VARIABLE: &str = "FABBENCH_TOKEN";
const LENGTHS: std::ops::RangeInclusive<usize> = 16..=1024;

/// A challenge, or a proof.
pub type Block = [u8; 32];

pub fn random_block() -> io::Result<Block> {
    let mut block = Block::default();
    rustix::rand::getrandom(&mut block, rustix::rand::GetRandomFlags::empty())?;
    Ok(block)
}

/// Whose proof it is, so that one side's cannot be replayed as the other's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prover {
    Client,
    Server,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Token(Vec<u8>);

impl Token {
    pub fn random() -> io::Result<Self> {
        Ok(Self(random_block()?.to_vec()))
    }

    /// The user's token, from the file if one is named and else from the environment.
    pub fn given(file: Option<&Path>) -> Result<Self, BadInput> {
        let mut bytes = Vec::new();
        match file {
            Some(path) => File::open(path)
                .and_then(|file| file.take(4 * *LENGTHS.end() as u64).read_to_end(&mut bytes))
                .map(drop)
                .map_err(|error| BadInput(format!("--token-file {}: {error}", path.display())))?,
            None => bytes = env::var_os(TOKEN_VARIABLE).unwrap_or_default().into_encoded_bytes(),
        }
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        if !LENGTHS.contains(&text.trim().len()) {
            return Err(BadInput(format!(
                "--join needs the same secret of {} to {} characters on every rank, in \
                 {TOKEN_VARIABLE} or --token-file; `openssl rand -hex 16` makes one",
                LENGTHS.start(),
                LENGTHS.end()
            )));
        }
        Ok(Self(text.trim().into()))
    }

    fn mac(&self, prover: Prover, challenges: [&[u8]; 2]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update([prover as u8]).chain_update(challenges[0]).chain_update(challenges[1])
    }

    pub fn prove(&self, prover: Prover, challenges: [&[u8]; 2]) -> Block {
        self.mac(prover, challenges).finalize().into_bytes().into()
    }

    pub fn accepts(&self, prover: Prover, challenges: [&[u8]; 2], proof: &[u8]) -> bool {
        self.mac(prover, challenges).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
