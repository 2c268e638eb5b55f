//! The launcher's side of control: it asks ranks for work, carries their mail, and keeps the deadlines.

use super::{KEEP_ALIVE, Order, Report, Seat, Survey};
use crate::exit::{Failure, Status};
use fabbench_fabric::ofi::explain_last_words;
use fabbench_fabric::psm2::Environment;
use fabbench_launch::{Cause, Event, Job, RankInfo};
use fabbench_results::text;
use humantime::format_duration;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A rank's death often shows first as an error in its peer. This is how long the news may lag.
const FIRST_CAUSE_LAG: Duration = Duration::from_millis(150);
/// How long agents get to say what their stalled ranks have printed.
const QUOTING: Duration = Duration::from_millis(250);
pub(super) const PINGS_PER_TIMEOUT: u32 = 10;

/// What the ranks are doing, for messages, and how long it may go without progress.
#[derive(Clone, Debug)]
pub struct Phase {
    /// Reads on from "while", such as "connecting".
    pub doing: String,
    /// Counts only where it is longer than `--timeout`.
    pub patience: Duration,
}

impl Phase {
    pub fn new(doing: impl Into<String>) -> Self {
        Self { doing: doing.into(), patience: Duration::ZERO }
    }
}

/// A running job whose ranks serve requests.
pub struct Session {
    pub(super) job: Job,
    pub(super) timeout: Duration,
    pub(super) kept_alive: Instant,
    /// The ranks that [`ask_groups`](Self::ask_groups) has gone on without, and why.
    pub departed: BTreeMap<usize, String>,
}

/// What is known of a rank that has yet to reply.
pub(super) struct Pending {
    pub heard: Instant,
    pulse: Option<u64>,
    /// When its pulse last changed, or it was last seen waiting for mail.
    moved: Instant,
}

/// One request to some ranks, until all have replied.
pub(super) struct Watch<'a> {
    pub phase: &'a Phase,
    pub asked: Vec<usize>,
    pub pending: BTreeMap<usize, Pending>,
    /// When any rank last got something done.
    pub moved: Instant,
}

impl Session {
    /// Takes charge of a job that has just started, and returns what each rank found.
    pub fn start(job: Job, timeout: Duration) -> Result<(Self, Vec<Survey>), Failure> {
        let mut session =
            Self { job, timeout, kept_alive: Instant::now(), departed: BTreeMap::new() };
        session.job.broadcast(&Order::Begin { timeout }).map_err(Failure::incomplete)?;
        let surveys =
            session.collect(&Phase::new("starting"), (0..session.ranks().len()).collect())?;
        Ok((session, surveys))
    }

    pub fn ranks(&self) -> &[RankInfo] {
        self.job.ranks()
    }

    /// Sets the variables that a rank's libraries read. Each rank needs this before any request.
    pub fn equip(&mut self, rank: usize, environment: Environment) -> Result<(), Failure> {
        self.send(rank, &Order::Equip(environment))
    }

    /// Pins a rank, from its next request on.
    pub fn seat(&mut self, rank: usize, seat: Seat) -> Result<(), Failure> {
        self.send(rank, &Order::Sit(seat))
    }

    /// Gives each listed rank its request, and returns the replies in the same order.
    pub fn ask<A: DeserializeOwned>(
        &mut self,
        phase: &Phase,
        requests: impl IntoIterator<Item = (usize, impl Serialize)>,
    ) -> Result<Vec<A>, Failure> {
        if self.kept_alive.elapsed() > KEEP_ALIVE {
            self.ping()?;
        }
        let mut asked = Vec::new();
        for (rank, request) in requests {
            self.send(
                rank,
                &Order::Request(serde_json::to_value(request).map_err(Failure::incomplete)?),
            )?;
            asked.push(rank);
        }
        self.collect(phase, asked)
    }

    pub(super) fn send(&mut self, rank: usize, order: &Order) -> Result<(), Failure> {
        self.job.send(rank, order).map_err(Failure::incomplete)
    }

    pub(super) fn ping(&mut self) -> Result<(), Failure> {
        self.kept_alive = Instant::now();
        self.job.broadcast(&Order::Ping).map_err(Failure::incomplete)
    }

    fn collect<A: DeserializeOwned>(
        &mut self,
        phase: &Phase,
        asked: Vec<usize>,
    ) -> Result<Vec<A>, Failure> {
        let mut watch = Watch::new(phase, asked);
        let mut replies = BTreeMap::<usize, Value>::new();
        let interval = (self.timeout / PINGS_PER_TIMEOUT).min(KEEP_ALIVE);
        let mut next_ping = Instant::now() + interval;
        while !watch.pending.is_empty() {
            match self.job.next_event(next_ping) {
                Event::Message(rank, Report::Reply(body)) => {
                    watch.finish(rank);
                    replies.insert(rank, body);
                }
                Event::Message(from, Report::Mail { to, letter }) => {
                    watch.note_mail(from);
                    self.send(to, &Order::Mail { from, letter })?;
                }
                Event::Message(rank, Report::Pong(pulse)) => watch.note_pulse(rank, pulse),
                Event::Message(rank, Report::Failed { message, refused }) => {
                    return Err(self.first_cause(&watch, rank, &message, refused));
                }
                Event::Message(_, Report::CalledOff) => {}
                Event::Lost { rank, cause, output } => {
                    return Err(self.lost(phase, rank, &cause, &output));
                }
                Event::Interrupted => return Err(Failure::interrupted(&phase.doing)),
                Event::TimedOut => {
                    watch.excuse(next_ping.elapsed());
                    self.check_deadlines(&watch).map_err(|stall| self.quote(&watch, stall))?;
                    self.ping()?;
                    next_ping = Instant::now() + interval;
                }
            }
        }
        let decode = |rank| serde_json::from_value(replies.remove(rank).unwrap_or_default());
        watch.asked.iter().map(decode).collect::<Result<_, _>>().map_err(Failure::incomplete)
    }

    fn check_deadlines(&self, watch: &Watch) -> Result<(), Failure> {
        let patience = self.timeout.max(watch.phase.patience);
        // Checks come a ping apart, so one that is nearly due must count.
        let due = |since: Instant, limit: Duration| {
            since.elapsed() + self.timeout / PINGS_PER_TIMEOUT / 2 >= limit
        };
        if let Some(rank) = watch.find(|pending| due(pending.heard, self.timeout)) {
            return Err(self.silent(watch, rank));
        }
        if !due(watch.moved, patience)
            && watch.find(|pending| due(pending.moved, patience)).is_none()
        {
            return Ok(());
        }
        if let Some(rank) = self.gone_quiet(watch) {
            return Err(self.silent(watch, rank));
        }
        let stuck = watch.pending.iter().filter(|(_, pending)| due(pending.moved, patience / 2));
        let stuck: Vec<_> = stuck.map(|(&rank, _)| self.name(rank)).take(4).collect();
        Err(Failure::incomplete(format_args!(
            "no progress for {} while {}: {} still running, but nothing completes. \
             The link is probably down or dropping these messages: run `fabbench doctor` on these hosts. \
             If it is only slow, raise --timeout",
            rounded(patience),
            watch.phase.doing,
            match &stuck[..] {
                [] => "the ranks are".to_owned(),
                [one] => format!("{one} is"),
                several => format!("{} are", several.join(" and ")),
            },
        )))
    }

    /// Adds what the first stalled rank to have printed anything said: a library often tells why.
    fn quote(&mut self, watch: &Watch, mut stall: Failure) -> Failure {
        let deadline = Instant::now() + QUOTING;
        for &rank in watch.pending.keys() {
            let words = self.job.last_words(rank, deadline);
            if !words.trim().is_empty() {
                let (name, words) = (self.name(rank), explained(words.trim()));
                stall.message += &format!(". The last words of {name}:\n{words}");
                break;
            }
        }
        stall
    }

    /// A rank that has missed several pings, and so explains its peers' troubles.
    fn gone_quiet(&self, watch: &Watch) -> Option<usize> {
        watch.find(|pending| pending.heard.elapsed() > self.timeout / 2)
    }

    pub(super) fn silent(&self, watch: &Watch, rank: usize) -> Failure {
        Failure::incomplete(format_args!(
            "{} has not answered for {} while {}: it is stopped, or its host is down or cut off. \
             Check that host; if it is only overloaded, raise --timeout",
            self.name(rank),
            rounded(watch.pending[&rank].heard.elapsed()),
            watch.phase.doing,
        ))
    }

    pub(super) fn lost(&self, phase: &Phase, rank: usize, cause: &Cause, output: &str) -> Failure {
        if let Cause::NotStarted(_) = cause {
            return Failure::incomplete(format_args!("{} {cause}", self.name(rank)));
        }
        let next_step = match output.trim() {
            "" => "Look in that host's logs (`dmesg`) for a crash or a lack of memory".to_owned(),
            words => format!("Its last words:\n{}", explained(words)),
        };
        Failure::incomplete(format_args!(
            "{} {cause} while {}. {next_step}",
            self.name(rank),
            phase.doing
        ))
    }

    fn first_cause(&mut self, watch: &Watch, rank: usize, message: &str, refused: bool) -> Failure {
        if let Some(quiet) = self.gone_quiet(watch).filter(|&quiet| quiet != rank) {
            return self.silent(watch, quiet);
        }
        let deadline = Instant::now() + if refused { Duration::ZERO } else { FIRST_CAUSE_LAG };
        loop {
            match self.job.next_event::<Report>(deadline) {
                Event::Lost { rank, cause, output } => {
                    return self.lost(watch.phase, rank, &cause, &output);
                }
                Event::Message(..) => {}
                Event::Interrupted | Event::TimedOut => break,
            }
        }
        let status = if refused { Status::BadInput } else { Status::Incomplete };
        Failure {
            status,
            message: format!("{} failed while {}: {message}", self.name(rank), watch.phase.doing),
        }
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.ranks()[rank].host)
    }
}

impl<'a> Watch<'a> {
    pub fn new(phase: &'a Phase, asked: Vec<usize>) -> Self {
        let now = Instant::now();
        let pending = asked
            .iter()
            .map(|&rank| (rank, Pending { heard: now, pulse: None, moved: now }))
            .collect();
        Self { phase, asked, pending, moved: now }
    }

    fn find(&self, wanted: impl Fn(&Pending) -> bool) -> Option<usize> {
        self.pending.iter().find(|(_, pending)| wanted(pending)).map(|(&rank, _)| rank)
    }

    pub fn finish(&mut self, rank: usize) {
        self.pending.remove(&rank);
        self.moved = Instant::now();
    }

    pub fn note_mail(&mut self, rank: usize) {
        self.moved = Instant::now();
        self.note_pulse(rank, None);
    }

    pub fn note_pulse(&mut self, rank: usize, pulse: Option<u64>) {
        let Some(pending) = self.pending.get_mut(&rank) else { return };
        pending.heard = Instant::now();
        if pulse.is_none() || pulse != pending.pulse {
            pending.moved = pending.heard;
        }
        if pulse.is_some() && pulse != pending.pulse {
            (pending.pulse, self.moved) = (pulse, pending.heard);
        }
    }

    /// Time during which the launcher itself was held up counts against nobody.
    pub fn excuse(&mut self, delay: Duration) {
        self.moved += delay;
        for pending in self.pending.values_mut() {
            pending.heard += delay;
            pending.moved += delay;
        }
    }
}

fn explained(words: &str) -> String {
    text::join([words, explain_last_words(words).unwrap_or_default()], "\n")
}

pub(super) fn rounded(time: Duration) -> impl std::fmt::Display {
    let unit = if time < Duration::from_secs(2) { 0.1 } else { 1.0 };
    format_duration(Duration::from_millis(
        ((time.as_secs_f64() / unit).round() * unit * 1e3).round() as u64,
    ))
}
