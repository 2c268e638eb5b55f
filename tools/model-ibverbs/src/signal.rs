//! Named pipes that carry asynchronous and completion events to the process that waits for them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use fabbench_sys::verbs::*;
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::shared::next_id;
use crate::world::world;

/// The reading end of a pipe: a context's `async_fd`, or a completion channel.
pub struct Pipe {
    pub id: u32,
    file: File,
}

impl Pipe {
    pub fn create() -> io::Result<Self> {
        let id = next_id()?;
        mkfifoat(CWD, path(id), Mode::RUSR | Mode::WUSR)?;
        // Open for writing too, so that a read waits for an event and never sees the end of the file.
        Ok(Self { id, file: File::options().read(true).write(true).open(path(id))? })
    }

    pub fn fd(&self) -> i32 {
        self.file.as_raw_fd()
    }

    /// The next kind and object. Waits unless the program made the descriptor non-blocking.
    pub fn receive(&self) -> io::Result<(u32, u32)> {
        let mut bytes = [0; 8];
        rustix::io::read(&self.file, &mut bytes)?;
        let message = u64::from_ne_bytes(bytes);
        Ok(((message >> 32) as u32, message as u32))
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = fs::remove_file(path(self.id));
    }
}

fn path(id: u32) -> PathBuf {
    world().folder.join(format!("Pipe-{id}"))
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
