//! A rank's side of the library's conformance checks.

use super::{Connection, Serve};
use crate::control::Rank;
use crate::protocol::ConnectChecks;
use crate::transport::Visitor;
use fabbench_fabric::conformance::{self, Check, Outcome};
use fabbench_fabric::{Datagram, Messaging, Result, Rma, Transport};

/// Runs the check with a given index.
pub type Checks = Serve<usize, Outcome>;
type Opened = (Vec<String>, Connection<usize, Outcome>);

/// Also returns the names of the checks that apply to the transport.
pub fn connect(rank: &mut Rank, setup: &ConnectChecks) -> Result<Opened> {
    setup.transport.dispatch(Connector { rank, with_peer: setup.with_peer })
}

struct Connector<'a> {
    rank: &'a mut Rank,
    with_peer: bool,
}

impl Connector<'_> {
    fn open<T: Transport + 'static>(
        self,
        config: &T::Config,
        checks: Vec<Check<T>>,
    ) -> Result<Opened> {
        let mut transport: T = match self.with_peer {
            true => conformance::connect(config, self.rank)?,
            false => T::connect(config, self.rank, &[])?,
        };
        let names = checks.iter().map(|check| check.name.to_owned()).collect();
        let description = transport.describe();
        let serve: Checks = Box::new(move |rank, _, index| checks[index].run(&mut transport, rank));
        Ok((names, Connection { description, serve }))
    }
}

impl Visitor for Connector<'_> {
    type Output = Opened;

    fn messaging<T: Messaging + 'static>(self, config: &T::Config) -> Result<Opened> {
        self.open(config, conformance::messaging_checks::<T>())
    }

    fn rma<T: Rma + 'static>(self, config: &T::Config) -> Result<Opened> {
        let mut checks = conformance::messaging_checks::<T>();
        checks.extend(conformance::rma_checks());
        self.open(config, checks)
    }

    fn library_rma<T: Rma<Config: Clone> + 'static>(self, config: &T::Config) -> Result<Opened> {
        self.rma::<T>(config)
    }

    fn datagram<T: Datagram + 'static>(self, config: &T::Config) -> Result<Opened> {
        self.open(config, conformance::datagram_checks::<T>())
    }
}
