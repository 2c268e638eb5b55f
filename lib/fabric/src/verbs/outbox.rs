//! The sending side of a link: what waits for a slot, and which queue pair takes each request.

use super::QueuePair;
use super::request::Request;
use super::state::ReadyToSend;
use crate::{Lent, Result};
use std::collections::VecDeque;

/// One of a link's queue pairs.
pub(super) type Lane<K> = QueuePair<K, ReadyToSend>;

/// How many bursts can wait on a link, each way, before a post has to allocate.
pub(super) const BACKLOG: usize = 64;

struct Waiting {
    buffer: Lent,
    request: Request,
    count: u64,
}

pub(super) struct Outbox {
    backlog: VecDeque<Waiting>,
    /// The requests taken from the caller, and those handed to the adapter.
    accepted: u64,
    started: u64,
    /// The started requests that take a receive, and how many receives the peer is known to have.
    matched: u64,
    credit: Option<u64>,
    spread: Option<Spread>,
}

/// The state of a link whose count of requests is not simply its only lane's.
struct Spread {
    /// For each lane's runs in flight: the lane's count at its end, and the link's at its start.
    runs: Vec<VecDeque<(u64, u64)>>,
    /// Whether the peer's lanes share their receives, so that messages can overtake each other.
    shared: bool,
    latest: Option<Request>,
}

impl Outbox {
    pub(super) fn new(lanes: usize, send_depth: usize, shared: bool, credits: bool) -> Self {
        let spread = (lanes > 1 || credits).then(|| Spread {
            runs: (0..lanes).map(|_| VecDeque::with_capacity(send_depth)).collect(),
            shared,
            latest: None,
        });
        let backlog = VecDeque::with_capacity(BACKLOG);
        Self { backlog, accepted: 0, started: 0, matched: 0, credit: credits.then_some(0), spread }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn grant(&mut self, receives: u64) {
        self.credit = self.credit.max(Some(receives));
    }

    /// Starts or queues a run, and returns how many requests were ever accepted.
    ///
    /// # Safety
    /// As for [`QueuePair::post`], on any of `lanes`, which must be the same in every call.
    #[inline]
    pub(super) unsafe fn submit<K>(
        &mut self,
        lanes: &mut [Lane<K>],
        buffer: &Lent,
        request: &Request,
        count: u64,
    ) -> Result<u64> {
        self.accepted = self.accepted.saturating_add(count);
        match lanes {
            [lane] if count <= lane.send_room() && !self.is_waiting() && self.credit.is_none() => {
                // SAFETY: the caller's promise.
                self.started = unsafe { lane.post(buffer, request, count) }?;
            }
            _ if count == 0 => {}
            _ => {
                // Each queue pair's last request must show that its share is complete.
                let request = Request { unsignalled: false, ..*request };
                self.backlog.push_back(Waiting { buffer: buffer.hold(), request, count });
                self.resume(lanes)?;
            }
        }
        Ok(self.accepted)
    }

    /// Starts as much of the backlog as fits.
    #[inline(never)]
    pub(super) fn resume<K>(&mut self, lanes: &mut [Lane<K>]) -> Result<()> {
        while let Some(mut next) = self.backlog.pop_front() {
            let count = self.start(lanes, &next)?;
            if count < next.count {
                (next.request, next.count) = (next.request.skip(count), next.count - count);
                self.backlog.push_front(next);
                break;
            }
        }
        Ok(())
    }

    fn start<K>(&mut self, lanes: &mut [Lane<K>], next: &Waiting) -> Result<u64> {
        let Waiting { buffer, request, count } = next;
        let width = self.width(lanes, request);
        let room = lanes[..width as usize].iter().map(Lane::send_room).min().unwrap_or(0);
        let matches = request.takes_a_receive();
        let credit = self.credit.filter(|_| matches);
        let credit = credit.map_or(u64::MAX, |credit| credit.saturating_sub(self.matched));
        // iWARP has no immediate data, so links with credits follow writes with empty messages.
        let halves = self.credit.and_then(|_| request.split_notice(lanes[0].limits()));
        let room = if halves.is_some() { room / 2 } else { room };
        let (mut request, notice) =
            halves.map_or((*request, None), |(write, notice)| (write, Some(notice)));
        let count = (room * width).min(credit).min(*count);
        // The peer posts receive n on lane n % width, and other requests must not shift that.
        let turn = if matches { self.matched } else { self.started };
        for offset in 0..width.min(count) {
            let lane = ((turn + offset) % width) as usize;
            let part = Request { span: request.span.step_by(width), ..request };
            request.advance();
            let (share, mut end) = ((count - offset).div_ceil(width), 0);
            for part in std::iter::once(part).chain(notice) {
                // SAFETY: these are some of the requests that `submit` was promised are good, or empty.
                end = unsafe { lanes[lane].post(buffer, &part, share) }?;
            }
            if let Some(spread) = &mut self.spread {
                spread.runs[lane].push_back((end, self.started + offset));
            }
        }
        self.started += count;
        self.matched += if matches { count } else { 0 };
        Ok(count)
    }

    /// How many lanes `request` may use now.
    ///
    /// Into a shared queue, only identical messages may race. Others wait for what is in flight,
    /// and keep to one lane.
    fn width<K>(&mut self, lanes: &mut [Lane<K>], request: &Request) -> u64 {
        let idle = self.done(lanes) == self.started;
        match &mut self.spread {
            Some(spread) if spread.shared && request.takes_a_receive() => {
                let may_follow = |latest: Request| match request.repeats() {
                    true => latest == *request,
                    false => !latest.repeats(),
                };
                if !idle && !spread.latest.is_none_or(may_follow) {
                    return 0;
                }
                spread.latest = Some(*request);
                if request.repeats() { lanes.len() as u64 } else { 1 }
            }
            _ => lanes.len() as u64,
        }
    }

    /// The count up to which every request is complete.
    #[inline]
    pub(super) fn done<K>(&mut self, lanes: &mut [Lane<K>]) -> u64 {
        match &mut self.spread {
            None => lanes[0].sends_done(),
            Some(spread) => spread.first_unfinished(lanes).unwrap_or(self.started),
        }
    }
}

impl Spread {
    #[inline(never)]
    fn first_unfinished<K>(&mut self, lanes: &mut [Lane<K>]) -> Option<u64> {
        let unfinished = self.runs.iter_mut().zip(lanes).filter_map(|(runs, lane)| {
            let done = lane.sends_done();
            while runs.front().is_some_and(|&(end, _)| end <= done) {
                runs.pop_front();
            }
            runs.front().map(|&(_, start)| start)
        });
        unfinished.min()
    }
}
