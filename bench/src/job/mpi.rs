//! Starts and ends the site's MPI, which all of a job's ranks must do together.

use super::Job;
use crate::control::Phase;
use crate::exit::{Failure, FailureKind};
use crate::protocol::{FinishMpi, StartMpi};

/// A library takes longer to start on many hosts than our own transports take to connect.
const TIMEOUTS_TO_START: u32 = 3;

impl Job {
    pub(super) fn start_mpi(&mut self) -> Result<(), Failure> {
        self.launcher.hold_joined(true)?;
        let time_limit = self.args.timeout * TIMEOUTS_TO_START;
        let phase = Phase { doing: "starting MPI".to_owned(), time_limit };
        let start = StartMpi { library: self.args.mpi_library.clone(), ranks: self.size() };
        let started = self.launcher.ask(phase, vec![((0..self.size()).collect(), start)]);
        started.map(drop).map_err(|mut failure| {
            if failure.kind == FailureKind::Incomplete
                && std::env::var_os("SLURM_STEP_ID").is_some()
            {
                failure.message +=
                    "\nUnder srun, Open MPI needs --mpi=pmix, and MPICH's family --mpi=pmi2";
            }
            failure
        })
    }

    /// Call once nothing more is to be measured, unless a rank has failed and may be stuck.
    pub fn finish(&mut self) -> Result<(), Failure> {
        if !self.capabilities().needs_mpi {
            return Ok(());
        }
        let all = (0..self.size()).collect();
        self.launcher.ask(Phase::new("ending MPI"), vec![(all, FinishMpi)])?;
        self.launcher.hold_joined(false)
    }
}
