//! Keeps a library's abort from reaching its launcher.
//!
//! MPICH's family aborts by a command on the socket in `PMI_FD`. The launcher then kills every
//! process at once, with all that the library has printed into a pipe, and before anything can be
//! saved. So a thread passes on that socket's traffic, and at that command ends only this process.

use crate::{Error, ErrorKind, Result};
use rustix::fs::FileType;
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

/// The same in PMI 1, and in PMI 2 after a length of six characters.
const ABORT: &[u8] = b"cmd=abort";
const LENGTH_BYTES: usize = 6;

pub(super) fn intercept_abort() -> Result<()> {
    let Some(number) = std::env::var("PMI_FD").ok().and_then(|it| it.parse::<i32>().ok()) else {
        return Ok(());
    };
    let path = format!("/proc/self/fd/{number}");
    if !rustix::fs::stat(path).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_socket()) {
        return Ok(());
    }
    // SAFETY: it is open, the launcher passed it for the library, and that has not started yet.
    let mut inherited = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
    relay(&mut inherited).map_err(|error| {
        Error::os(ErrorKind::Exhausted, "cannot relay MPI's messages to its launcher", error)
    })
}

fn relay(inherited: &mut OwnedFd) -> io::Result<()> {
    let (mut launcher, (mut library, its_end)) =
        (File::from(inherited.try_clone()?), UnixStream::pair()?);
    rustix::io::dup2(its_end, inherited)?;
    let mut back = (launcher.try_clone()?, library.try_clone()?);
    thread::Builder::new().spawn(move || {
        let _ = pass_on(&mut back.0, &mut back.1, |_| ());
        back.1.shutdown(std::net::Shutdown::Write)
    })?;
    thread::Builder::new().spawn(move || {
        pass_on(&mut library, &mut launcher, |command| {
            if [0, LENGTH_BYTES]
                .iter()
                .any(|&at| command.get(at..).is_some_and(|it| it.starts_with(ABORT)))
            {
                let _ =
                    writeln!(io::stderr(), "MPI aborted: {}", command.trim_ascii().escape_ascii());
                // SAFETY: it only ends the process. Exit handlers would race with the library's own.
                unsafe { libc::_exit(1) }
            }
        })
    })?;
    Ok(())
}

/// A library writes each command whole, and waits for the answer, so each read is one command.
fn pass_on(from: &mut impl Read, to: &mut impl Write, inspect: impl Fn(&[u8])) -> io::Result<()> {
    let mut bytes = [0; 4096];
    loop {
        match from.read(&mut bytes) {
            Ok(0) => return Ok(()),
            Ok(len) => {
                inspect(&bytes[..len]);
                to.write_all(&bytes[..len])?;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
