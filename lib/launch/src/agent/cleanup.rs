//! Files that a rank's libraries may leave behind.

use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

/// Set for the copy of the agent that only removes files.
pub const CLEANER_VARIABLE: &str = "FABBENCH_CLEANER";

/// Path prefixes whose files are removed when this is dropped.
#[derive(Default)]
pub struct TemporaryFiles(Vec<Vec<u8>>);

impl TemporaryFiles {
    pub fn add(&mut self, prefix: Vec<u8>) {
        self.0.push(prefix);
    }
}

impl Drop for TemporaryFiles {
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
pub struct Cleaner(Option<Child>);

impl Cleaner {
    pub fn add(&mut self, prefix: &[u8]) {
        if self.0.is_none() {
            self.0 = start_cleaner().ok();
        }
        if let Some(input) = self.0.as_mut().and_then(|child| child.stdin.as_mut())
            && !prefix.contains(&0)
        {
            let _ = input.write_all(&[prefix, &[0]].concat());
        }
    }
}

fn start_cleaner() -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("agent").env(CLEANER_VARIABLE, "1").process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// All that the cleaner does: it reads prefixes until the agent is gone, then removes the files.
pub fn clean() -> io::Result<()> {
    drop(TemporaryFiles(io::stdin().lock().split(0).collect::<io::Result<_>>()?));
    Ok(())
}
