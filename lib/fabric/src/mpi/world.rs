//! The library of this process, from `MPI_Init` to `MPI_Finalize`.

use super::{locate, pmi};
use crate::foreign::text;
use crate::tagged::environment::recorded;
use crate::{Description, Error, ErrorKind, Result};
use fabbench_sys::mpi::{Mpi as Library, Status};
use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Deref;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

/// The variables through which sites tune their MPI and the layers beneath it.
const SETTINGS: &[&str] = &[
    "OMPI_MCA_",
    "I_MPI_",
    "MPICH_",
    "MPIR_CVAR_",
    "MV2_",
    "MVP_",
    "UCX_",
    "UCC_",
    "HCOLL_",
    "FI_",
    "PSM2_",
    "PSM3_",
];
/// Those of them that a launcher sets for one job. Some are its secrets.
const OF_THE_JOB: &[&str] = &[
    "OMPI_MCA_orte_",
    "OMPI_MCA_ess",
    "OMPI_MCA_pmix",
    "OMPI_MCA_initial_wdir",
    "OMPI_MCA_num_procs",
    "OMPI_MCA_opa_precondition_transports",
    "OMPI_MCA_PREFIXES",
    "I_MPI_INFO_",
    "I_MPI_HYDRA_",
    "I_MPI_PIN_INFO",
    "I_MPI_PIN_MAPPING",
    "I_MPI_RETURN_",
    "I_MPI_JOB_",
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
    "MPICH_INTERFACE_HOSTNAME",
];
/// The most that either interface writes for a version or an error.
const MOST_TEXT_BYTES: usize = 8192;

thread_local! {
    /// MPI is started for one thread only.
    static WORLD: Cell<Option<&'static World>> = const { Cell::new(None) };
}

pub(super) struct World {
    library: Library,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) description: Description,
    /// Why the library must not be called any more.
    closed: Cell<Option<&'static str>>,
}

impl Deref for World {
    type Target = Library;

    #[inline]
    fn deref(&self) -> &Library {
        &self.library
    }
}

/// Loads an MPI library and initialises it for this thread. Every rank of the job must call this, once.
///
/// Without a `file`, it takes the library that belongs to the launcher. It fails unless the library
/// agrees that this is rank `rank` of `size`. A library may also end the process or never return.
pub fn start(file: Option<&Path>, (rank, size): (usize, usize)) -> Result<()> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(Error::new(ErrorKind::InvalidInput, "a process can start MPI only once"));
    }
    let library = load(file)?;
    pmi::intercept_abort()?;
    // A library adds variables of its own as it starts.
    let description = describe(&library);
    let mut world = World { library, rank, size, description, closed: Cell::new(None) };
    let (calls, constants, mut found) = (&world.functions, world.constants, [0; 2]);
    // SAFETY: this is the first call, and the handles are the library's own.
    unsafe {
        world.check("MPI_Init", (calls.MPI_Init)(null_mut(), null_mut()))?;
        for communicator in [constants.comm_world, constants.comm_self] {
            (calls.MPI_Comm_set_errhandler)(communicator, constants.errors_return);
        }
        (calls.MPI_Comm_rank)(constants.comm_world, &mut found[0]);
        (calls.MPI_Comm_size)(constants.comm_world, &mut found[1]);
    }
    if found != [rank, size].map(|number| number as c_int) {
        let (file, [its_rank, its_size]) = (&world.description.settings["library"], found);
        let cause = format_args!(
            "{file} takes rank {rank} of {size} for rank {its_rank} of {its_size}, so it does not \
             belong to the launcher"
        );
        return Err(Error::new(ErrorKind::Connect, cause).advise(
            "Use that library's own mpirun, give srun the --mpi that it needs, or name another \
             library with --mpi-library",
        ));
    }
    world.description.max_message = c_int::MAX as usize;
    WORLD.set(Some(Box::leak(Box::new(world))));
    Ok(())
}

/// Ends MPI. Every rank must call this after dropping its transports, or its launcher reports a failure.
pub fn finish() -> Result<()> {
    let world = World::get()?;
    world.closed.set(Some("MPI has been ended"));
    // SAFETY: MPI is running on this thread, and `ensure_open` refuses any later call.
    world.check("MPI_Finalize", unsafe { (world.functions.MPI_Finalize)() })
}

fn load(file: Option<&Path>) -> Result<Library> {
    let mut failures = Vec::new();
    for file in file.map_or_else(locate::candidates, |file| vec![file.into()]) {
        // SAFETY: it has the name of an MPI library, or the user says that it is one.
        match unsafe { Library::load(&file) } {
            Ok(library) => return Ok(library),
            Err(error) => failures.push(error.to_string()),
        }
    }
    let cause = format_args!("cannot load an MPI library: {}", failures.join("; "));
    Err(Error::new(ErrorKind::Unavailable, cause)
        .advise("Load your MPI's module on every host, or name its libmpi.so with --mpi-library"))
}

fn describe(library: &Library) -> Description {
    let get_version = library.functions.MPI_Get_library_version;
    let mut version = [0; MOST_TEXT_BYTES + 1];
    // SAFETY: it may be called before `MPI_Init`, and leaves the last byte 0.
    let version = unsafe {
        get_version(version.as_mut_ptr(), &mut 0);
        text(version.as_ptr())
    };
    let file = locate::file_at(get_version as usize).unwrap_or_default().display().to_string();
    let mut settings = recorded(SETTINGS);
    settings.retain(|name, _| !OF_THE_JOB.iter().any(|prefix| name.starts_with(prefix)));
    let name = short_name(&version);
    let notes = vec![format!("measuring {name}, from {file}")];
    settings.insert("library".into(), file);
    settings.insert("library_version".into(), Vec::from_iter(version.split_whitespace()).join(" "));
    Description { device: Some(name), settings, notes, ..Description::default() }
}

/// The name and release at the start of a library's description of itself.
fn short_name(version: &str) -> String {
    let first = version.lines().next().unwrap_or_default();
    let first = first.trim_start_matches("MPI VERSION").split(',').next().unwrap_or_default();
    let words = first.split([' ', '\t', ':']);
    let mut words = Vec::from_iter(
        words.filter(|word| !matches!(*word, "" | "Version" | "version" | "Library")),
    );
    let is_release = |word: &&str| word.trim_start_matches('v').starts_with(char::is_numeric);
    words.truncate(words.iter().position(is_release).map_or(words.len(), |release| release + 1));
    words.join(" ")
}

impl World {
    pub(super) fn get() -> Result<&'static Self> {
        let world = WORLD.get().ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "MPI is not running on this thread")
                .advise("Call `mpi::start` first")
        })?;
        world.ensure_open().map(|()| world)
    }

    /// Comes before any call. After an error, the library's requests are in no known state.
    #[inline]
    pub(super) fn ensure_open(&self) -> Result<()> {
        self.closed.get().map_or(Ok(()), |why| Err(Error::new(ErrorKind::Transfer, why)))
    }

    /// Turns what a call returned into an error, in the library's own words.
    #[inline]
    pub(super) fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.failure(call, code)) }
    }

    /// The same for a call that completed `count` requests, one of whose statuses may hold the cause.
    #[inline]
    pub(super) fn check_all(
        &self,
        call: &str,
        code: c_int,
        statuses: &[u8],
        count: usize,
    ) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let in_status = code == self.constants.error_in_status;
        let mut errors = self.statuses(statuses).take(count).map(|status| status.error);
        let is_cause =
            |error: &c_int| in_status && ![0, self.constants.error_pending].contains(error);
        Err(self.failure(call, errors.find(is_cause).unwrap_or(code)))
    }

    /// Reads the statuses that a call has written.
    #[inline]
    pub(super) fn statuses(&self, bytes: &[u8]) -> impl Iterator<Item = Status> {
        bytes.chunks(self.abi.status_bytes()).map(|record| self.abi.status(record))
    }

    #[cold]
    fn failure(&self, call: &str, code: c_int) -> Error {
        let mut words = [0; MOST_TEXT_BYTES + 1];
        // SAFETY: there is room for the longest text, which leaves the last byte 0.
        let words = unsafe {
            (self.functions.MPI_Error_string)(code, words.as_mut_ptr(), &mut 0);
            text(words.as_ptr())
        };
        self.closed.set(Some("MPI cannot be used after its earlier error"));
        let name = self.description.device.as_deref().unwrap_or_default();
        Error::new(ErrorKind::Transfer, format_args!("{call} of {name} failed: {words}")).advise(
            "Add --rank-output to see what the library prints, and try --transport auto to test \
             the fabric without it",
        )
    }

    /// For the argument of a call whose status is not wanted.
    #[inline]
    pub(super) fn no_status(&self) -> *mut u8 {
        self.constants.status_ignore as *mut u8
    }
}

#[cfg(test)]
mod tests {
    use super::short_name;

    #[test]
    fn each_familys_version_gives_its_name_and_release() {
        for (version, name) in [
            ("Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4", "Open MPI v4.1.4"),
            ("MPICH Version:\t4.0.2\nMPICH Release date:\tThu", "MPICH 4.0.2"),
            ("Intel(R) MPI Library 2021.17 for Linux* OS\n", "Intel(R) MPI 2021.17"),
            ("MVAPICH2 Version      :\t2.3.7\n", "MVAPICH2 2.3.7"),
            (
                "MPI VERSION    : CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)",
                "CRAY MPICH 8.1.28.15",
            ),
        ] {
            assert_eq!(short_name(version), name);
        }
    }
}
