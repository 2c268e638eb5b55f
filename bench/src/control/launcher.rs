//! The launcher's side of control: it asks ranks for work, carries their mail, and keeps the deadlines.

use super::watchdog::{PINGS_PER_TIMEOUT, Watch};
use super::{KEEP_ALIVE, Order, Report, Seat, Survey};
use crate::exit::{Failure, Status};
use fabbench_fabric::ofi::explain_last_words;
use fabbench_fabric::psm2::Environment;
use fabbench_launch::{Cause, Event, Job, RankInfo};
use fabbench_results::text;
use humantime::format_duration;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A rank's death often shows first as an error in its peer. This is how long the news may lag.
const FIRST_CAUSE_LAG: Duration = Duration::from_millis(150);
/// How long agents get to say what their stalled ranks have printed.
const QUOTING: Duration = Duration::from_millis(250);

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
    job: Job,
    pub(super) timeout: Duration,
    kept_alive: Instant,
    /// The ranks that [`ask_groups`](Self::ask_groups) has gone on without, and why.
    pub departed: BTreeMap<usize, String>,
}

/// What a wait for the ranks brings.
pub(super) enum News {
    Report(usize, Report),
    Lost(usize, Failure),
    /// It is time to check the deadlines, and has been for this long.
    Check(Duration),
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
        self.keep_alive()?;
        let mut asked = Vec::new();
        for (rank, request) in requests {
            self.request(rank, request)?;
            asked.push(rank);
        }
        self.collect(phase, asked)
    }

    pub(super) fn request(&mut self, rank: usize, request: impl Serialize) -> Result<(), Failure> {
        let body = serde_json::to_value(request).map_err(Failure::incomplete)?;
        self.send(rank, &Order::Request(body))
    }

    pub(super) fn send(&mut self, rank: usize, order: &Order) -> Result<(), Failure> {
        self.job.send(rank, order).map_err(Failure::incomplete)
    }

    /// Requests that end before their first check send no ping, yet idle ranks need some.
    pub(super) fn keep_alive(&mut self) -> Result<(), Failure> {
        if self.kept_alive.elapsed() > KEEP_ALIVE { self.ping() } else { Ok(()) }
    }

    fn ping(&mut self) -> Result<(), Failure> {
        self.kept_alive = Instant::now();
        self.job.broadcast(&Order::Ping).map_err(Failure::incomplete)
    }

    pub(super) fn next_check(&self) -> Instant {
        Instant::now() + (self.timeout / PINGS_PER_TIMEOUT).min(KEEP_ALIVE)
    }

    /// Sleeps until there is news. At `check` it pings the ranks, and sets the next.
    pub(super) fn news(&mut self, phase: &Phase, check: &mut Instant) -> Result<News, Failure> {
        match self.job.next_event(*check) {
            Event::Message(rank, report) => Ok(News::Report(rank, report)),
            Event::Lost { rank, cause, output } => {
                Ok(News::Lost(rank, self.lost(phase, rank, &cause, &output)))
            }
            Event::Interrupted => Err(Failure::interrupted(&phase.doing)),
            Event::TimedOut => {
                let delay = std::mem::replace(check, self.next_check()).elapsed();
                self.ping().map(|()| News::Check(delay))
            }
        }
    }

    /// Keeps a reply or a pulse, or passes mail on. What else a rank reports is the caller's.
    pub(super) fn note(
        &mut self,
        watch: &mut Watch,
        rank: usize,
        report: Report,
    ) -> Result<(), Failure> {
        match report {
            Report::Reply(body) => watch.note_reply(rank, body),
            Report::Pong(pulse) => watch.note_pulse(rank, pulse),
            Report::Mail { to, letter } => {
                watch.note_mail(rank);
                self.send(to, &Order::Mail { from: rank, letter })?;
            }
            Report::Failed { .. } | Report::CalledOff => {}
        }
        Ok(())
    }

    fn collect<A: DeserializeOwned>(
        &mut self,
        phase: &Phase,
        asked: Vec<usize>,
    ) -> Result<Vec<A>, Failure> {
        let (mut watch, mut check) = (Watch::new(phase, asked, self.timeout), self.next_check());
        while !watch.pending.is_empty() {
            match self.news(phase, &mut check)? {
                News::Report(rank, Report::Failed { message, refused }) => {
                    return Err(self.first_cause(&watch, rank, &message, refused));
                }
                News::Report(rank, report) => self.note(&mut watch, rank, report)?,
                News::Lost(_, failure) => return Err(failure),
                News::Check(delay) => {
                    watch.excuse(delay);
                    self.check_deadlines(&watch).map_err(|stall| self.quote(&watch, stall))?;
                }
            }
        }
        watch.into_replies()
    }

    fn check_deadlines(&self, watch: &Watch) -> Result<(), Failure> {
        if let Some(rank) = watch.silent().next() {
            return Err(self.silent(watch, rank));
        }
        if !watch.is_stalled() {
            return Ok(());
        }
        if let Some(rank) = watch.gone_quiet() {
            return Err(self.silent(watch, rank));
        }
        let stuck: Vec<_> =
            watch.stuck_for(watch.patience() / 2).map(|rank| self.name(rank)).take(4).collect();
        Err(Failure::incomplete(format_args!(
            "no progress for {} while {}: {} still running, but nothing completes. \
             The link is probably down or dropping these messages: run `fabbench doctor` on these hosts. \
             If it is only slow, raise --timeout",
            rounded(watch.patience()),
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
            let words = self.job.last_output(rank, deadline);
            if !words.trim().is_empty() {
                let (name, words) = (self.name(rank), explained(words.trim()));
                stall.message += &format!(". The last words of {name}:\n{words}");
                break;
            }
        }
        stall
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

    fn lost(&self, phase: &Phase, rank: usize, cause: &Cause, output: &str) -> Failure {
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
        if let Some(quiet) = watch.gone_quiet().filter(|&quiet| quiet != rank) {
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

    pub(super) fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.ranks()[rank].host)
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
