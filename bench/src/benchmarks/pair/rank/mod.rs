//! A rank in a point-to-point test.

mod carrier;
mod datagram;
mod flow;
mod lane;
mod load;
mod notices;
mod patterns;
mod reliable;
mod round;
#[cfg(test)]
mod tests;

pub use datagram::MOST_IN_A_WINDOW as MOST_DATAGRAMS_IN_A_WINDOW;

use crate::benchmarks::Connection;
use crate::control::Rank;
use crate::measure::meter::Meter;
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::{Op, Outcome, Part, Setup, Step};
use crate::transport::Visitor;
use datagram::Lossy;
use fabbench_fabric::{Datagram, Messaging, Result, Rma, Transport, send_mail};
use reliable::Reliable;

pub fn connect(rank: &mut Rank, setup: &Setup) -> Result<Connection<Step, Outcome>> {
    setup.transport.dispatch(Connector { rank, setup })
}

/// What a step works with, whatever its transport.
struct Post<'a, T> {
    rank: &'a mut Rank,
    setup: &'a Setup,
    transport: &'a mut T,
    watch: &'a mut Stopwatch,
    meter: &'a mut Meter,
}

struct Connector<'a> {
    rank: &'a mut Rank,
    setup: &'a Setup,
}

impl Visitor for Connector<'_> {
    type Output = Connection<Step, Outcome>;

    fn messaging<T: Messaging + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let peers = reliable::peers(&self.setup.part);
        self.open(config, &peers, Reliable::sends::<T>)
    }

    fn rma<T: Rma<Config: Clone> + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let run =
            if self.setup.op == Op::Send { Reliable::sends::<T> } else { Reliable::one_sided };
        let peers = reliable::peers(&self.setup.part);
        self.open(config, &peers, run)
    }

    fn datagram<T: Datagram + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let peers = &self.setup.part.partners;
        self.open(config, peers, Lossy::step::<T>)
    }
}

impl Connector<'_> {
    /// `S` is what lasts from one step to the next.
    fn open<T: Transport + 'static, S: Default + 'static>(
        self,
        config: &T::Config,
        peers: &[usize],
        run: fn(&mut S, Post<T>, Step) -> Result<Outcome>,
    ) -> Result<Connection<Step, Outcome>> {
        // In this order, the links close before their buffers are freed.
        let mut owned = (T::connect(config, self.rank, peers)?, S::default());
        let (setup, mut watch) = (self.setup.clone(), self.rank.timer());
        Ok(Connection {
            description: owned.0.describe(),
            serve: Box::new(move |rank, meter, step| {
                // A borrow of the whole pair makes the closure keep it as one value.
                let (transport, state) = std::convert::identity(&mut owned);
                watch.reset(setup.part.pattern.halves(setup.op));
                run(state, Post { rank, setup: &setup, transport, watch: &mut watch, meter }, step)
            }),
        })
    }
}

/// Meets every rank that this one has a link to.
fn meet_all(rank: &mut Rank, part: &Part, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    let neighbours = || part.partners.iter().chain(&part.parent).chain(&part.children);
    neighbours().try_for_each(|&peer| send_mail(rank, peer, &()))?;
    neighbours().try_for_each(|&peer| rank.await_mail(peer, &mut meanwhile))
}

/// Meets the partners after a round. The leader writes first, so that no mail disturbs its timing.
fn part_ways(
    rank: &mut Rank,
    part: &Part,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    if part.leads {
        part.partners.iter().try_for_each(|&partner| send_mail(rank, partner, &()))?;
    }
    part.partners.iter().try_for_each(|&partner| rank.await_mail(partner, &mut meanwhile))?;
    part.partners
        .iter()
        .filter(|_| !part.leads)
        .try_for_each(|&partner| send_mail(rank, partner, &()))
}
