//! The choices that make a case, and the subset of cases that has every pair of them.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fmt;

macro_rules! choice {
    ($name:ident: $($(#[$doc:meta])* $value:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
        pub enum $name { $($(#[$doc])* $value),* }
        impl $name { pub const ALL: &[Self] = &[$(Self::$value),*]; }
    };
}

choice!(Subcommand: P2p, Coll, Accept);
choice!(Transport: Shm, Tcp, Rc, Ud, Ofi, Psm2);
choice!(Launcher: Local, Ssh, Srun, Join);
choice!(Phase: Start, Connect, WarmUp, Timed, Collection, Teardown);
choice!(Fault:
    RankKilled,
    RankStopped,
    AgentKilled,
    LauncherKilled,
    Interrupted,
    SshDropped,
    /// The path under test drops everything, while control still works.
    LinkDead,
    /// A host's control traffic is dropped too.
    HostCutOff,
    FullDisk,
    ClosedPipe,
    ReadOnlyHome,
    /// The run is to be saved where nothing can be.
    ReadOnlyFolder,
    LowMemlock,
    FewFiles,
    OtherVersion,
);

impl Subcommand {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The three tests of a run. `accept` chooses its own.
    pub fn tests(self) -> [&'static str; 3] {
        match self {
            Self::Coll => ["bcast", "allreduce", "alltoall"],
            _ => ["latency", "bw", "bibw"],
        }
    }
}

impl Transport {
    pub fn is_verbs(self) -> bool {
        matches!(self, Self::Rc | Self::Ud)
    }

    /// Without an adapter, PSM2 has only shared memory.
    pub fn stays_on_one_host(self) -> bool {
        matches!(self, Self::Shm | Self::Psm2)
    }
}

impl Launcher {
    /// The hosts of ranks 0 and 1. The launcher itself is always on `node01`.
    pub fn hosts(self, transport: Transport) -> [&'static str; 2] {
        let [first, second] = match self {
            Self::Local => ["node01", "node01"],
            Self::Join => ["node01", "node02"],
            Self::Ssh | Self::Srun => ["node02", "node03"],
        };
        [first, if transport.stays_on_one_host() { first } else { second }]
    }
}

impl Fault {
    /// Whether it is there before the job starts.
    pub fn is_standing(self) -> bool {
        self >= Self::ReadOnlyHome
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Case {
    pub subcommand: Subcommand,
    pub transport: Transport,
    pub launcher: Launcher,
    pub phase: Phase,
    pub fault: Fault,
}

impl Case {
    /// The host of rank 1, which faults strike.
    pub fn victim(self) -> &'static str {
        self.launcher.hosts(self.transport)[1]
    }

    /// Whether nothing but the timeout reveals the fault. `accept` goes on waiting for the other
    /// ranks after it has refused one, whose number it does not know.
    pub fn is_silent(self) -> bool {
        let waits = self.subcommand == Subcommand::Accept
            && matches!(self.launcher, Launcher::Srun | Launcher::Join);
        matches!(self.fault, Fault::RankStopped | Fault::LinkDead | Fault::HostCutOff)
            || waits && self.fault == Fault::OtherVersion
    }

    fn can_happen(self) -> bool {
        let possible = match self.fault {
            Fault::SshDropped => self.launcher == Launcher::Ssh,
            Fault::LinkDead => !self.transport.stays_on_one_host(),
            Fault::HostCutOff | Fault::OtherVersion => self.victim() != "node01",
            _ => true,
        };
        let [first, second] = self.launcher.hosts(self.transport);
        let offered = match self.subcommand {
            Subcommand::P2p => true,
            _ if self.transport == Transport::Ud => false,
            // Within a host, a collective goes through shared memory.
            Subcommand::Coll => first != second || self.transport.stays_on_one_host(),
            // It announces nothing between its start and its verdict.
            Subcommand::Accept => {
                first != second && matches!(self.phase, Phase::Start | Phase::Timed)
            }
        };
        offered && possible && (self.phase == Phase::Start || !self.fault.is_standing())
    }

    /// Each choice as (which kind, which value), two at a time.
    fn pairs(self) -> impl Iterator<Item = [(usize, u8); 2]> {
        let made = [
            self.subcommand as u8,
            self.transport as u8,
            self.launcher as u8,
            self.phase as u8,
            self.fault as u8,
        ];
        (0..made.len()).flat_map(move |b| (0..b).map(move |a| [(a, made[a]), (b, made[b])]))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { subcommand, transport, launcher, phase, fault } = self;
        write!(f, "{subcommand:?} {transport:?} {launcher:?} {phase:?} {fault:?}")
    }
}

pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    for &transport in Transport::ALL {
        for &launcher in Launcher::ALL {
            for &phase in Phase::ALL {
                for &fault in Fault::ALL {
                    let case = |&subcommand| Case { subcommand, transport, launcher, phase, fault };
                    cases.extend(Subcommand::ALL.iter().map(case).filter(|case| case.can_happen()));
                }
            }
        }
    }
    cases
}

/// Takes the case that adds the most new pairs, until none adds any. Of equals it takes the first,
/// since the choices are listed cheapest first.
pub fn pairwise() -> Vec<Case> {
    let (all, mut covered, mut chosen) = (all(), HashSet::new(), Vec::new());
    loop {
        let gain = |case: &Case| case.pairs().filter(|pair| !covered.contains(pair)).count();
        match all.iter().min_by_key(|case| Reverse(gain(case))).filter(|case| gain(case) > 0) {
            Some(&best) => {
                covered.extend(best.pairs());
                chosen.push(best);
            }
            None => return chosen,
        }
    }
}

#[test]
fn the_subset_has_every_pair_in_a_tenth_of_the_cases() {
    let pairs = |cases: &[Case]| cases.iter().flat_map(|case| case.pairs()).collect::<HashSet<_>>();
    let (all, subset) = (all(), pairwise());
    assert_eq!(pairs(&subset), pairs(&all));
    assert!(subset.len() * 10 <= all.len(), "{} of {}", subset.len(), all.len());
}
