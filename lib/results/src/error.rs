use std::io;
use std::path::{Path, PathBuf};

use crate::text::printable;

/// Why a run could not be read or saved.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `--out` names something that is in use.
    #[error("{0} exists and is not an empty folder; a run is never overwritten, so name another")]
    Occupied(PathBuf),
    /// The system refused a write.
    #[error("cannot write {0}: {1}; check permissions and free space, or use another --out")]
    Write(PathBuf, io::Error),
    /// The system refused a read.
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    /// The file is nothing that fabbench reads.
    #[error("{0}: not a run, a results.csv, or the output of OSU, IMB, perftest or nccl-tests")]
    Unrecognised(PathBuf),
    /// The file is past the limit.
    #[error("{0}: larger than the limit of {1} MiB; split it")]
    TooLarge(PathBuf, u64),
    /// The content is not what it should be.
    #[error("{0}: {1}")]
    Content(PathBuf, String),
}

impl Error {
    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write(path.to_owned(), cause)
    }

    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Read(path.to_owned(), cause)
    }

    pub(crate) fn content(path: &Path, problem: impl ToString) -> Self {
        Self::Content(path.to_owned(), printable(&problem.to_string()))
    }
}
