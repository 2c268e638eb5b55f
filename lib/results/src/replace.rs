//! Replaces a file in one step.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Replaces a file with what `fill` writes, so that no reader ever finds half of it.
pub fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let as_umask_allows = Permissions::from_mode(0o666);
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().permissions(as_umask_allows).tempfile_in(folder)?;
    fill(file.as_file_mut())?;
    file.persist(path).map(drop).map_err(io::Error::from)
}
