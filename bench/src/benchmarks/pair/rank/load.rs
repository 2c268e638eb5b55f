//! Background traffic that lasts exactly as long as a probe needs it.

use super::carrier::Carrier;
use super::round::Round;
use crate::control::Rank;
use fabbench_fabric::{Messaging, Result, send_mail};

/// Windows between looks at the mailbox. The pipe drains only this often.
const WINDOWS_PER_LOOK: u64 = 8;

impl<T: Messaging, C: Carrier<T>, const HANDS_ON: bool> Round<'_, T, C, HANDS_ON> {
    /// Streams from before `probe` starts until it writes that it is done.
    pub fn lead_load(&mut self, rank: &mut Rank, probe: usize) -> Result<()> {
        let flow = &mut self.flows[0];
        let mut sent = self.step.warm_up;
        flow.stream(self.transport, 0..sent, self.watch)?;
        send_mail(rank, probe, &())?;
        while rank.poll_mail::<()>(probe)?.is_none() {
            flow.stream(self.transport, sent..sent + WINDOWS_PER_LOOK, self.watch)?;
            sent += WINDOWS_PER_LOOK;
        }
        // The target has receives posted for `depth` more windows, which have to be used up.
        flow.total = sent + self.step.depth;
        send_mail(rank, flow.lane.partner, &flow.total)?;
        rank.await_mail::<()>(flow.lane.partner, || self.transport.progress())?;
        flow.stream(self.transport, sent..flow.total, self.watch)
    }

    pub fn follow_load(&mut self, rank: &mut Rank) -> Result<()> {
        let leader = self.flows[0].lane.partner;
        let total = if C::SEEN {
            let mut letter = None;
            self.absorb_until(|| {
                letter = rank.poll_mail(leader)?;
                Ok(letter.is_some())
            })?;
            letter.unwrap_or_default()
        } else {
            rank.await_mail(leader, || self.transport.progress())?
        };
        self.flows[0].total = total;
        send_mail(rank, leader, &())?;
        self.follow()
    }
}
