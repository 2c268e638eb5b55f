//! Libraries that are missing, that stall and that abort.

use crate::{NEEDS_PSM2, TOOLS, has_libfabric, has_psm2, here, on_placeholder};
use fabbench_inventory::{Inventory, Kind};
use fabbench_testkit::require;
use std::fs;
use std::path::Path;
use tempfile::TempDir;

const BRIEF: &str = "--test latency --sizes 8 --iters 10";

fn has_compiler() -> bool {
    here("cc --version").output.success()
}

fn lacks_omni_path() -> bool {
    !Inventory::read(Path::new("/")).has_kind(Kind::OmniPath)
}

/// Builds a library, and gives the shell line that makes programs use it.
fn library(source: &str, file: &str, variable: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path();
    fs::write(path.join("source.c"), source).unwrap();
    here(&format!("cd {path:?} && cc -shared -fPIC -o {file} source.c")).output.checked().unwrap();
    let value = if variable == "LD_PRELOAD" { path.join(file) } else { path.to_owned() };
    let mark = path.join("loaded");
    (folder, format!("export {variable}={value:?} SLEEPING_PSM2_MARK={mark:?};"))
}

fn sleeping_psm2() -> (TempDir, String) {
    let source = fs::read_to_string(format!("{TOOLS}/sleeping-psm2.c")).unwrap();
    library(&source, "libpsm2.so.2", "LD_LIBRARY_PATH")
}

#[test]
fn without_an_adapter_a_sleeping_libpsm2_is_never_loaded() {
    require!(has_compiler() && lacks_omni_path(), "cc, and a host without Omni-Path");
    let (folder, setup) = sleeping_psm2();
    here(&format!("{setup} p2p {BRIEF}")).rows();
    here(&format!("{setup} p2p --transport psm2"))
        .assert_failed(3, &["needs an Omni-Path adapter", "--transport auto"]);
    assert!(!folder.path().join("loaded").exists());
}

#[test]
fn a_library_that_stalls_is_given_up_on() {
    require!(has_compiler() && has_psm2(), "cc and user namespaces");
    let (folder, setup) = sleeping_psm2();
    let ended = on_placeholder(&format!("{setup} p2p --transport psm2 --timeout 3s"));
    ended.assert_failed(3, &["rank"]);
    assert!(folder.path().join("loaded").exists());
    assert!(
        !ended.output.stderr.contains("failed to appear"),
        "it was waited for: {}",
        ended.output.stderr
    );
}

/// As under Yama, a process may read only itself, which is all that libpsm2 tries beforehand.
const NO_PTRACE: &str = "
    #include <errno.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    long process_vm_readv(int pid, void *to, long m, void *from, long n, long flags) {
        if (pid == getpid()) return syscall(SYS_process_vm_readv, pid, to, m, from, n, flags);
        errno = EPERM;
        return -1;
    }";
const LARGE: &str = "p2p --transport psm2 --test latency --sizes 1M --iters 2";

#[test]
fn an_abort_is_shown_in_the_librarys_words_and_explained() {
    require!(has_compiler() && has_psm2(), "cc, libpsm2 and user namespaces");
    let (_folder, setup) = library(NO_PTRACE, "no-ptrace.so", "LD_PRELOAD");
    on_placeholder(&format!("ulimit -c 0; {setup} {LARGE}"))
        .assert_failed(3, &["SIGABRT", "Assertion failure", "PSM2_KASSIST_MODE=none"]);
    on_placeholder(&format!("{setup} PSM2_KASSIST_MODE=none {LARGE}")).rows();
}

#[test]
fn so_is_a_stall() {
    require!(has_compiler() && has_psm2(), "cc, libpsm2 and user namespaces");
    // The library sleeps between its complaint and its abort.
    let source = format!("{NO_PTRACE} unsigned sleep(unsigned seconds) {{ for (;;) pause(); }}");
    let (_folder, setup) = library(&source, "stall.so", "LD_PRELOAD");
    on_placeholder(&format!("{setup} {LARGE} --timeout 4s"))
        .assert_failed(3, &["no progress", "Assertion failure", "PSM2_KASSIST_MODE=none"]);
}

#[test]
fn a_rank_killed_while_connecting_leaves_no_file() {
    require!(has_compiler() && has_psm2() && has_libfabric(), "cc, libpsm2 and libfabric");
    // Both libraries size their file just after making it.
    let source = "int raise(int); int ftruncate(void) { return raise(9); }";
    let (_folder, setup) = library(source, "killer.so", "LD_PRELOAD");
    for transport in ["psm2", "ofi --provider shm"] {
        let ended = on_placeholder(&format!(
            "touch -d @0 /dev/shm; ({setup} p2p --transport {transport} {BRIEF} >/dev/null); code=$?
             [ $(stat -c %Y /dev/shm) = 0 ] && echo no file was made; ls /dev/shm; exit $code"
        ));
        ended.assert_failed(3, &["rank"]);
        assert_eq!(ended.output.stdout, "");
    }
}

#[test]
fn naming_the_adapter_opens_it_even_on_one_host() {
    require!(has_psm2(), NEEDS_PSM2);
    on_placeholder("p2p --transport psm2 --device hfi1_0")
        .assert_failed(3, &["psm2_ep_open failed", "this host has none"]);
}

#[test]
fn a_provider_that_is_excluded_names_the_setting_and_the_others() {
    require!(has_libfabric(), "libfabric");
    here("FI_PROVIDER=shm p2p --transport ofi --provider tcp")
        .assert_failed(3, &["(-61)", "FI_PROVIDER=shm excludes it", "Usable here: shm."]);
}

#[test]
fn shm_runs_where_no_fabric_library_loads() {
    // The loader gives up at an empty file, and would stop a program that was linked to one.
    let folder = tempfile::tempdir().unwrap();
    for file in ["libibverbs.so.1", "librdmacm.so.1", "libpsm2.so.2", "libfabric.so.1"] {
        fs::write(folder.path().join(file), "").unwrap();
    }
    let setup = format!("export LD_LIBRARY_PATH={:?};", folder.path());
    assert_eq!(here(&format!("{setup} p2p {BRIEF}")).rows()[0].transport, "shm");
    here(&format!("{setup} p2p --transport ofi"))
        .assert_failed(3, &["cannot load libfabric", "Install libfabric1"]);
}
