//! The control protocol: length-prefixed MessagePack frames, after one line of text that names the version.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::join::Token;
use crate::mail::{MailRoute, Packet, RankList};
use crate::{Cause, Identity, LinkError, Mail};

/// The largest control message, once encoded.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Room beside a message for the longest list of ranks.
const ENVELOPE_BYTES: usize = 1 << 20;
const HEADER_BYTES: usize = 4;

/// Starts each line of text meant for the launcher, to tell it from what a login shell prints.
pub const MARK: &str = "@fabbench ";
/// Both ends must agree on this. Raise the last number whenever a type below changes.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// From an agent to the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    Hello(Hello),
    Message(usize, ByteBuf),
    /// For an agent that the sender cannot reach.
    Mail(Packet),
    Output(usize, String),
    LastOutput(usize, String),
    Ended {
        rank: usize,
        cause: Cause,
        output: String,
    },
}

/// An agent's first message.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    pub identity: Identity,
    pub slot: Option<Slot>,
    /// The addresses at the two ends of its connection to the launcher, as it sees them.
    pub own_ip: Option<IpAddr>,
    pub launcher_ip: Option<IpAddr>,
    /// A free port, on which it can listen for mail.
    pub mail_port: Option<u16>,
}

/// Which part of the job an agent that connected by TCP was started for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Slot {
    Node(String),
    Rank { rank: usize, size: usize },
}

/// From the launcher to an agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// The routes between hosts. They come before `Start`.
    Routes(Vec<MailRoute>),
    Start(Start),
    Message(RankList, ByteBuf),
    Mail(Packet),
    Broadcast(ByteBuf),
    AskLastOutput(usize),
    Refused(String),
    End,
    /// Whether a process that joined is to wait for the launcher to exit, and then fail.
    Hold(bool),
}

/// What an agent is to start. A job that grows sends this again, with the new ranks only.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub role: String,
    pub assignments: Vec<Assignment>,
    pub environment: Vec<(String, String)>,
    pub timeout: Duration,
    pub show_output: bool,
    /// Routes within its host.
    pub routes: Vec<MailRoute>,
    pub listen_at: Option<SocketAddr>,
    pub token: Option<Token>,
}

/// A rank's place in the job: the first frame that it gets.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_count: usize,
    pub host: String,
}

/// From a rank to its agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromRank {
    Message(ByteBuf),
    Mail { to: RankList, tag: u64, text: String },
    RemoveOnExit(ByteBuf),
}

/// From an agent to a rank, after its [`Assignment`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ToRank {
    Message(ByteBuf),
    Mail(Mail),
}

pub fn encode(message: &impl Serialize) -> Result<ByteBuf, LinkError> {
    let bytes = rmp_serde::to_vec_named(message).map_err(malformed)?;
    if bytes.len() > MAX_MESSAGE_BYTES {
        return Err(LinkError::TooLarge(bytes.len()));
    }
    Ok(ByteBuf::from(bytes))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, LinkError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(128);
    T::deserialize(&mut reader).map_err(malformed)
}

fn malformed(error: impl ToString) -> LinkError {
    LinkError::Malformed(error.to_string())
}

/// One of this module's types as a frame.
pub fn frame(envelope: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; HEADER_BYTES];
    rmp_serde::encode::write(&mut bytes, envelope).expect("envelopes always encode into memory");
    let length = u32::try_from(bytes.len() - HEADER_BYTES).unwrap_or(u32::MAX);
    bytes[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// The first frame in `bytes` and the bytes that it took, if all of it is there.
pub fn unframe<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<(T, usize)>, LinkError> {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let length = u32::from_le_bytes(*header) as usize;
    if length > MAX_MESSAGE_BYTES + ENVELOPE_BYTES {
        return Err(LinkError::TooLarge(length));
    }
    rest.get(..length).map(|body| Ok((decode(body)?, HEADER_BYTES + length))).transpose()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        assert!(matches!(unframe::<FromAgent>(&[0xff; 4]), Err(LinkError::TooLarge(_))));
    }

    #[test]
    fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
        assert!(decode::<serde::de::IgnoredAny>(&vec![0x91; 1 << 20]).is_err());
    }

    fn fuzz_frames(cases: usize) {
        let environment = vec![("A".to_owned(), "b".to_owned())];
        let (host, role) = ("a".to_owned(), "p2p".to_owned());
        let assignment = Assignment { rank: 0, size: 2, local_rank: 0, local_count: 1, host };
        let (assignments, timeout) = (vec![assignment], Duration::MAX);
        let listen_at = Some(SocketAddr::from(([127, 0, 0, 1], 1)));
        let routes = vec![MailRoute { agent: 0, address: listen_at, ranks: RankList::below(2) }];
        let start = Start {
            role,
            assignments,
            environment,
            timeout,
            show_output: true,
            routes,
            listen_at,
            token: None,
        };
        let slot = Some(Slot::Rank { rank: 1, size: 2 });
        let seeds = [
            frame(&ToAgent::Start(start)),
            frame(&FromAgent::Hello(Hello { slot, ..Hello::default() })),
            frame(&FromAgent::Ended { rank: 1, cause: Cause::Signal(9), output: "words".into() }),
            frame(&FromRank::Mail { to: RankList::below(9), tag: 1, text: "text".into() }),
            frame(&FromRank::Message(encode(&("reply", [1.5, 2.5])).unwrap())),
        ];
        fabbench_testkit::fuzz(&seeds, cases, |bytes| {
            // Without its header too, which most changes of length would spoil.
            let body = bytes.get(HEADER_BYTES..).unwrap_or_default();
            let framed = unframe::<serde::de::IgnoredAny>(bytes).ok().flatten();
            assert!(framed.is_none_or(|(_, length)| length <= bytes.len()));
            decode::<FromAgent>(body).is_ok()
                | decode::<ToAgent>(body).is_ok()
                | decode::<FromRank>(body).is_ok()
        });
    }

    #[test]
    fn mutated_frames_are_read_or_refused() {
        fuzz_frames(2000);
    }

    #[test]
    #[ignore = "long: fuzzing"]
    fn many_mutated_frames_are_read_or_refused() {
        fuzz_frames(200_000);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_frame_is_read_only_when_whole(rank: usize, body: Vec<u8>, next: Vec<u8>) {
            let bytes = frame(&FromAgent::Message(rank, body.clone().into()));
            for cut in 0..bytes.len() {
                prop_assert!(unframe::<FromAgent>(&bytes[..cut])?.is_none());
            }
            let read = unframe(&[&bytes[..], &next].concat())?;
            prop_assert!(matches!(read, Some((FromAgent::Message(r, b), n)) if r == rank && b == body && n == bytes.len()));
        }

        #[test]
        fn a_damaged_frame_is_never_overrun(damage in vec((0..40usize, any::<u8>()), 1..6)) {
            let mut bytes = frame(&FromAgent::Ended { rank: 1, cause: Cause::Signal(9), output: "x".repeat(40) });
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Ok(Some((_, length))) = unframe::<FromAgent>(&bytes) {
                prop_assert!(length <= bytes.len());
            }
        }
    }
}
