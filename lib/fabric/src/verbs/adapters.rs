//! All the ports that a rank uses, as one.

use super::adapter::Adapter;
use super::config::refuse_any;
use super::discovery::discover;
use super::state::Kind;
use super::{Completion, Config};
use crate::error::listed;
use crate::{Buffer, Description, Mailbox, Result};

/// The ports of a rank. Most have one, but each peer may need another.
pub(super) struct Adapters {
    /// The port that serves the most peers.
    pub(super) first: Adapter,
    pub(super) further: Vec<Adapter>,
}

impl Adapters {
    pub(super) fn open<K: Kind>(
        config: &Config,
        mailbox: &mut dyn Mailbox,
        peers: &[usize],
    ) -> Result<Self> {
        let (routes, note) = discover(config, mailbox, peers)?;
        let ports = (routes.len() > 1).then(|| listed(routes.iter().map(|route| &route.port)));
        // A sleep on one port would delay what arrives on another.
        let sleeps = config.events && ports.is_some();
        refuse_any("completion events", &[("peers that need different ports", sleeps)])?;
        let open = |(place, route)| Adapter::open::<K>(config, route, place, peers);
        let mut further = routes.into_iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        let mut first = further.remove(0);
        first.description.notes.splice(..0, note);
        if let Some(ports) = ports {
            first.description.notes.push(format!("Its peers need different ports: {ports}."));
            first.record("ports", ports);
        }
        Ok(Self { first, further })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Adapter> {
        [&self.first].into_iter().chain(&self.further)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Adapter> {
        [&mut self.first].into_iter().chain(&mut self.further)
    }

    /// The port that leads to `peer`.
    pub(super) fn to(&mut self, peer: usize) -> &mut Adapter {
        let further = self.further.iter_mut().find(|adapter| adapter.paths.contains_key(&peer));
        further.unwrap_or(&mut self.first)
    }

    /// The first port, with the limits of all.
    pub(super) fn describe(&self) -> Description {
        let mut all = self.first.description.clone();
        for Adapter { description: one, .. } in &self.further {
            all.line_rate = all.line_rate.min(one.line_rate);
            all.mtu = all.mtu.min(one.mtu);
            all.max_message = all.max_message.min(one.max_message);
            all.max_in_flight = all.max_in_flight.min(one.max_in_flight);
        }
        all
    }

    pub(super) fn register(&self, buffer: &mut Buffer) -> Result<()> {
        self.iter().try_for_each(|adapter| adapter.domain.register(buffer, adapter.memory))
    }

    /// Polls every port's completion queue.
    #[inline]
    pub(super) fn poll(&mut self, mut sink: impl FnMut(Completion<'_>)) -> Result<()> {
        self.first.completions.poll(&mut sink)?;
        if self.further.is_empty() { Ok(()) } else { poll_each(&mut self.further, &mut sink) }
    }
}

#[inline(never)]
fn poll_each(adapters: &mut [Adapter], sink: &mut dyn FnMut(Completion<'_>)) -> Result<()> {
    adapters.iter_mut().try_for_each(|adapter| adapter.completions.poll(&mut *sink))
}
