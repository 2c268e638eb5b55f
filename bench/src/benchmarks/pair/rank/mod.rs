//! A rank in a point-to-point test.

pub mod buffers;
pub mod datagram;
pub mod flow;
mod load;
pub mod patterns;
mod reliable;
pub mod signals;
pub mod transfer;

pub use datagram::MOST_IN_A_WINDOW as MOST_DATAGRAMS_IN_A_WINDOW;

use crate::benchmarks::Connection;
use crate::catalog::Op;
use crate::control::Rank;
use crate::measure::meter::Meter;
use crate::measure::timer::Timer;
use crate::protocol::pair::{PairReply, Role, Setup, Step};
use crate::transport::Visitor;
use datagram::Unreliable;
use fabbench_fabric::mpi::Calls;
use fabbench_fabric::{Datagram, Messaging, Result, Rma, Transport, send_mail};
use reliable::Reliable;

pub fn connect(rank: &mut Rank, setup: &Setup) -> Result<Connection<Step, PairReply>> {
    let calls = match &setup.role {
        role if role.pattern.is_ping_pong() => Calls::Blocking,
        // These ranks watch several things at once.
        role if role.partners.len() > 1 || role.load_for.is_some() => Calls::Test,
        // Only the signals before and after the loop use these calls, and they go in turn.
        role if role.pattern.is_exchange() && setup.op == Op::Send => Calls::Blocking,
        _ => Calls::Wait,
    };
    setup.transport.with_mpi_calls(calls, setup.op != Op::Send).dispatch(Connector { rank, setup })
}

/// What a step works with, whatever its transport.
pub struct StepContext<'a, T> {
    rank: &'a mut Rank,
    setup: &'a Setup,
    transport: &'a mut T,
    timer: &'a mut Timer,
    meter: &'a mut Meter,
}

struct Connector<'a> {
    rank: &'a mut Rank,
    setup: &'a Setup,
}

impl Visitor for Connector<'_> {
    type Output = Connection<Step, PairReply>;

    fn messaging<T: Messaging + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let peers = reliable::peers(&self.setup.role);
        self.open(config, &peers, Reliable::sends::<T>)
    }

    fn rma<T: Rma<Config: Clone> + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let run =
            if self.setup.op == Op::Send { Reliable::sends::<T> } else { Reliable::one_sided };
        let peers = reliable::peers(&self.setup.role);
        self.open(config, &peers, run)
    }

    fn library_rma<T: Rma<Config: Clone> + 'static>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output> {
        self.rma::<T>(config)
    }

    fn datagram<T: Datagram + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        let peers = &self.setup.role.partners;
        self.open(config, peers, Unreliable::step::<T>)
    }
}

impl Connector<'_> {
    /// `S` is what lasts from one step to the next.
    fn open<T: Transport + 'static, S: Default + 'static>(
        self,
        config: &T::Config,
        peers: &[usize],
        run: fn(&mut S, StepContext<T>, Step) -> Result<PairReply>,
    ) -> Result<Connection<Step, PairReply>> {
        // In this order, the links close before their buffers are freed.
        let mut owned = (T::connect(config, self.rank, peers)?, S::default());
        let (setup, mut timer) = (self.setup.clone(), self.rank.timer());
        Ok(Connection {
            description: owned.0.describe(),
            serve: Box::new(move |rank, meter, step| {
                // A borrow of the whole pair makes the closure keep it as one value.
                let (transport, state) = std::convert::identity(&mut owned);
                timer.reset(setup.role.pattern.halves(setup.op));
                run(
                    state,
                    StepContext { rank, setup: &setup, transport, timer: &mut timer, meter },
                    step,
                )
            }),
        })
    }
}

/// Waits for every rank that this one has a link to.
fn barrier_before(
    rank: &mut Rank,
    role: &Role,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    let neighbours = || role.partners.iter().chain(&role.parent).chain(&role.children);
    neighbours().try_for_each(|&peer| send_mail(rank, peer, &()))?;
    neighbours().try_for_each(|&peer| rank.await_mail(peer, &mut meanwhile))
}

/// Waits for the partners after a step. The leader writes first, so that no mail disturbs its timing.
fn barrier_after(
    rank: &mut Rank,
    role: &Role,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    if role.leads {
        role.partners.iter().try_for_each(|&partner| send_mail(rank, partner, &()))?;
    }
    role.partners.iter().try_for_each(|&partner| rank.await_mail(partner, &mut meanwhile))?;
    role.partners
        .iter()
        .filter(|_| !role.leads)
        .try_for_each(|&partner| send_mail(rank, partner, &()))
}
