//! A rank in a point-to-point test: it connects, then serves steps until told to disconnect.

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

use crate::benchmarks::all_ranks as group;
use crate::benchmarks::all_ranks::exchange::Traffic;
use crate::control::Rank;
use crate::job::Connected;
use crate::measure::meter::Meter;
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::{Op, Outcome, Part, Setup, Step};
use crate::transport::Task;
use fabbench_fabric::{Datagram, Messaging, Result, Rma, Transport, send_mail};
use quanta::Clock;
use reliable::Reliable;
use serde::Deserialize;

/// The first request of a test.
#[derive(Deserialize)]
#[serde(untagged)]
enum Opening {
    Everyone(Vec<Traffic>),
    Pairs(Box<Setup>),
}

/// Serves one test.
pub fn serve(rank: &mut Rank) -> Result<()> {
    match rank.request()? {
        Opening::Everyone(traffic) => group::serve(rank, &traffic),
        Opening::Pairs(setup) => setup.fabric.run(rank, &*setup),
    }
}

/// What a connected rank has, whatever its transport.
struct Post<'a, T> {
    rank: &'a mut Rank,
    setup: &'a Setup,
    transport: T,
    watch: Stopwatch,
    meter: Meter,
}

impl Task for &Setup {
    fn messaging<T: Messaging>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        let mut reliable = Reliable::default();
        serve_steps(rank, self, config, &reliable::peers(&self.part), |post: &mut Post<T>, step| {
            reliable.sends(post, step)
        })
    }

    fn rma<T: Rma<Config: Clone>>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        if self.op == Op::Send {
            return self.messaging::<T>(rank, config);
        }
        let mut reliable = Reliable::default();
        serve_steps(rank, self, config, &reliable::peers(&self.part), |post: &mut Post<T>, step| {
            reliable.one_sided(post, step)
        })
    }

    fn datagram<T: Datagram>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        let mut lossy = datagram::Lossy::default();
        serve_steps(rank, self, config, &self.part.partners, |post: &mut Post<T>, step| {
            lossy.step(post, step)
        })
    }
}

fn serve_steps<T: Transport>(
    rank: &mut Rank,
    setup: &Setup,
    config: &T::Config,
    peers: &[usize],
    mut run: impl FnMut(&mut Post<T>, Step) -> Result<Outcome>,
) -> Result<()> {
    let transport = T::connect(config, rank, peers)?;
    let watch = Stopwatch::new(Clock::new(), rank.pulse(), rank.seat.crowded);
    let description = transport.describe();
    let mut post = Post { meter: Meter::new(&description), rank, setup, transport, watch };
    post.rank.reply(&Connected { description, clock: post.watch.clock_facts() })?;
    while let Some(step) = post.rank.request::<Option<Step>>()? {
        if step.read_counters {
            post.meter.watch_counters();
        }
        post.watch.reset(setup.part.pattern.halves(setup.op));
        let outcome = run(&mut post, step)?;
        post.rank.reply(&Outcome { costs: post.meter.costs(), ..outcome })?;
    }
    drop(post.transport);
    post.rank.reply(&())
}

/// Meets every rank that this one has a link to.
fn meet_all(rank: &mut Rank, part: &Part, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    let neighbours = || part.partners.iter().chain(&part.parent).chain(&part.children);
    neighbours().try_for_each(|&peer| send_mail(rank, peer, &()))?;
    neighbours().try_for_each(|&peer| rank.await_letter(peer, &mut meanwhile))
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
    part.partners.iter().try_for_each(|&partner| rank.await_letter(partner, &mut meanwhile))?;
    part.partners
        .iter()
        .filter(|_| !part.leads)
        .try_for_each(|&partner| send_mail(rank, partner, &()))
}
