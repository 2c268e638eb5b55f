//! One step on a transport that may lose messages. Loss is counted, and never ends a run.
//!
//! A datagram's number holds its kind, the number of its window, and its place in that window.

use super::{Post, meet_all};
use crate::options::Verify;
use crate::p2p::protocol::{Outcome, Pattern, Step, Timing};
use crate::payload::{Area, Payload};
use crate::stopwatch::Stopwatch;
use fabbench_fabric::{Arrival, Burst, Datagram, Lent, Mailbox, Result, Sent, send_letter};
use std::time::Duration;

const PLACE_BITS: u32 = 12;
pub const MOST_IN_A_WINDOW: u64 = 1 << PLACE_BITS;
const WINDOW_MASK: u32 = (1 << 18) - 1;
/// Exchanges whose late replies are still told apart.
const REMEMBERED: usize = 64;
/// Polls between looks at the mailbox, once a rank only answers.
const POLLS_PER_LOOK: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Data,
    /// Says that a window has been sent, when its acknowledgement is overdue.
    Reminder,
    Acknowledgement,
}

#[inline]
fn number(kind: Kind, window: u64) -> u32 {
    (kind as u32) << 30 | (window as u32 & WINDOW_MASK) << PLACE_BITS
}

/// The kind, the window nearest to `near` that the number can mean, and the place.
#[inline]
fn decode(number: u32, near: u64) -> (Kind, u64, u64) {
    let kind = [Kind::Data, Kind::Reminder, Kind::Acknowledgement][(number as usize >> 30).min(2)];
    let ahead = (((number >> PLACE_BITS).wrapping_sub(near as u32) << 14) as i32) >> 14;
    (kind, near.wrapping_add_signed(ahead.into()), u64::from(number) % MOST_IN_A_WINDOW)
}

/// How long to wait before taking a message for lost, in ticks: a few times what it usually takes.
#[derive(Clone, Copy)]
struct Patience {
    usual: u64,
    least: u64,
    most: u64,
}

impl Patience {
    fn new(watch: &Stopwatch) -> Self {
        let ticks = |millis| watch.ticks(Duration::from_millis(millis));
        Self { usual: ticks(10), least: ticks(1), most: ticks(1000) }
    }

    #[inline]
    fn limit(self) -> u64 {
        (4 * self.usual).clamp(self.least, self.most)
    }

    #[inline]
    fn learn(&mut self, ticks: u64) {
        self.usual = (3 * self.usual + ticks.min(self.most)) / 4;
    }
}

/// What lasts from one step to the next.
#[derive(Default)]
pub struct Lossy {
    outbox: Option<Lent>,
    /// Windows are numbered on across steps, so that stragglers from an earlier one are ignored.
    next_window: u64,
}

impl Lossy {
    pub fn step<T: Datagram>(&mut self, post: &mut Post<T>, step: Step) -> Result<Outcome> {
        let Post { rank, setup, transport, watch, meter } = post;
        let (part, partner) = (&setup.part, setup.part.partners[0]);
        let outbox = match &mut self.outbox {
            Some(outbox) => outbox,
            none => none.insert(transport.allocate(step.capacity)?.lend()),
        };
        Payload::new(step.seed, rank.number)
            .fill(&mut Area::Own(outbox.borrow_back()?), 0..step.size)?;
        let mut expected = vec![0; step.size];
        Payload::new(step.seed, partner).fill(&mut Area::Own(&mut expected), 0..step.size)?;
        let inspector = Inspector {
            payload: Payload::new(step.seed, partner),
            expected,
            verify: setup.handling.verify,
            checked: false,
            failure: Ok(()),
        };
        let first = self.next_window;
        let mut end = End {
            transport,
            outbox,
            inspector,
            patience: Patience::new(watch),
            step,
            first,
            last_sent: Sent::default(),
        };
        meet_all(rank, part, || Ok(()))?;

        let mut outcome = Outcome::default();
        let mut polls = 0u32;
        let mut partner_done = |rank: &mut crate::control::Rank| {
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_LOOK) {
                rank.take(partner, Duration::ZERO)
            } else {
                Ok(None)
            }
        };
        let mut elapsed = Duration::ZERO;
        if part.pattern.is_stream() {
            let sends = part.leads || part.pattern == Pattern::TwoWay;
            let mut streams = Streams::new(first, step);
            meter.time(|| {
                if sends {
                    elapsed = streams.send_all(
                        &mut end,
                        part.leads,
                        part.pattern == Pattern::TwoWay,
                        watch,
                    )?;
                }
                if part.leads {
                    send_letter(*rank, partner, &())?;
                }
                watch.wait(|| {
                    streams
                        .poll(&mut end, watch)
                        .and_then(|()| partner_done(rank))
                        .map(|letter| letter.is_some())
                })
            })?;
            if !part.leads {
                send_letter(*rank, partner, &())?;
            }
            if !part.leads || part.pattern == Pattern::TwoWay {
                outcome.lost = Some((step.samples * step.window).saturating_sub(streams.arrived));
            }
            self.next_window += step.warm_up + step.samples;
        } else if part.leads {
            let mut pings = Pings { next: first, unanswered: [None; REMEMBERED], answered: 0 };
            outcome.lost = Some(meter.time(|| {
                pings.run(&mut end, step.warm_up, true, watch)?;
                pings.run(&mut end, step.samples, false, watch)
            })?);
            (elapsed, self.next_window) = (watch.since_start(), pings.next);
            send_letter(*rank, partner, &pings.next)?;
        } else {
            let mut letter = None;
            let mut newest = first;
            meter.time(|| {
                watch.wait(|| {
                    end.echo(&mut newest, watch)?;
                    letter = partner_done(rank)?;
                    Ok(letter.is_some())
                })
            })?;
            self.next_window = letter.and_then(|letter| letter.parse().ok()).unwrap_or(newest + 1);
        }
        watch.wait(|| end.transport.poll_sent(end.last_sent))?;
        outcome.timing =
            part.leads.then(|| Timing { samples: watch.samples(), elapsed, until_all: elapsed });
        Ok(outcome)
    }
}

/// Checks payloads where they land: all of them, or those of the warm-up and at least one.
struct Inspector {
    payload: Payload,
    expected: Vec<u8>,
    verify: Verify,
    checked: bool,
    failure: Result<()>,
}

impl Inspector {
    #[inline]
    fn inspect(&mut self, payload: &[u8], warming_up: bool) {
        let wanted = self.verify == Verify::All
            || self.verify == Verify::Ends && (warming_up || !self.checked);
        if wanted {
            self.checked = true;
            if payload != self.expected {
                self.failure = self.explain(payload);
            }
        }
    }

    #[cold]
    fn explain(&self, payload: &[u8]) -> Result<()> {
        let size = self.expected.len();
        if payload.len() != size {
            return Err(crate::payload::verification_failed(format_args!(
                "a datagram of {size} bytes arrived as {}",
                payload.len()
            )));
        }
        self.payload.check(&Area::Own(&mut payload.to_vec()), 0..size)
    }
}

/// This rank's end of the link, for one step.
struct End<'a, T> {
    transport: &'a mut T,
    outbox: &'a Lent,
    inspector: Inspector,
    patience: Patience,
    step: Step,
    /// The step's first window.
    first: u64,
    last_sent: Sent,
}

impl<T: Datagram> End<'_, T> {
    #[inline]
    fn send(&mut self, kind: Kind, window: u64) -> Result<()> {
        let burst = if kind == Kind::Data {
            Burst::of(self.step.size).times(self.step.window)
        } else {
            Burst::of(0)
        };
        self.last_sent =
            self.transport.send_datagrams(0, self.outbox, burst, number(kind, window))?;
        Ok(())
    }

    /// Shows `sink` the kind, window and place of each of this step's datagrams that has arrived.
    #[inline]
    fn receive(&mut self, near: u64, mut sink: impl FnMut(Kind, u64, u64)) -> Result<()> {
        self.transport.poll_datagrams(|Arrival { number, payload }| {
            let (kind, window, place) = decode(number, near);
            if window.wrapping_sub(self.first) as i64 >= 0 {
                if kind == Kind::Data {
                    self.inspector.inspect(payload, window - self.first < self.step.warm_up);
                }
                sink(kind, window, place);
            }
        })?;
        std::mem::replace(&mut self.inspector.failure, Ok(()))
    }

    #[inline]
    fn echo(&mut self, newest: &mut u64, watch: &Stopwatch) -> Result<()> {
        let (mut asked, mut count) = ([0; REMEMBERED], 0);
        self.receive(*newest, |_, window, _| {
            asked[count % REMEMBERED] = window;
            count += 1;
        })?;
        for &window in &asked[..count.min(REMEMBERED)] {
            self.send(Kind::Data, window)?;
            *newest = window;
            watch.beat();
        }
        Ok(())
    }
}

/// The leading side of ping-pong. A reply that comes after its wait was given up is a sample too.
struct Pings {
    next: u64,
    /// The window and start of recent exchanges that have had no reply.
    unanswered: [Option<(u64, u64)>; REMEMBERED],
    answered: u64,
}

impl Pings {
    /// Runs until `count` exchanges have been answered, and returns how many others were not.
    fn run<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        count: u64,
        warming_up: bool,
        watch: &mut Stopwatch,
    ) -> Result<u64> {
        let first = self.next;
        (self.unanswered, self.answered) = ([None; REMEMBERED], 0);
        watch.start();
        while self.answered < count {
            let (window, started) = (self.next, watch.now());
            end.send(Kind::Data, window)?;
            self.unanswered[window as usize % REMEMBERED] = Some((window, started));
            self.next += 1;
            if !self.await_replies(end, started, watch, |pings| {
                pings.unanswered[window as usize % REMEMBERED].is_none()
            })? {
                end.patience.learn(end.patience.limit());
            }
        }
        if !warming_up {
            self.await_replies(end, watch.now(), watch, |pings| {
                pings.next - first == pings.answered
            })?;
        }
        Ok(self.next - first - self.answered)
    }

    /// Records replies until `enough` holds. Returns false if patience runs out first.
    #[inline]
    fn await_replies<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        since: u64,
        watch: &mut Stopwatch,
        enough: impl Fn(&Self) -> bool,
    ) -> Result<bool> {
        let deadline = since + end.patience.limit();
        while !enough(self) {
            let (mut replies, mut count) = ([0; REMEMBERED], 0);
            watch.wait(|| {
                end.receive(self.next, |_, window, _| {
                    let slot = &mut self.unanswered[window as usize % REMEMBERED];
                    if let Some((_, started)) = slot.take_if(|(asked, _)| *asked == window) {
                        replies[count] = started;
                        count += 1;
                    }
                })?;
                Ok(count > 0 || watch.now() > deadline)
            })?;
            if count == 0 {
                return Ok(false);
            }
            for &started in &replies[..count] {
                watch.count_from(started);
                let ticks = watch.split();
                watch.record(ticks);
                end.patience.learn(ticks);
                self.answered += 1;
            }
        }
        Ok(true)
    }
}

/// Both halves of streaming. Acknowledgements keep a sender from overrunning its receiver, which
/// would count as loss though the fabric had lost nothing.
struct Streams {
    timed: std::ops::Range<u64>,
    /// This rank's windows below this one have been acknowledged.
    acknowledged: u64,
    /// The partner's windows below this one are over.
    ended: u64,
    /// The newest of the partner's windows that has shown itself, plus one.
    seen: u64,
    /// Timed datagrams from the partner.
    arrived: u64,
}

impl Streams {
    fn new(first: u64, step: Step) -> Self {
        let timed = first + step.warm_up..first + step.warm_up + step.samples;
        Self { timed, acknowledged: first, ended: first, seen: first, arrived: 0 }
    }

    /// Returns the time from the first timed post until all the timed data was accounted for.
    fn send_all<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        leads: bool,
        two_way: bool,
        watch: &mut Stopwatch,
    ) -> Result<Duration> {
        self.send(end, self.timed.start, watch)?;
        // The follower's timed data leaves only once the leader's clock runs.
        let (ended, seen) = if leads { (self.timed.start, 0) } else { (0, self.timed.start + 1) };
        watch.wait(|| {
            self.poll(end, watch).map(|()| !two_way || self.ended >= ended && self.seen >= seen)
        })?;
        self.send(end, self.timed.end, watch)?;
        watch.wait(|| self.poll(end, watch).map(|()| !two_way || self.ended >= self.timed.end))?;
        Ok(watch.since_start())
    }

    fn send<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        until: u64,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let mut launched = self.acknowledged;
        watch.start();
        for window in self.acknowledged..until {
            while launched < until.min(window + end.step.depth) {
                end.send(Kind::Data, launched)?;
                launched += 1;
            }
            let mut deadline = watch.now() + end.patience.limit();
            watch.wait(|| {
                self.poll(end, watch)?;
                if self.acknowledged <= window && watch.now() > deadline {
                    end.send(Kind::Reminder, launched - 1)?;
                    deadline = watch.now() + end.patience.limit();
                }
                Ok(self.acknowledged > window)
            })?;
            let ticks = watch.split();
            watch.record(ticks);
            end.patience.learn(ticks);
        }
        Ok(())
    }

    #[inline]
    fn poll<T: Datagram>(&mut self, end: &mut End<T>, watch: &Stopwatch) -> Result<()> {
        let (window_len, mut answer) = (end.step.window, false);
        end.receive(self.acknowledged.max(self.ended), |kind, window, place| {
            if kind == Kind::Acknowledgement {
                self.acknowledged = self.acknowledged.max(window + 1);
                return;
            }
            let ended = window + u64::from(kind == Kind::Reminder || place + 1 == window_len);
            answer |= ended > self.ended || kind == Kind::Reminder;
            (self.ended, self.seen) = (self.ended.max(ended), self.seen.max(window + 1));
            self.arrived += u64::from(kind == Kind::Data && self.timed.contains(&window));
        })?;
        if answer {
            end.send(Kind::Acknowledgement, self.ended - 1)?;
            watch.beat();
        }
        Ok(())
    }
}
