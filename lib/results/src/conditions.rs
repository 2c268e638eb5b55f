//! What defines a figure besides its test, size and ranks.
//!
//! Saved runs are matched by the tokens in this file, so a token never changes. The descriptions
//! are for people, and may be reworded.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::join;

/// Declares each condition once, with its token and its description.
macro_rules! conditions {
    (
        flags { $($(#[$flag_doc:meta])* $flag:ident = $flag_token:literal, $flag_text:literal;)* }
        values {
            $($(#[$doc:meta])* $name:ident($type:ty) = $token:literal, $text:literal;)*
        }
    ) => {
        /// One thing that defines a figure. It is saved as `token` or `token=value`.
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Condition {
            $($(#[$doc])* $name($type),)*
            $($(#[$flag_doc])* $flag,)*
            /// A token that this version does not know. It still keeps series apart.
            Other(String),
        }

        impl Condition {
            /// Reads one token, in any letter case.
            pub fn from_token(token: &str) -> Self {
                let token = token.to_lowercase();
                let known = match token.split_once('=') {
                    $(Some(($token, value)) => value.parse().ok().map(Self::$name),)*
                    $(None if token == $flag_token => Some(Self::$flag),)*
                    _ => None,
                };
                known.unwrap_or(Self::Other(token))
            }

            /// The stable form, which holds no white space.
            pub fn token(&self) -> String {
                let token = match self {
                    $(Self::$name(value) => format!(concat!($token, "={}"), value),)*
                    $(Self::$flag => $flag_token.to_owned(),)*
                    Self::Other(token) => token.clone(),
                };
                token.replace(char::is_whitespace, "-")
            }

            /// The condition in words. Empty if it goes without saying.
            pub fn describe(&self) -> String {
                match self {
                    $(Self::$name(value) => format!($text, value),)*
                    $(Self::$flag => $flag_text.to_owned(),)*
                    Self::Other(token) => token.clone(),
                }
            }
        }
    };
}

conditions! {
    flags {
        /// The user did not set the window, so fabbench chose it and how many are in flight.
        /// The window is then no part of the series' identity.
        DefaultWindow = "default-window", "";
        /// The target of a write polls its last byte.
        ArrivalByPolling = "arrival-by-polling", "arrival seen by polling memory";
        /// A write carries immediate data.
        ArrivalByImmediate = "arrival-by-immediate", "arrival seen by immediate data";
        /// A send follows each write.
        ArrivalBySend = "arrival-by-send", "arrival announced by a send";
        /// Shared memory copies a buffer that nobody rewrites.
        CacheResident = "cache-resident", "cache-resident";
        /// Each message is written before it is sent, and read when it arrives.
        BuffersTouched = "buffers-touched", "buffers touched";
        /// Messages cycle through more memory than the caches hold.
        ColdCache = "cold-cache", "cold cache";
        /// The ranks start each iteration at an agreed instant, and it lasts until the last one ends.
        CommonStart = "common-start", "from a common start";
        /// The ranks of a collective have blocks of different sizes.
        UnevenBlocks = "uneven-blocks", "uneven blocks";
        /// Other links were measured at the same time.
        UnderLoad = "under-load", "under load";
        /// One half of the hosts sent to the other half.
        Bisection = "bisection", "bisection";
        /// A second measurement, with fewer other links at the same time.
        RetestInGroup = "retest-in-group", "retest in a small group";
        /// A second measurement, with no other traffic.
        RetestAlone = "retest-alone", "retest alone";
        /// A good link, measured with no other traffic to compare retests with.
        ReferenceAlone = "reference-alone", "reference alone";
        /// All of a host's adapters were busy.
        AllRails = "all-rails", "all rails";
        /// The test asked for PCIe relaxed ordering, to compare with a row that did not.
        RelaxedOrdering = "relaxed-ordering", "relaxed ordering";
        /// The test turned PCIe relaxed ordering off, to compare with a row that did not.
        StrictOrdering = "strict-ordering", "strict ordering";
        /// perftest posted several requests with each call.
        PostList = "post-list", "post list";
        /// perftest sent to a multicast group.
        Multicast = "multicast", "multicast";
        /// perftest slept until each completion, and did not poll.
        Events = "events", "waiting for events";
        /// perftest used both ports of its adapter.
        DualPort = "dual-port", "two ports";
        /// IMB completed many one-sided transfers together.
        Aggregate = "aggregate", "aggregate";
        /// IMB completed each one-sided transfer by itself.
        NonAggregate = "non-aggregate", "non-aggregate";
    }
    values {
        /// Ranks on one host use shared memory, on this many hosts.
        ShmWithinHosts(u64) = "shm-within-hosts", "shm within each of {} hosts";
        /// An iteration's time is divided by this many messages.
        DividedBy(u64) = "divided-by", "divided by a rank's {} messages";
        /// The ranks form a grid, such as `4x2`.
        Grid(String) = "grid", "{} grid";
        /// Exchanges start at this rate per second, and are timed from their intended starts.
        Paced(u64) = "paced", "from intended starts at {}/s";
        /// A collective's root, if it is not rank 0.
        Root(u64) = "root", "root {}";
        /// perftest's queue pairs, if there are several.
        QueuePairs(u64) = "queue-pairs", "{} queue pairs";
        /// The test ran in groups of this many ranks at the same time.
        GroupsOf(u64) = "groups-of", "groups of {}";
        /// The datatype in a log, if it is not the test's default.
        Datatype(String) = "datatype", "datatype {}";
        /// How OSU made the window of a one-sided test.
        WindowCreation(String) = "window-creation", "window made by {}";
        /// How OSU completed one-sided transfers.
        Synchronization(String) = "synchronization", "synchronized by {}";
    }
}

/// All the conditions of a series. It is displayed and saved as tokens, separated by spaces.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Conditions(BTreeSet<Condition>);

impl Conditions {
    /// Adds a condition.
    pub fn insert(&mut self, condition: Condition) {
        self.0.insert(condition);
    }

    /// Adds a condition if it `holds`.
    pub fn insert_if(&mut self, holds: bool, condition: Condition) {
        self.0.extend(holds.then_some(condition));
    }

    /// Removes the conditions that `keep` refuses.
    pub fn retain(&mut self, keep: impl FnMut(&Condition) -> bool) {
        self.0.retain(keep);
    }

    /// The root of a collective, if it is not rank 0.
    pub(crate) fn root(&self) -> Option<u64> {
        self.0
            .iter()
            .find_map(|one| if let Condition::Root(root) = one { Some(*root) } else { None })
    }

    /// Whether the condition is one of these.
    pub fn contains(&self, condition: &Condition) -> bool {
        self.0.contains(condition)
    }

    /// The conditions in words.
    pub fn describe(&self) -> String {
        join(self.0.iter().map(Condition::describe), ", ")
    }
}

impl Extend<Condition> for Conditions {
    fn extend<I: IntoIterator<Item = Condition>>(&mut self, conditions: I) {
        self.0.extend(conditions);
    }
}

impl FromIterator<Condition> for Conditions {
    fn from_iter<I: IntoIterator<Item = Condition>>(conditions: I) -> Self {
        Self(conditions.into_iter().collect())
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&join(self.0.iter().map(Condition::token), " "))
    }
}

impl From<String> for Conditions {
    fn from(tokens: String) -> Self {
        tokens.split_whitespace().map(Condition::from_token).collect()
    }
}

impl From<Conditions> for String {
    fn from(conditions: Conditions) -> Self {
        conditions.to_string()
    }
}
