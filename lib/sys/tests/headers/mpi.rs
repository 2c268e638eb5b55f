use fabbench_sys::mpi::{Abi, Constants};
use std::process::Command;

/// Some constants are addresses, so a program must run to compare them.
fn check(abi: Abi, compiler: &str, count_field: &str) {
    fabbench_testkit::require!(
        Command::new(compiler).arg("--version").output().is_ok_and(|ran| ran.status.success()),
        compiler
    );
    let [error, count] = abi.status_offsets();
    let mut claims = Vec::from_iter(
        Constants::in_c(abi).into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())),
    );
    claims.extend(
        [
            ("sizeof(MPI_Request)".to_owned(), abi.handle_bytes()),
            ("sizeof(MPI_Status)".to_owned(), abi.status_bytes()),
            ("offsetof(MPI_Status, MPI_ERROR)".to_owned(), error),
            (format!("offsetof(MPI_Status, {count_field})"), count),
        ]
        .map(|(what, is)| (what, is.to_string())),
    );
    let tests = claims
        .iter()
        .map(|(what, is)| format!("if ((size_t)({what}) != (size_t)({is})) puts(\"{what}\");\n"));
    let headers = "#include <mpi.h>\n#include <stddef.h>\n#include <stdio.h>\n";
    let folder = tempfile::tempdir().unwrap();
    let source = format!("{headers}int main(void) {{\n{}}}\n", tests.collect::<String>());
    std::fs::write(folder.path().join("claims.c"), source).unwrap();
    let built = Command::new(compiler).arg("claims.c").current_dir(&folder).output().unwrap();
    assert!(built.status.success(), "{built:?}");
    let wrong = Command::new(folder.path().join("a.out")).output().unwrap();
    assert!(wrong.status.success() && wrong.stdout.is_empty(), "{wrong:?}");
}

#[test]
fn open_mpis_constants_match_its_header() {
    check(Abi::OpenMpi, "mpicc.openmpi", "_ucount");
}

#[test]
fn mpichs_constants_match_its_header() {
    check(Abi::Mpich, "mpicc.mpich", "count_lo");
}
