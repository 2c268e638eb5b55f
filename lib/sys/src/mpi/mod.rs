//! MPI libraries, in both binary interfaces that are in use: Open MPI's, and the one that MPICH shares
//! with Intel MPI, MVAPICH and Cray MPICH.
//!
//! A handle is a pointer in the first and an `int` in the second. On 64-bit Linux either is passed in
//! one register or stack slot, so one table serves both.

mod abi;

pub use abi::{Abi, Constants, Status};

use crate::LoadError;
use libc::{c_char, c_int, c_void};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use std::ffi::OsStr;

/// Any of MPI's handles. One that a call will write must start as 0.
pub type Handle = usize;
type In = *const c_void;
type Out = *mut c_void;
type Ints = *const c_int;
/// Handles of [`Abi::handle_bytes`] each, end to end.
type Requests = *mut u8;
/// Records of [`Abi::status_bytes`] each, end to end.
type Statuses = *mut u8;

crate::load::function_table! {
    /// The functions of MPI 3 that are used.
    #[allow(non_snake_case)]
    Functions;
    required {
        fn MPI_Init(*mut c_int, *mut *mut *mut c_char) -> c_int;
        fn MPI_Finalize() -> c_int;
        fn MPI_Get_library_version(*mut c_char, *mut c_int) -> c_int;
        fn MPI_Error_string(c_int, *mut c_char, *mut c_int) -> c_int;
        fn MPI_Comm_rank(Handle, *mut c_int) -> c_int;
        fn MPI_Comm_size(Handle, *mut c_int) -> c_int;
        fn MPI_Comm_set_errhandler(Handle, Handle) -> c_int;

        fn MPI_Send(In, c_int, Handle, c_int, c_int, Handle) -> c_int;
        fn MPI_Recv(Out, c_int, Handle, c_int, c_int, Handle, Statuses) -> c_int;
        fn MPI_Sendrecv(
            In, c_int, Handle, c_int, c_int, Out, c_int, Handle, c_int, c_int, Handle, Statuses
        ) -> c_int;
        fn MPI_Sendrecv_replace(
            Out, c_int, Handle, c_int, c_int, c_int, c_int, Handle, Statuses
        ) -> c_int;
        fn MPI_Isend(In, c_int, Handle, c_int, c_int, Handle, Requests) -> c_int;
        fn MPI_Irecv(Out, c_int, Handle, c_int, c_int, Handle, Requests) -> c_int;
        fn MPI_Iprobe(c_int, c_int, Handle, *mut c_int, Statuses) -> c_int;
        fn MPI_Wait(Requests, Statuses) -> c_int;
        fn MPI_Test(Requests, *mut c_int, Statuses) -> c_int;
        fn MPI_Waitall(c_int, Requests, Statuses) -> c_int;
        fn MPI_Testall(c_int, Requests, *mut c_int, Statuses) -> c_int;

        fn MPI_Comm_group(Handle, *mut Handle) -> c_int;
        fn MPI_Group_incl(Handle, c_int, Ints, *mut Handle) -> c_int;
        fn MPI_Group_free(*mut Handle) -> c_int;
        fn MPI_Comm_create_group(Handle, Handle, c_int, *mut Handle) -> c_int;
        fn MPI_Comm_free(*mut Handle) -> c_int;
        fn MPI_Win_allocate(isize, c_int, Handle, Handle, *mut Out, *mut Handle) -> c_int;
        fn MPI_Win_set_errhandler(Handle, Handle) -> c_int;
        fn MPI_Win_free(*mut Handle) -> c_int;
        fn MPI_Win_lock(c_int, c_int, c_int, Handle) -> c_int;
        fn MPI_Win_unlock(c_int, Handle) -> c_int;
        fn MPI_Win_flush(c_int, Handle) -> c_int;
        fn MPI_Put(In, c_int, Handle, c_int, isize, c_int, Handle, Handle) -> c_int;
        fn MPI_Get(Out, c_int, Handle, c_int, isize, c_int, Handle, Handle) -> c_int;
        fn MPI_Fetch_and_op(In, Out, Handle, c_int, isize, Handle, Handle) -> c_int;
        fn MPI_Compare_and_swap(In, In, Out, Handle, c_int, isize, Handle) -> c_int;

        fn MPI_Barrier(Handle) -> c_int;
        fn MPI_Ibarrier(Handle, Requests) -> c_int;
        fn MPI_Bcast(Out, c_int, Handle, c_int, Handle) -> c_int;
        fn MPI_Ibcast(Out, c_int, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Reduce(In, Out, c_int, Handle, Handle, c_int, Handle) -> c_int;
        fn MPI_Ireduce(In, Out, c_int, Handle, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Allreduce(In, Out, c_int, Handle, Handle, Handle) -> c_int;
        fn MPI_Iallreduce(In, Out, c_int, Handle, Handle, Handle, Requests) -> c_int;
        fn MPI_Reduce_scatter(In, Out, Ints, Handle, Handle, Handle) -> c_int;
        fn MPI_Ireduce_scatter(In, Out, Ints, Handle, Handle, Handle, Requests) -> c_int;
        fn MPI_Gather(In, c_int, Handle, Out, c_int, Handle, c_int, Handle) -> c_int;
        fn MPI_Igather(In, c_int, Handle, Out, c_int, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Gatherv(In, c_int, Handle, Out, Ints, Ints, Handle, c_int, Handle) -> c_int;
        fn MPI_Igatherv(In, c_int, Handle, Out, Ints, Ints, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Scatter(In, c_int, Handle, Out, c_int, Handle, c_int, Handle) -> c_int;
        fn MPI_Iscatter(In, c_int, Handle, Out, c_int, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Scatterv(In, Ints, Ints, Handle, Out, c_int, Handle, c_int, Handle) -> c_int;
        fn MPI_Iscatterv(In, Ints, Ints, Handle, Out, c_int, Handle, c_int, Handle, Requests) -> c_int;
        fn MPI_Allgather(In, c_int, Handle, Out, c_int, Handle, Handle) -> c_int;
        fn MPI_Iallgather(In, c_int, Handle, Out, c_int, Handle, Handle, Requests) -> c_int;
        fn MPI_Allgatherv(In, c_int, Handle, Out, Ints, Ints, Handle, Handle) -> c_int;
        fn MPI_Iallgatherv(In, c_int, Handle, Out, Ints, Ints, Handle, Handle, Requests) -> c_int;
        fn MPI_Alltoall(In, c_int, Handle, Out, c_int, Handle, Handle) -> c_int;
        fn MPI_Ialltoall(In, c_int, Handle, Out, c_int, Handle, Handle, Requests) -> c_int;
        fn MPI_Alltoallv(In, Ints, Ints, Handle, Out, Ints, Ints, Handle, Handle) -> c_int;
        fn MPI_Ialltoallv(In, Ints, Ints, Handle, Out, Ints, Ints, Handle, Handle, Requests) -> c_int;
    }
    optional {}
}

/// A loaded library.
pub struct Mpi {
    pub abi: Abi,
    pub functions: Functions,
    pub constants: Constants,
}

impl Mpi {
    /// Loads `file` for the life of the process.
    ///
    /// # Safety
    /// If the file has MPI's functions, it must be an MPI library of one of the two interfaces.
    pub unsafe fn load(file: &OsStr) -> Result<Self, LoadError> {
        // SAFETY: the caller's promise. Open MPI's components look for its symbols globally.
        unsafe {
            let library = Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL)?;
            let library: &'static libloading::Library = Box::leak(Box::new(library.into()));
            let (functions, abi) = (Functions::of(library)?, Abi::of(library)?);
            Ok(Self { abi, functions, constants: Constants::of(abi, library)? })
        }
    }
}
