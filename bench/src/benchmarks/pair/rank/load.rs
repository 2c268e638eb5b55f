//! Background traffic that lasts exactly as long as the timed pair needs it.

use super::patterns::StepRunner;
use super::transfer::TransferMethod;
use crate::control::Rank;
use fabbench_fabric::{Messaging, Result, send_mail};

/// Windows between looks at the mailbox. The pipe drains only this often.
const WINDOWS_PER_MAIL_CHECK: u64 = 8;

impl<T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool>
    StepRunner<'_, T, M, TOUCHES_DATA>
{
    /// Streams from before the rank `load_for` starts until it writes that it is done.
    pub fn lead_load(&mut self, rank: &mut Rank, load_for: usize) -> Result<()> {
        let flow = &mut self.flows[0];
        let mut sent = self.step.warm_up;
        flow.stream(self.transport, 0..sent, self.timer)?;
        send_mail(rank, load_for, &())?;
        while rank.poll_mail::<()>(load_for)?.is_none() {
            flow.stream(self.transport, sent..sent + WINDOWS_PER_MAIL_CHECK, self.timer)?;
            sent += WINDOWS_PER_MAIL_CHECK;
        }
        // The target has receives posted for `depth` more windows, which have to be used up.
        flow.total = sent + self.step.depth;
        send_mail(rank, flow.buffers.partner, &flow.total)?;
        rank.await_mail::<()>(flow.buffers.partner, || self.transport.progress())?;
        flow.stream(self.transport, sent..flow.total, self.timer)
    }

    pub fn follow_load(&mut self, rank: &mut Rank) -> Result<()> {
        let leader = self.flows[0].buffers.partner;
        let total = if M::NOTIFIES_TARGET {
            let mut mail = None;
            self.acknowledge_until(|| {
                mail = rank.poll_mail(leader)?;
                Ok(mail.is_some())
            })?;
            mail.unwrap_or_default()
        } else {
            rank.await_mail(leader, || self.transport.progress())?
        };
        self.flows[0].total = total;
        send_mail(rank, leader, &())?;
        self.follow()
    }
}
