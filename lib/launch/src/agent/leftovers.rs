//! Files that a rank's libraries may leave behind.

use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

/// Set for the copy of the agent that only sweeps.
pub const SWEEPER_VARIABLE: &str = "FABBENCH_SWEEPER";

/// Path prefixes whose files are removed when this is dropped.
#[derive(Default)]
pub struct Leftovers(Vec<Vec<u8>>);

impl Leftovers {
    pub fn add(&mut self, prefix: Vec<u8>) {
        self.0.push(prefix);
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.0.iter().for_each(|prefix| remove(prefix));
    }
}

fn remove(prefix: &[u8]) {
    let Some(slash) = prefix.iter().rposition(|&byte| byte == b'/') else { return };
    let (folder, stem) = prefix.split_at(slash + 1);
    if stem.is_empty() || !folder.starts_with(b"/") {
        return;
    }
    let user = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(OsStr::from_bytes(folder)).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(stem)
            && entry.metadata().is_ok_and(|file| file.uid() == user)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A process that removes the files if the agent is killed. Started with the first prefix.
#[derive(Default)]
pub struct Sweeper(Option<Child>);

impl Sweeper {
    pub fn add(&mut self, prefix: &[u8]) {
        if self.0.is_none() {
            self.0 = start_sweeper().ok();
        }
        if let Some(input) = self.0.as_mut().and_then(|child| child.stdin.as_mut())
            && !prefix.contains(&0)
        {
            let _ = input.write_all(&[prefix, &[0]].concat());
        }
    }
}

fn start_sweeper() -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("agent").env(SWEEPER_VARIABLE, "1").process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The sweeper's life: it reads prefixes until the agent is gone.
pub fn sweep() -> io::Result<()> {
    drop(Leftovers(io::stdin().lock().split(0).collect::<io::Result<_>>()?));
    Ok(())
}
