//! One step's numbered windows on one lane: posting them, and waiting for them.

use super::carrier::Carrier;
use super::lane::{Contents, Lane};
use crate::measure::timer::Stopwatch;
use fabbench_fabric::{Messaging, Received, Result, Sent};
use std::marker::PhantomData;

/// With `HANDS_ON`, each message is written before it leaves and read when it arrives.
pub struct Flow<'a, T, C, const HANDS_ON: bool> {
    pub lane: &'a mut Lane,
    pub contents: Contents,
    /// Windows in the step, warm-up included.
    pub total: u64,
    /// Windows that have arrived from the partner.
    pub taken: u64,
    armed: u64,
    launched: u64,
    last_armed: Received,
    last_launched: Sent,
    carrier: PhantomData<fn(T, C)>,
}

impl<'a, T: Messaging, C: Carrier<T>, const HANDS_ON: bool> Flow<'a, T, C, HANDS_ON> {
    pub fn new(lane: &'a mut Lane, contents: Contents, total: u64) -> Self {
        let (last_armed, last_launched) = Default::default();
        Self {
            lane,
            contents,
            total,
            taken: 0,
            armed: 0,
            launched: 0,
            last_armed,
            last_launched,
            carrier: PhantomData,
        }
    }

    /// Posts receives for the partner's first `windows` windows, as far as the step has them.
    #[inline]
    pub fn arm(&mut self, transport: &mut T, windows: u64) -> Result<()> {
        while C::SEEN && self.armed < windows.min(self.total) {
            self.last_armed = C::arm(transport, self.lane, &self.contents, self.armed)?;
            self.armed += 1;
        }
        Ok(())
    }

    /// How many receives of a ping-pong are posted before the one in hand has been handled.
    #[inline]
    pub fn ahead(&self) -> u64 {
        u64::from(!HANDS_ON || self.lane.inboxes.0.len() != 1)
    }

    /// Posts the next window.
    #[inline]
    pub fn launch(&mut self, transport: &mut T, watch: &Stopwatch) -> Result<()> {
        if HANDS_ON {
            self.flush(transport, watch)?;
            self.lane.handle_outgoing(&self.contents, self.launched)?;
        }
        self.last_launched = C::launch(transport, self.lane, &self.contents, self.launched, watch)?;
        self.launched += 1;
        Ok(())
    }

    /// Takes the partner's next window, if it has arrived.
    #[inline]
    pub fn poll(&mut self, transport: &mut T) -> Result<bool> {
        let later = (self.armed - self.taken - 1) * C::receives(self.contents.step.window);
        let received = Received { count: self.last_armed.count - later, ..self.last_armed };
        if !C::arrived(transport, self.lane, &self.contents, self.taken, received)? {
            return Ok(false);
        }
        if HANDS_ON {
            self.lane.handle_incoming(&self.contents, self.taken)?;
        }
        self.taken += 1;
        Ok(true)
    }

    #[inline]
    pub fn take(&mut self, transport: &mut T, watch: &Stopwatch) -> Result<()> {
        watch.wait(|| self.poll(transport))
    }

    /// Waits until this rank's own window `index` is complete.
    #[inline]
    pub fn complete(&mut self, transport: &mut T, index: u64, watch: &Stopwatch) -> Result<()> {
        let later = (self.launched - index - 1) * self.contents.step.window;
        let sent = Sent { count: self.last_launched.count - later, ..self.last_launched };
        watch.wait(|| transport.poll_sent(sent))?;
        if HANDS_ON && self.contents.op.fetches() {
            self.lane.check_fetched(&self.contents, index)?;
        }
        Ok(())
    }

    /// Waits until nothing that this rank has posted is in flight.
    #[inline]
    pub fn flush(&self, transport: &mut T, watch: &Stopwatch) -> Result<()> {
        watch.wait(|| transport.poll_sent(self.last_launched))
    }
}
