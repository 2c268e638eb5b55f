//! Loads a library and fills its table of functions.

use libloading::Library;
use std::error::Error;
use std::fmt;

/// Why a library cannot be used, in the dynamic loader's words.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl LoadError {
    pub(crate) fn new(cause: &str) -> Self {
        Self(cause.to_owned())
    }
}

impl From<libloading::Error> for LoadError {
    fn from(error: libloading::Error) -> Self {
        Self(error.source().map_or_else(|| error.to_string(), ToString::to_string))
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for LoadError {}

/// Opens a library for the life of the process, since its threads and handlers may outlive any owner.
///
/// # Safety
/// The library's initialisers must have no preconditions, as those of system libraries do not.
pub unsafe fn open(file: &str) -> Result<&'static Library, LoadError> {
    // SAFETY: the caller's promise.
    Ok(Box::leak(Box::new(unsafe { Library::new(file) }?)))
}

/// Declares a library's table. Functions under `optional` are `None` in releases that lack them.
macro_rules! function_table {
    ($(#[$meta:meta])* $table:ident from $file:literal; $($functions:tt)*) => {
        $crate::load::function_table! { $(#[$meta])* $table; $($functions)* }

        impl $table {
            #[doc = concat!("Loads `", $file, "` on the first call.")]
            pub fn load() -> Result<&'static Self, $crate::LoadError> {
                static TABLE: std::sync::OnceLock<Result<$table, $crate::LoadError>> = std::sync::OnceLock::new();
                // SAFETY: it is a system library, and the signatures are those of its header.
                let fill = || unsafe { Self::of($crate::open($file)?) };
                TABLE.get_or_init(fill).as_ref().map_err(Clone::clone)
            }
        }
    };
    (
        $(#[$meta:meta])* $table:ident;
        required { $(fn $name:ident($($arg:ty),* $(,)?) $(-> $ret:ty)?;)* }
        optional { $(fn $newer:ident($($newer_arg:ty),* $(,)?) $(-> $newer_ret:ty)?;)* }
    ) => {
        $(#[$meta])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_arg),*) $(-> $newer_ret)?>,)*
        }

        impl $table {
            /// Each function's name, argument types and result type, for the check against the header.
            #[doc(hidden)]
            pub const SIGNATURES: &[(&str, &[&str], &str)] = &[
                $((stringify!($name), &[$(stringify!($arg)),*], stringify!($($ret)?)),)*
                $((stringify!($newer), &[$(stringify!($newer_arg)),*], stringify!($($newer_ret)?)),)*
            ];

            /// # Safety
            /// The library's functions of these names must have these signatures.
            unsafe fn of(library: &'static $crate::Library) -> Result<Self, $crate::LoadError> {
                // SAFETY: the caller's promise.
                Ok(unsafe {
                    Self {
                        $($name: *library.get(stringify!($name))?,)*
                        $($newer: library.get(stringify!($newer)).ok().map(|symbol| *symbol),)*
                    }
                })
            }
        }
    };
}
pub(crate) use function_table;

/// Declares the values of a header's enumerations, where bindgen does not.
macro_rules! constants {
    ($($name:ident = $value:literal;)*) => {
        $(pub const $name: libc::c_uint = $value;)*

        /// Each constant by name, for the check against the header.
        #[doc(hidden)]
        pub const CONSTANTS: &[(&str, libc::c_uint)] = &[$((stringify!($name), $name)),*];
    };
}
pub(crate) use constants;
