//! Files that a rank's libraries may leave behind.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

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
