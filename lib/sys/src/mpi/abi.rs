//! What differs between the two interfaces: constants, and the layout of a status.

use super::Handle;
use crate::LoadError;
use libc::{c_int, c_void};
use libloading::Library;

/// A binary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abi {
    OpenMpi,
    Mpich,
}

/// What a status says about a completed request.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub bytes: usize,
    /// It has meaning only after [`Constants::error_in_status`].
    pub error: c_int,
}

fn address(library: &Library, symbol: &str) -> Result<Handle, LoadError> {
    // SAFETY: only the symbol's address is taken.
    Ok(*unsafe { library.get::<*const c_void>(symbol) }? as Handle)
}

impl Abi {
    pub const MOST_STATUS_BYTES: usize = 24;

    pub(super) fn of(library: &Library) -> Result<Self, LoadError> {
        if address(library, "ompi_mpi_comm_world").is_ok() {
            return Ok(Self::OpenMpi);
        }
        // MPICH's header makes this the value of `MPI_DUP_FN`, so every library of its interface has it.
        address(library, "MPIR_Dup_fn").map(|_| Self::Mpich).map_err(|_| {
            LoadError::new("the library has neither Open MPI's binary interface nor MPICH's")
        })
    }

    #[inline]
    pub fn handle_bytes(self) -> usize {
        if self == Self::OpenMpi { size_of::<usize>() } else { size_of::<c_int>() }
    }

    #[inline]
    pub fn status_bytes(self) -> usize {
        if self == Self::OpenMpi { Self::MOST_STATUS_BYTES } else { 20 }
    }

    /// Where the error and the low half of the byte count lie in a status.
    #[inline]
    pub fn status_offsets(self) -> [usize; 2] {
        if self == Self::OpenMpi { [8, 16] } else { [16, 0] }
    }

    /// Reads the status at the start of `record`.
    #[inline]
    pub fn status(self, record: &[u8]) -> Status {
        let word = |at: usize| record[at..].first_chunk().map_or(0, |it| c_int::from_ne_bytes(*it));
        let [error, bytes] = self.status_offsets().map(word);
        Status { bytes: bytes as usize, error }
    }
}

/// Each handle has its name in C, its symbol in Open MPI and its value in MPICH. Each number has its
/// name in C and its two values.
macro_rules! constants {
    (
        handles { $($handle:ident = $c_handle:ident, $symbol:ident, $value:literal;)* }
        numbers { $($number:ident: $type:ty = $c_number:ident, $open_mpi:literal, $mpich:literal;)* }
    ) => {
        /// A library's predefined values.
        #[derive(Clone, Copy, Debug)]
        pub struct Constants {
            $(pub $handle: Handle,)*
            $(pub $number: $type,)*
        }

        impl Constants {
            pub(super) fn of(abi: Abi, library: &Library) -> Result<Self, LoadError> {
                Ok(match abi {
                    Abi::OpenMpi => Self {
                        $($handle: address(library, stringify!($symbol))?,)*
                        $($number: $open_mpi,)*
                    },
                    Abi::Mpich => Self { $($handle: $value,)* $($number: $mpich,)* },
                })
            }

            /// Each constant's name and its value, as C expressions, for checking against a header.
            pub fn in_c(abi: Abi) -> Vec<(&'static str, &'static str)> {
                match abi {
                    Abi::OpenMpi => vec![
                        $((stringify!($c_handle), concat!("&", stringify!($symbol))),)*
                        $((stringify!($c_number), stringify!($open_mpi)),)*
                    ],
                    Abi::Mpich => vec![
                        $((stringify!($c_handle), stringify!($value)),)*
                        $((stringify!($c_number), stringify!($mpich)),)*
                    ],
                }
            }
        }
    };
}

constants! {
    handles {
        comm_world = MPI_COMM_WORLD, ompi_mpi_comm_world, 0x44000000;
        comm_self = MPI_COMM_SELF, ompi_mpi_comm_self, 0x44000001;
        errors_return = MPI_ERRORS_RETURN, ompi_mpi_errors_return, 0x54000001;
        info_null = MPI_INFO_NULL, ompi_mpi_info_null, 0x1c000000;
        byte = MPI_BYTE, ompi_mpi_byte, 0x4c00010d;
        int = MPI_INT, ompi_mpi_int, 0x4c000405;
        int64 = MPI_INT64_T, ompi_mpi_int64_t, 0x4c00083a;
        float = MPI_FLOAT, ompi_mpi_float, 0x4c00040a;
        double = MPI_DOUBLE, ompi_mpi_double, 0x4c00080b;
        max = MPI_MAX, ompi_mpi_op_max, 0x58000001;
        min = MPI_MIN, ompi_mpi_op_min, 0x58000002;
        sum = MPI_SUM, ompi_mpi_op_sum, 0x58000003;
    }
    numbers {
        status_ignore: usize = MPI_STATUSES_IGNORE, 0, 1;
        lock_shared: c_int = MPI_LOCK_SHARED, 2, 235;
        any_source: c_int = MPI_ANY_SOURCE, -1, -2;
        error_in_status: c_int = MPI_ERR_IN_STATUS, 18, 17;
        error_pending: c_int = MPI_ERR_PENDING, 19, 18;
    }
}
