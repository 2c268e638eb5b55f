//! Reads the files that users bring.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub(crate) fn read_text(path: &Path, most_mebibytes: u64) -> io::Result<String> {
    let (most, mut bytes) = (most_mebibytes << 20, Vec::new());
    File::open(path)?.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        return Err(io::Error::other(format!("it exceeds the limit of {most_mebibytes} MiB")));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
