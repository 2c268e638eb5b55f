//! Named pipes that carry asynchronous and completion events to the process that waits for them.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use fabbench_sys::verbs::*;
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::process::process;

/// Makes the pipe of a context or a completion channel, and gives its reading end.
pub fn create_pipe(id: u32) -> io::Result<RawFd> {
    mkfifoat(CWD, path(id), Mode::RUSR | Mode::WUSR)?;
    // Open for writing too, so that a read waits for an event and never sees the end of the file.
    Ok(File::options().read(true).write(true).open(path(id))?.into_raw_fd())
}

/// The next kind and object. Waits unless the program made the descriptor non-blocking.
pub fn receive(pipe: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let mut bytes = [0; 8];
    rustix::io::read(pipe, &mut bytes)?;
    let message = u64::from_ne_bytes(bytes);
    Ok(((message >> 32) as u32, message as u32))
}

fn path(id: u32) -> PathBuf {
    process().folder.join(format!("Pipe-{id}"))
}

/// Tells a pipe's reader about an object, or a port. An event that nobody is left to read is dropped.
pub fn send(pipe: u32, kind: u32, object: u32) {
    let message = u64::from(kind) << 32 | u64::from(object);
    let file =
        File::options().write(true).custom_flags(libc::O_NONBLOCK).read(true).open(path(pipe));
    let _ = file.and_then(|mut file| file.write_all(&message.to_ne_bytes()));
}

/// Raises an asynchronous event on a context.
pub fn raise(context: u32, event: ibv_event_type, object: u32) {
    send(context, event.0, object);
}
