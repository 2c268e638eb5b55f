//! Where the launcher listens and its token, passed in the environment or a private file.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use super::Token;
use crate::{Identity, wire};

pub const CONTACT_VARIABLE: &str = "FABBENCH_CONTACT";

#[derive(Debug, Serialize, Deserialize)]
pub struct Contact {
    launcher: Identity,
    addresses: Vec<IpAddr>,
    pub port: u16,
    pub token: Token,
    pub timeout: Duration,
}

impl Contact {
    pub fn new(port: u16, token: Token, timeout: Duration) -> io::Result<Self> {
        let interfaces = if_addrs::get_if_addrs()?.into_iter();
        let reachable = interfaces.filter(|it| !it.is_loopback() && !it.is_link_local());
        let addresses = reachable.map(|interface| interface.ip()).take(32).collect();
        Ok(Self { launcher: Identity::here(), addresses, port, token, timeout })
    }

    /// Ways to reach the launcher, best first. Its name leads, as that is usually on the
    /// management network and not on the fabric under test.
    pub fn hosts(&self) -> Vec<String> {
        if self.launcher == Identity::here() {
            return vec!["127.0.0.1".to_owned(), "::1".to_owned()];
        }
        let addresses = self.addresses.iter().map(IpAddr::to_string);
        [self.launcher.host_name.clone()].into_iter().chain(addresses).collect()
    }

    pub fn to_text(&self) -> String {
        hex::encode(wire::frame(self))
    }

    pub fn from_text(text: &[u8]) -> io::Result<Self> {
        let contact = hex::decode(text).ok().and_then(|bytes| wire::unframe(&bytes).ok()?);
        let (contact, _) = contact.ok_or_else(|| {
            io::Error::other("the launcher's contact details are unreadable; every host must run the same version")
        })?;
        Ok(contact)
    }

    /// Writes every file that can be written. Each goes away when its handle is dropped.
    pub fn write(&self, paths: &[PathBuf]) -> io::Result<Vec<TempPath>> {
        let write = |path: &PathBuf| {
            let mut file = NamedTempFile::new_in(folder_of(path))?;
            file.write_all(self.to_text().as_bytes())?;
            file.persist(path)?;
            TempPath::try_from_path(path)
        };
        let mut results: Vec<_> = paths.iter().map(write).collect();
        if results.iter().any(Result::is_ok) {
            results.retain(Result::is_ok);
        }
        results.into_iter().collect::<io::Result<_>>().map_err(|error| {
            let why =
                format!("{error}; name a writable folder that all hosts share with --join-dir");
            io::Error::new(error.kind(), why)
        })
    }

    /// Reads the first of the files that exists and is this user's alone.
    pub fn find(paths: &[PathBuf]) -> io::Result<Self> {
        paths.iter().find_map(|path| read_private(path).ok()).map_or_else(
            || {
                let folders: Vec<_> =
                    paths.iter().map(|path| folder_of(path).display().to_string()).collect();
                Err(io::Error::other(format!(
                    "it wrote no contact file in {}",
                    folders.join(" or ")
                )))
            },
            |text| Self::from_text(&text),
        )
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn read_private(path: &Path) -> io::Result<Vec<u8>> {
    // Opening the folder makes NFS forget that the file was missing a moment ago.
    let _ = fs::read_dir(folder_of(path));
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let about = file.metadata()?;
    if about.uid() != rustix::process::geteuid().as_raw() || about.mode() & 0o077 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut text = Vec::new();
    file.take(64 << 10).read_to_end(&mut text)?;
    Ok(text)
}
