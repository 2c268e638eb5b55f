//! Keeps the exit status of a failed MPI job under Hydra, the launcher of MPICH and Intel MPI.

use std::env;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use crate::agent::GRACE;

/// Signs off in the place of a rank that has ended without `MPI_Finalize`. Otherwise Hydra may give
/// the job status 1, which means a failed verdict, whatever its processes return.
pub fn finalize() {
    let number = env::var("MPI_LOCALNRANKS").and(env::var("PMI_FD")).ok();
    if let Some(number) = number.and_then(|number| number.parse().ok()) {
        // The job has failed already, and only its status depends on this.
        let _ = send_finalize(number);
    }
}

fn send_finalize(inherited: i32) -> io::Result<()> {
    let this_process = pidfd_open(getpid(), PidfdFlags::empty())?;
    let mut hydra =
        UnixStream::from(pidfd_getfd(this_process, inherited, PidfdGetfdFlags::empty())?);
    hydra.set_read_timeout(Some(GRACE))?;
    hydra.write_all(b"cmd=finalize\n")?;
    // Hydra answers, and then closes the socket.
    io::copy(&mut hydra, &mut io::sink()).map(drop)
}
