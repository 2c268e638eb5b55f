/// For the stand-in libraries: exports C functions whose bodies give a `Result<(), u32>`, with 0 as
/// the status for success. Filling in the table of `fabbench-sys` checks their signatures.
#[macro_export]
macro_rules! export {
    (
        $table:ident { $($other:ident $(: $value:expr)?),* };
        $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*
    ) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                let body = || -> Result<(), u32> { $body };
                body().err().unwrap_or(0)
            }
        )*
        const _: fn() -> $table = || $table {
            $($name: ($name as unsafe extern "C" fn($($type),*) -> _).into(),)*
            $($other $(: $value)?,)*
        };
    };
}
