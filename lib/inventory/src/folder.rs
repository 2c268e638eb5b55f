//! Reading a file tree in which anything may be missing, huge, binary or a pipe.

use std::fs::{self, OpenOptions};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::fs::OFlags;

/// More than any sysfs attribute or small `/proc` file holds.
const TEXT_LIMIT: u64 = 64 << 10;

/// A folder under the host's root.
#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A leading slash is dropped, so an absolute path stays under this folder.
    pub fn at(&self, path: &str) -> Self {
        Self(self.0.join(path.trim_start_matches('/')))
    }

    /// The start of a regular file. Anything else stays unopened: opening a device can act on it.
    pub fn bytes(&self, file: &str, limit: u64) -> Option<Vec<u8>> {
        let path = self.at(file).0;
        let size = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?.len();
        let no_wait = OFlags::NONBLOCK.bits() as i32;
        let file = OpenOptions::new().read(true).custom_flags(no_wait).open(path).ok()?;
        let mut bytes = Vec::with_capacity(size.max(4096).min(limit) as usize + 1);
        file.take(limit).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// The start of a text file, trimmed and without control codes; `None` if that leaves nothing.
    pub fn head(&self, file: &str, limit: u64) -> Option<String> {
        let mut text = String::from_utf8_lossy(&self.bytes(file, limit)?).into_owned();
        text.retain(|c| c != '\u{feff}' && (!c.is_control() || c == '\n' || c == '\t'));
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn text(&self, file: &str) -> Option<String> {
        self.head(file, TEXT_LIMIT)
    }

    pub fn parse<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.parse().ok()
    }

    /// A number written as `0x1f`, or in decimal without the prefix.
    pub fn number(&self, file: &str) -> Option<u32> {
        let text = self.text(file)?;
        text.strip_prefix("0x").map_or(text.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
    }

    pub fn is_listable(&self) -> bool {
        fs::read_dir(&self.0).is_ok()
    }

    /// The names in this folder, in no order.
    pub fn names(&self) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().map_while(Result::ok);
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// The entries named `prefix` and a number, with that number.
    pub fn numbered<T: FromStr>(&self, prefix: &str) -> impl Iterator<Item = (T, Self)> {
        self.names().filter_map(move |name| {
            Some((name.strip_prefix(prefix)?.parse().ok()?, self.at(&name)))
        })
    }

    /// The last part of what a symbolic link points to.
    pub fn link_name(&self, link: &str) -> Option<String> {
        Self(fs::read_link(self.at(link).0).ok()?).name().map(str::to_owned)
    }

    /// This entry with every symbolic link followed.
    pub fn resolved(&self) -> Option<Self> {
        fs::canonicalize(&self.0).ok().map(Self)
    }

    pub fn name(&self) -> Option<&str> {
        self.0.file_name()?.to_str()
    }
}

/// The value of the first `key<separator>value` line.
pub fn field<'a>(text: &'a str, key: &str, separator: char) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}
