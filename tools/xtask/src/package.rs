//! `cargo xtask package`: a tarball and a .deb that hold the same files.

use std::env::{self, consts::ARCH};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use fabbench_lab::workspace_root;

use crate::shell::{at_root, cargo, printed, succeed};
use crate::{licences, pypi};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// RHEL 8's.
const GLIBC: &str = "2.28";
const ZIG_TOOLS: [&str; 2] = ["cargo-zigbuild==0.24.1", "ziglang==0.17.1"];

#[derive(clap::Args)]
pub struct Args {
    /// Also try `cargo install` of the latest commit, and `cargo package` of the libraries
    #[arg(long)]
    pub all: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let binary = portable_binary()?;
    check_glibc(&printed(at_root("readelf").args(["--version-info", "--wide"]).arg(&binary))?)?;
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("root");
    lay_out(&binary, &root.join("usr"))?;
    let dist = workspace_root().join("target/dist");
    fs::create_dir_all(&dist)?;
    let (tarball, deb) = (tarball(&root, &dist)?, deb(&root, &dist)?);

    let elsewhere = scratch.path();
    succeed(at_root("tar").arg("-xf").arg(&tarball).arg("-C").arg(elsewhere))?;
    main_job(&elsewhere.join(tarball_name()))?;
    succeed(at_root("dpkg-deb").arg("--extract").arg(&deb).arg(elsewhere))?;
    main_job(&elsewhere.join("usr"))?;
    if args.all {
        package_libraries()?;
        install_from_git(&elsewhere.join("installed"))?;
    }
    println!("{}\n{}", tarball.display(), deb.display());
    Ok(ExitCode::SUCCESS)
}

/// Links with zig, which carries the symbol lists of old C libraries.
fn portable_binary() -> Result<PathBuf> {
    let folder = workspace_root().join("target/zig");
    let tools = folder.join("bin");
    pypi::install(&folder, &ZIG_TOOLS)?;
    let path = env::var_os("PATH").unwrap_or_default();
    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut build = at_root(tools.join("cargo-zigbuild"));
    build.env("PATH", env::join_paths([tools].into_iter().chain(env::split_paths(&path)))?);
    build.args("zigbuild --release --locked -p fabbench --target-dir target/portable".split(' '));
    succeed(build.arg(format!("--target={target}.{GLIBC}")))?;
    Ok(workspace_root().join(format!("target/portable/{target}/release/fabbench")))
}

/// Checks the symbol versions that `readelf` has listed.
fn check_glibc(listing: &str) -> Result<()> {
    let numbers = |version: &str| -> Vec<u32> {
        version.split('.').map(|part| part.parse().unwrap_or(u32::MAX)).collect()
    };
    let needed = listing.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
    let newest = needed.max_by_key(|version| numbers(version)).context("no symbol versions")?;
    ensure!(numbers(newest) <= numbers(GLIBC), "the binary needs glibc {newest}, above {GLIBC}");
    eprintln!("The binary needs glibc {newest}.");
    Ok(())
}

fn lay_out(binary: &Path, prefix: &Path) -> Result<()> {
    let (share, doc) = (prefix.join("share"), prefix.join("share/doc/fabbench"));
    succeed(at_root("install").arg("-D").arg(binary).arg(prefix.join("bin/fabbench")))?;
    fs::create_dir_all(&doc)?;
    let manual = ["README.md", "docs", "LICENSE-APACHE", "LICENSE-MIT"];
    succeed(at_root("cp").arg("-R").args(manual).arg(&doc))?;
    fs::write(doc.join("copyright"), licences::notices()?)?;
    succeed(cargo("run --locked -p fabbench --features manuals -- manuals").arg(&share))?;
    succeed(at_root("gzip").args(["-9", "--no-name", "--recursive"]).arg(share.join("man")))
}

fn tarball_name() -> String {
    format!("fabbench-{VERSION}-{ARCH}-linux")
}

fn tarball(root: &Path, dist: &Path) -> Result<PathBuf> {
    let name = tarball_name();
    let file = dist.join(format!("{name}.tar.gz"));
    let mut tar = at_root("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX"]);
    tar.arg(format!("--transform=s/^usr/{name}/")).arg("-czf").arg(&file);
    succeed(tar.arg("-C").arg(root).arg("usr")).map(|()| file)
}

fn deb(root: &Path, dist: &Path) -> Result<PathBuf> {
    let architecture = printed(at_root("dpkg").arg("--print-architecture"))?;
    let control = format!(
        "Package: fabbench\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Maintainer: The fabbench project\nSection: net\nPriority: optional\n\
         Depends: libc6 (>= {GLIBC})\n\
         Recommends: libibverbs1, ibverbs-providers, librdmacm1, openssh-client\n\
         Suggests: libfabric1, libpsm2-2\n\
         Description: RDMA benchmarks, regression tracking and fabric diagnosis\n \
         Measures verbs, PSM2, libfabric, shared memory and TCP without MPI.\n"
    );
    fs::create_dir(root.join("DEBIAN"))?;
    fs::write(root.join("DEBIAN/control"), control)?;
    succeed(at_root("chmod").args(["-R", "u=rwX,go=rX"]).arg(root))?;
    let file = dist.join(format!("fabbench_{VERSION}_{architecture}.deb"));
    succeed(at_root("dpkg-deb").args(["--root-owner-group", "--build"]).arg(root).arg(&file))?;
    Ok(file)
}

/// Measures with an installed binary, outside the checkout, and reads the run back.
fn main_job(prefix: &Path) -> Result<()> {
    let fabbench = |arguments: &str| {
        let mut command = Command::new(prefix.join("bin/fabbench"));
        printed(command.args(arguments.split(' ')).current_dir(prefix))
    };
    fabbench("p2p --sizes 8,64K --iters 20 --out run")?;
    let rows = fabbench("show run --format csv")?.lines().skip(1).count();
    ensure!(rows == 6, "{} saved {rows} rows for 3 tests of 2 sizes", prefix.display());
    eprintln!("p2p ran from {}.", prefix.display());
    Ok(())
}

/// Cargo builds each library from its archive, against the archives of the others.
fn package_libraries() -> Result<()> {
    let mut package = cargo("package --locked --allow-dirty");
    for folder in fs::read_dir(workspace_root().join("lib"))? {
        package.arg(format!("--package=fabbench-{}", folder?.file_name().display()));
    }
    succeed(&mut package)
}

fn install_from_git(prefix: &Path) -> Result<()> {
    let mut install = cargo("install fabbench --locked --target-dir target/installed --git");
    install.arg(format!("file://{}", workspace_root().display()));
    succeed(install.arg("--root").arg(prefix))?;
    main_job(prefix)
}

#[cfg(test)]
mod tests {
    use super::check_glibc;

    #[test]
    fn symbol_versions_are_compared_as_numbers() {
        assert!(check_glibc("Name: GLIBC_2.3.4 Flags: none\nName: GLIBC_2.28").is_ok());
        for refused in ["Name: GLIBC_2.9\nName: GLIBC_2.34", "Name: GLIBC_ABI_DT_RELR", ""] {
            assert!(check_glibc(refused).is_err(), "{refused}");
        }
    }
}
