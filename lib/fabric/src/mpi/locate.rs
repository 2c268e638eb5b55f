//! Finds the MPI library that belongs to the launcher of this process.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
/// Debian and Cray give MPICH names of their own.
const MPICH: &[&str] = &[
    "libmpi.so.12",
    "libmpich.so.12",
    "libmpi_cray.so.12",
    "libmpi_gnu.so.12",
    "libmpi_intel.so.12",
];
/// The programs that start ranks.
const LAUNCHERS: &[&str] = &["orterun", "orted", "prte", "prterun", "prted", "hydra_pmi_proxy"];
/// Where a library lies in an installation. Older Intel MPI has the last.
const FOLDERS: &[&str] = &["lib", "lib64", "lib/release"];

/// The files to try, best first. Those without a folder are for the dynamic loader to find.
///
/// As for a program that was built with the library, `LD_LIBRARY_PATH` comes before the installation.
pub(super) fn candidates() -> Vec<OsString> {
    let is_set = |name| env::var_os(name).is_some();
    let launcher = ancestor_launcher().or_else(mpirun_on_path);
    let names = if is_set("OMPI_COMM_WORLD_SIZE") {
        OPEN_MPI.to_vec()
    } else if is_set("MPI_LOCALNRANKS") || is_set("PALS_RANKID") {
        MPICH.to_vec()
    } else if is_set("PMI_FD") {
        // Slurm's PMI-2, which every MPICH speaks, and Open MPI only in some builds.
        [MPICH, OPEN_MPI].concat()
    } else {
        [OPEN_MPI, MPICH].concat()
    };
    let prefix = launcher.as_deref().and_then(|program| program.parent()?.parent());
    let installed = prefix.iter().flat_map(|prefix| FOLDERS.iter().map(|it| prefix.join(it)));
    let folders = paths_in("LD_LIBRARY_PATH").into_iter().chain(installed);
    let mut files = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    let mut found = Vec::from_iter(files.find(|file| file.is_file()).map(OsString::from));
    // One that is there but fails to load must not give way to another.
    if found.is_empty() {
        found.extend(names.iter().map(OsString::from));
    }
    found
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    let paths = env::var_os(variable).unwrap_or_default();
    env::split_paths(&paths).filter(|path| path.is_absolute()).collect()
}

fn ancestor_launcher() -> Option<PathBuf> {
    let parent_of = |process: &String| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    std::iter::successors(Some("self".to_owned()), parent_of)
        .filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok())
        .find(|program| LAUNCHERS.iter().any(|name| program.ends_with(name)))
}

fn mpirun_on_path() -> Option<PathBuf> {
    paths_in("PATH").iter().find_map(|folder| folder.join("mpirun").canonicalize().ok())
}

/// The file that holds `address` in this process.
pub(super) fn file_at(address: usize) -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let hex = |digits| usize::from_str_radix(digits, 16).ok();
    maps.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let file = Path::new(&line[line.find('/')?..]);
        (hex(start)?..hex(end)?).contains(&address).then(|| file.to_owned())
    })
}
