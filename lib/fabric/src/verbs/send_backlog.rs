//! The sending side of a link: what waits for a slot, and which queue pair takes each request.

use super::QueuePair;
use super::request::Request;
use super::state::ReadyToSend;
use crate::{Lent, Result};
use std::collections::VecDeque;

/// One of a link's queue pairs.
pub(super) type ReadyPair<K> = QueuePair<K, ReadyToSend>;

/// How many bursts can wait on a link, each way, before a post has to allocate.
pub(super) const BACKLOG: usize = 64;

struct Waiting {
    buffer: Lent,
    request: Request,
    count: u64,
}

pub(super) struct SendBacklog {
    backlog: VecDeque<Waiting>,
    /// The requests taken from the caller, and those handed to the adapter.
    accepted: u64,
    started: u64,
    /// The started requests that take a receive, and how many receives the peer is known to have.
    matched: u64,
    credit: Option<u64>,
    striping: Option<Striping>,
}

/// The state of a link whose count of requests is not simply its only queue pair's.
struct Striping {
    /// For each queue pair's runs in flight: the queue pair's count at its end, and the link's at its start.
    runs: Vec<VecDeque<(u64, u64)>>,
    /// Whether the peer's queue pairs share their receives, so that messages can overtake each other.
    shared: bool,
    latest: Option<Request>,
}

impl SendBacklog {
    pub(super) fn new(pairs: usize, send_depth: usize, shared: bool, credits: bool) -> Self {
        let striping = (pairs > 1 || credits).then(|| Striping {
            runs: (0..pairs).map(|_| VecDeque::with_capacity(send_depth)).collect(),
            shared,
            latest: None,
        });
        let backlog = VecDeque::with_capacity(BACKLOG);
        Self {
            backlog,
            accepted: 0,
            started: 0,
            matched: 0,
            credit: credits.then_some(0),
            striping,
        }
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
    /// As for [`QueuePair::post`], on any of `pairs`, which must be the same in every call.
    #[inline]
    pub(super) unsafe fn submit<K>(
        &mut self,
        pairs: &mut [ReadyPair<K>],
        buffer: &Lent,
        request: &Request,
        count: u64,
    ) -> Result<u64> {
        self.accepted = self.accepted.saturating_add(count);
        match pairs {
            [pair] if count <= pair.send_room() && !self.is_waiting() && self.credit.is_none() => {
                // SAFETY: the caller's promise.
                self.started = unsafe { pair.post(buffer, request, count) }?;
            }
            _ if count == 0 => {}
            _ => {
                // Each queue pair's last request must show that its share is complete.
                let request = Request { unsignalled: false, ..*request };
                self.backlog.push_back(Waiting { buffer: buffer.hold(), request, count });
                self.resume(pairs)?;
            }
        }
        Ok(self.accepted)
    }

    /// Starts as much of the backlog as fits.
    #[inline(never)]
    pub(super) fn resume<K>(&mut self, pairs: &mut [ReadyPair<K>]) -> Result<()> {
        while let Some(mut next) = self.backlog.pop_front() {
            let count = self.start(pairs, &next)?;
            if count < next.count {
                (next.request, next.count) = (next.request.skip(count), next.count - count);
                self.backlog.push_front(next);
                break;
            }
        }
        Ok(())
    }

    fn start<K>(&mut self, pairs: &mut [ReadyPair<K>], next: &Waiting) -> Result<u64> {
        let Waiting { buffer, request, count } = next;
        let width = self.width(pairs, request);
        let room = pairs[..width as usize].iter().map(ReadyPair::send_room).min().unwrap_or(0);
        let matches = request.takes_a_receive();
        let credit = self.credit.filter(|_| matches);
        let credit = credit.map_or(u64::MAX, |credit| credit.saturating_sub(self.matched));
        // iWARP has no immediate data, so links with credits follow writes with empty messages.
        let halves = self.credit.and_then(|_| request.split_notification(pairs[0].limits()));
        let room = if halves.is_some() { room / 2 } else { room };
        let (mut request, notification) =
            halves.map_or((*request, None), |(write, notification)| (write, Some(notification)));
        let count = (room * width).min(credit).min(*count);
        // The peer posts receive n on queue pair n % width, and other requests must not shift that.
        let turn = if matches { self.matched } else { self.started };
        for offset in 0..width.min(count) {
            let pair = ((turn + offset) % width) as usize;
            let part = Request { span: request.span.step_by(width), ..request };
            request.advance();
            let (share, mut end) = ((count - offset).div_ceil(width), 0);
            for part in std::iter::once(part).chain(notification) {
                // SAFETY: these are some of the requests that `submit` was promised are good, or empty.
                end = unsafe { pairs[pair].post(buffer, &part, share) }?;
            }
            if let Some(striping) = &mut self.striping {
                striping.runs[pair].push_back((end, self.started + offset));
            }
        }
        self.started += count;
        self.matched += if matches { count } else { 0 };
        Ok(count)
    }

    /// How many queue pairs `request` may use now.
    ///
    /// Into a shared queue, only identical messages may race. Others wait for what is in flight,
    /// and keep to one queue pair.
    fn width<K>(&mut self, pairs: &mut [ReadyPair<K>], request: &Request) -> u64 {
        let idle = self.done(pairs) == self.started;
        match &mut self.striping {
            Some(striping) if striping.shared && request.takes_a_receive() => {
                let may_follow = |latest: Request| match request.repeats() {
                    true => latest == *request,
                    false => !latest.repeats(),
                };
                if !idle && !striping.latest.is_none_or(may_follow) {
                    return 0;
                }
                striping.latest = Some(*request);
                if request.repeats() { pairs.len() as u64 } else { 1 }
            }
            _ => pairs.len() as u64,
        }
    }

    /// The count up to which every request is complete.
    #[inline]
    pub(super) fn done<K>(&mut self, pairs: &mut [ReadyPair<K>]) -> u64 {
        match &mut self.striping {
            None => pairs[0].sends_done(),
            Some(striping) => striping.first_unfinished(pairs).unwrap_or(self.started),
        }
    }
}

impl Striping {
    #[inline(never)]
    fn first_unfinished<K>(&mut self, pairs: &mut [ReadyPair<K>]) -> Option<u64> {
        let unfinished = self.runs.iter_mut().zip(pairs).filter_map(|(runs, pair)| {
            let done = pair.sends_done();
            while runs.front().is_some_and(|&(end, _)| end <= done) {
                runs.pop_front();
            }
            runs.front().map(|&(_, start)| start)
        });
        unfinished.min()
    }
}
