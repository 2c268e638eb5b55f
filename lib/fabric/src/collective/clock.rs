//! A clock that all ranks share, and instants on which they agree.
//!
//! The common time is rank 0's, in nanoseconds. Each other rank measures its offset from its parent
//! in a binomial tree, after the parent has done so, which takes log2(ranks) steps. Two such
//! measurements give the drift. The two directions of a link are taken to be equally long.

use super::Wait;
use crate::{Burst, Error, ErrorKind, Lent, Messaging, Result};

/// The exchanges with one child. The quickest in each direction counts.
const EXCHANGES: std::ops::RangeInclusive<u32> = 4..=32;
/// On a slow link, the exchanges end after this many nanoseconds.
const EXCHANGE_TIME: f64 = 2e6;
/// Drift is measured over one to two times this many nanoseconds, since it follows the temperature.
const DRIFT_BASELINE: f64 = 1e9;
/// The most nanoseconds for which a measured drift is relied on, unless the link is very long.
const SYNC_INTERVAL: f64 = 50e6;
/// An instant lies this many nanoseconds ahead, plus twice the time that agreeing on it takes.
const LEAST_MARGIN: f64 = 1e3;

type Message = [f64; 2];
/// Follows the time in a message that expects a reply.
const NOT_LAST: f64 = f64::MAX;
const MESSAGE_BYTES: usize = size_of::<Message>();

/// A rank's own clock.
pub trait LocalClock: Wait {
    /// The time, in ticks that never decrease.
    fn now(&self) -> u64;

    /// Roughly how long a tick is.
    fn nanos_per_tick(&self) -> f64;
}

/// Converts between one rank's ticks and the common time.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    ticks: u64,
    nanos: f64,
    nanos_per_tick: f64,
}

impl Conversion {
    /// The common time at `ticks`.
    #[inline]
    pub fn nanos(&self, ticks: u64) -> f64 {
        self.nanos + ticks.wrapping_sub(self.ticks) as i64 as f64 * self.nanos_per_tick
    }

    /// The ticks at a common time.
    #[inline]
    pub fn ticks(&self, nanos: f64) -> u64 {
        self.ticks.saturating_add_signed(((nanos - self.nanos) / self.nanos_per_tick) as i64)
    }

    /// The same point, at the rate that leads to it from an earlier one.
    fn since(self, earlier: Self) -> Self {
        match self.ticks.checked_sub(earlier.ticks) {
            Some(ticks @ 1..) if self.nanos > earlier.nanos => {
                Self { nanos_per_tick: (self.nanos - earlier.nanos) / ticks as f64, ..self }
            }
            _ => self,
        }
    }
}

/// What a synchronisation says about the time since the one before.
#[derive(Clone, Copy, Debug)]
pub struct Synchronisation {
    /// Exact at both ends of that time, and so better within it than any prediction.
    pub conversion: Conversion,
    /// The nanoseconds by which the prediction had gone wrong.
    pub error: f64,
}

/// An instant that all ranks have chosen.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    /// In the common time.
    pub instant: f64,
    /// How long after the last rank's call that is, in nanoseconds.
    pub margin: f64,
}

/// One rank's view of the common time. All ranks make the same calls in the same order.
pub struct CommonClock {
    /// The links to the ranks 1, 2, 4 and so on after and before this one, around the ring.
    ring: Vec<(usize, usize)>,
    parent: Option<usize>,
    /// The one with the most descendants comes first.
    children: Vec<usize>,
    /// Room for a message to send, and one to receive.
    buffer: Lent,
    prediction: Conversion,
    /// The earlier end of the drift's baseline, and the one that will replace it.
    baseline: Option<[Conversion; 2]>,
    /// The common time at which the clocks need to be synchronised again.
    due: Option<f64>,
    /// How long the latest agreements took to reach this rank.
    lags: Option<[f64; 5]>,
}

impl CommonClock {
    /// `peers` must include those of a dissemination barrier. Nothing is sent yet.
    pub fn new(
        transport: &mut impl Messaging,
        (rank, ranks): (usize, usize),
        peers: &[usize],
        clock: &impl LocalClock,
    ) -> Result<Self> {
        let link = |peer: usize| {
            peers.iter().position(|&other| other == peer).ok_or_else(|| {
                Error::new(ErrorKind::InvalidInput, format_args!("no link leads to rank {peer}"))
            })
        };
        let distances = || super::algorithms::doublings(ranks);
        let both = |by| Ok((link((rank + by) % ranks)?, link((rank + ranks - by) % ranks)?));
        let children = distances().rev().filter(|by| rank % (2 * by) == 0 && rank + by < ranks);
        Ok(Self {
            ring: distances().map(both).collect::<Result<_>>()?,
            parent: (rank > 0).then(|| link(rank & (rank - 1))).transpose()?,
            children: children.map(|by| link(rank + by)).collect::<Result<_>>()?,
            buffer: transport.allocate(2 * MESSAGE_BYTES)?.lend(),
            prediction: Conversion {
                ticks: clock.now(),
                nanos: 0.0,
                nanos_per_tick: clock.nanos_per_tick(),
            },
            baseline: None,
            due: Some(f64::NEG_INFINITY),
            lags: None,
        })
    }

    /// The best conversion for times to come.
    #[inline]
    pub fn prediction(&self) -> Conversion {
        self.prediction
    }

    /// Whether the clocks should be synchronised before an agreed instant. All ranks answer alike.
    #[inline]
    pub fn is_stale_at(&self, instant: f64) -> bool {
        self.due.is_some_and(|due| instant > due)
    }

    /// Measures this rank's offset, and helps its children to measure theirs.
    pub fn synchronise(
        &mut self,
        transport: &mut impl Messaging,
        clock: &impl LocalClock,
    ) -> Result<Synchronisation> {
        // The first time takes two measurements, since children need a parent that knows its drift.
        let turns = if self.baseline.is_none() { 2 } else { 1 };
        let mut found = self.follow_parent(transport, clock)?;
        if turns == 2 {
            found = self.follow_parent(transport, clock)?;
        }
        for turn in 0..self.children.len() * turns {
            self.serve(transport, self.children[turn / turns], clock)?;
        }
        self.due = None;
        Ok(found)
    }

    fn follow_parent(
        &mut self,
        transport: &mut impl Messaging,
        clock: &impl LocalClock,
    ) -> Result<Synchronisation> {
        let before = self.prediction;
        let (predicted, ahead) = match self.parent {
            Some(parent) => self.measure_offset(transport, parent, clock)?,
            None => (before.nanos(clock.now()), 0.0),
        };
        let ticks = before.ticks(predicted);
        let point = Conversion { ticks, nanos: before.nanos(ticks) - ahead, ..before };
        let [oldest, next] = self.baseline.get_or_insert([point; 2]);
        if point.nanos - next.nanos > DRIFT_BASELINE {
            *oldest = std::mem::replace(next, point);
        }
        self.prediction = point.since(*oldest);
        Ok(Synchronisation { conversion: point.since(before), error: ahead.abs() })
    }

    /// Returns a predicted time, and the nanoseconds by which that prediction was ahead.
    fn measure_offset(
        &mut self,
        transport: &mut impl Messaging,
        parent: usize,
        clock: &impl LocalClock,
    ) -> Result<(f64, f64)> {
        let (mut down, mut down_at) = (f64::INFINITY, 0.0);
        let (mut message, mut arrived) = self.swap(transport, None, Some(parent), clock)?;
        while let [sent, NOT_LAST] = message {
            let now = self.prediction.nanos(arrived);
            if now - sent < down {
                (down, down_at) = (now - sent, now);
            }
            (message, arrived) = self.swap_times(transport, parent, clock)?;
        }
        let [up_at, up] = message;
        Ok((down_at.midpoint(up_at), (down - up) / 2.0))
    }

    /// The last message tells the child when its quickest reply left, and how long it seemed to take.
    fn serve(
        &mut self,
        transport: &mut impl Messaging,
        child: usize,
        clock: &impl LocalClock,
    ) -> Result<()> {
        let (mut quickest, started) = ([0.0, f64::INFINITY], self.prediction.nanos(clock.now()));
        for count in 1..=*EXCHANGES.end() {
            let ([sent, _], arrived) = self.swap_times(transport, child, clock)?;
            let arrived = self.prediction.nanos(arrived);
            if arrived - sent < quickest[1] {
                quickest = [sent, arrived - sent];
            }
            if count >= *EXCHANGES.start() && arrived - started > EXCHANGE_TIME {
                break;
            }
        }
        self.swap(transport, Some((child, quickest)), None, clock).map(drop)
    }

    /// Both directions run this same code, so that it adds the same to each.
    #[inline(never)]
    fn swap_times(
        &mut self,
        transport: &mut impl Messaging,
        link: usize,
        clock: &impl LocalClock,
    ) -> Result<(Message, u64)> {
        let now = self.prediction.nanos(clock.now());
        self.swap(transport, Some((link, [now, NOT_LAST])), Some(link), clock)
    }

    /// Waits for all ranks, like a barrier, and chooses an instant soon after.
    pub fn agree(
        &mut self,
        transport: &mut impl Messaging,
        clock: &impl LocalClock,
    ) -> Result<Agreement> {
        let mut lags = self.lags.unwrap_or_default();
        lags.sort_unstable_by(f64::total_cmp);
        let mut latest = self.prediction.nanos(clock.now());
        let mut margin = LEAST_MARGIN + 2.0 * lags[lags.len() / 2];
        for step in 0..self.ring.len() {
            let (to, from) = self.ring[step];
            let ([time, wanted], _) =
                self.swap(transport, Some((to, [latest, margin])), Some(from), clock)?;
            (latest, margin) = (latest.max(time), margin.max(wanted));
        }
        if self.baseline.is_some() {
            let lag = (self.prediction.nanos(clock.now()) - latest).max(0.0);
            let lags = self.lags.get_or_insert([lag; _]);
            lags.rotate_right(1);
            lags[0] = lag;
        }
        // The drift is never relied on for longer than it has been watched, which is since time 0.
        let interval = latest.min(SYNC_INTERVAL.max(50.0 * margin)).max(10.0 * margin);
        self.due.get_or_insert(latest + interval);
        Ok(Agreement { instant: latest + margin, margin })
    }

    /// Sends a message on one link and receives one on another. Returns it, and when it arrived.
    fn swap(
        &mut self,
        transport: &mut impl Messaging,
        to: Option<(usize, Message)>,
        from: Option<usize>,
        clock: &impl LocalClock,
    ) -> Result<(Message, u64)> {
        let (burst, mut sent) = (Burst::of(MESSAGE_BYTES), None);
        if let Some((link, message)) = to {
            self.buffer.borrow_back()?[..MESSAGE_BYTES]
                .copy_from_slice(message.map(f64::to_le_bytes).as_flattened());
            sent = Some(transport.send(link, &self.buffer, burst)?);
        }
        if let Some(link) = from {
            let received = transport.recv(link, &self.buffer, burst.at(MESSAGE_BYTES))?;
            clock.until(|| transport.poll_received(received))?;
        }
        let arrived = clock.now();
        sent.into_iter().try_for_each(|sent| clock.until(|| transport.poll_sent(sent)))?;
        let words = self.buffer.borrow_back()?[MESSAGE_BYTES..].as_chunks().0;
        Ok(([words[0], words[1]].map(f64::from_le_bytes), arrived))
    }
}
