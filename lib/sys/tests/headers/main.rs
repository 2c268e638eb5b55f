//! Checks the committed types against the installed headers and libraries.

/// A C assertion for the size and alignment of each type, and for the offset of each named field.
macro_rules! layouts {
    ($($c_type:literal $type:ty { $($field:ident),* $(,)? })*) => {{
        let mut claims = Vec::<(String, usize)>::new();
        $(
            claims.push((format!("sizeof({})", $c_type), size_of::<$type>()));
            claims.push((format!("_Alignof({})", $c_type), align_of::<$type>()));
            $(claims.push((
                // bindgen appends an underscore to Rust's keywords.
                format!("offsetof({}, {})", $c_type, stringify!($field).trim_end_matches('_')),
                std::mem::offset_of!($type, $field),
            ));)*
        )*
        claims
    }};
}

mod gpu;
mod libraries;
mod mpi;
mod verbs;

use std::path::PathBuf;
use std::process::Command;

/// The folders of NVIDIA's headers, from the wheels that `cargo xtask test` installs.
fn nvidia_headers() -> Vec<PathBuf> {
    let inside = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
    let pythons = inside(fabbench_lab::python_environment().join("lib"));
    let wheels = pythons.flat_map(|python| inside(python.path().join("site-packages/nvidia")));
    wheels.map(|wheel| wheel.path().join("include")).filter(|folder| folder.is_dir()).collect()
}

/// What the C compiler says against `claims`, each an expression and its value; nothing if all hold.
/// `None` if the compiler or a header is missing.
fn objections(headers: &[&str], claims: &[(String, usize)]) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let compile = |source: &str| {
        let file = folder.path().join("claims.c");
        std::fs::write(&file, source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(nvidia_headers().iter().map(|folder| format!("-I{}", folder.display())));
        compiler.args(["-fsyntax-only", "-w"]).arg(file).output().ok()
    };
    let mut source = String::from("#include <stddef.h>\n");
    source += "#define QUOTED(name) #name\n#define EXPANDED(name) QUOTED(name)\n";
    source.extend(headers.iter().map(|header| format!("#include <{header}>\n")));
    compile(&source).filter(|output| output.status.success())?;
    source.extend(
        claims.iter().map(|(what, is)| format!("_Static_assert({what} == {is}, \"{what}\");\n")),
    );
    compile(&source).map(|output| String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Fails unless the headers agree with `claims`, and skips if they are not installed.
fn check(headers: &[&str], claims: &[(String, usize)]) {
    let objections = objections(headers, claims);
    fabbench_testkit::require!(objections.is_some(), &format!("cc and {}", headers.join(", ")));
    assert_eq!(objections.unwrap(), "");
}

#[test]
fn a_wrong_layout_is_caught() {
    let objections = objections(&["time.h"], &layouts!("struct timespec" u8 {}));
    fabbench_testkit::require!(objections.is_some(), "cc");
    assert!(objections.unwrap().contains("sizeof(struct timespec)"));
}
