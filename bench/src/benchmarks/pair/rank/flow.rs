//! One step's numbered windows to one partner: posting them, and waiting for them.

use super::buffers::{Contents, PeerBuffers};
use super::transfer::{TransferMethod, Window};
use crate::measure::timer::Timer;
use fabbench_fabric::{Messaging, Received, Result, Sent};
use std::marker::PhantomData;

/// With `TOUCHES_DATA`, each message is written before it leaves and read when it arrives.
pub struct Flow<'a, T, M, const TOUCHES_DATA: bool> {
    pub buffers: &'a mut PeerBuffers,
    pub contents: Contents,
    /// Windows in the step, warm-up included.
    pub total: u64,
    /// Windows that have arrived from the partner.
    pub taken: u64,
    receives_posted: u64,
    posted: u64,
    last_receive: Received,
    last_sent: Sent,
    method: PhantomData<fn(T, M)>,
}

impl<'a, T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool>
    Flow<'a, T, M, TOUCHES_DATA>
{
    pub fn new(buffers: &'a mut PeerBuffers, contents: Contents, total: u64) -> Self {
        let (last_receive, last_sent) = Default::default();
        Self {
            buffers,
            contents,
            total,
            taken: 0,
            receives_posted: 0,
            posted: 0,
            last_receive,
            last_sent,
            method: PhantomData,
        }
    }

    #[inline]
    fn window(&self, index: u64) -> Window<'_> {
        Window { buffers: self.buffers, contents: &self.contents, index }
    }

    /// Posts receives for the partner's first `windows` windows, as far as the step has them.
    #[inline]
    pub fn post_receives(&mut self, transport: &mut T, windows: u64) -> Result<()> {
        while M::NOTIFIES_TARGET && self.receives_posted < windows.min(self.total) {
            self.last_receive = M::post_receives(transport, self.window(self.receives_posted))?;
            self.receives_posted += 1;
        }
        Ok(())
    }

    /// How many receives of a ping-pong are posted before the one in hand has been handled.
    #[inline]
    pub fn ahead(&self) -> u64 {
        u64::from(!TOUCHES_DATA || self.buffers.receive_buffers.0.len() != 1)
    }

    /// Posts the next window.
    #[inline]
    pub fn post(&mut self, transport: &mut T, timer: &Timer) -> Result<()> {
        if TOUCHES_DATA {
            self.flush(transport, timer)?;
            self.buffers.handle_outgoing(&self.contents, self.posted)?;
        }
        self.last_sent = M::post(transport, self.window(self.posted), timer)?;
        self.posted += 1;
        Ok(())
    }

    /// Takes the partner's next window, if it has arrived.
    #[inline]
    pub fn poll(&mut self, transport: &mut T) -> Result<bool> {
        let later =
            (self.receives_posted - self.taken - 1) * M::receives(self.contents.step.window);
        let received = Received { count: self.last_receive.count - later, ..self.last_receive };
        if !M::arrived(transport, self.window(self.taken), received)? {
            return Ok(false);
        }
        if TOUCHES_DATA {
            self.buffers.handle_incoming(&self.contents, self.taken)?;
        }
        self.taken += 1;
        Ok(true)
    }

    #[inline]
    pub fn take(&mut self, transport: &mut T, timer: &Timer) -> Result<()> {
        timer.wait(|| self.poll(transport))
    }

    /// Waits until this rank's own window `index` is complete.
    #[inline]
    pub fn complete(&mut self, transport: &mut T, index: u64, timer: &Timer) -> Result<()> {
        let later = (self.posted - index - 1) * self.contents.step.window;
        let sent = Sent { count: self.last_sent.count - later, ..self.last_sent };
        timer.wait(|| transport.poll_sent(sent))?;
        if TOUCHES_DATA && self.contents.op.fetches() {
            self.buffers.check_fetched(&self.contents, index)?;
        }
        Ok(())
    }

    /// Waits until nothing that this rank has posted is in flight.
    #[inline]
    pub fn flush(&self, transport: &mut T, timer: &Timer) -> Result<()> {
        timer.wait(|| transport.poll_sent(self.last_sent))
    }
}
