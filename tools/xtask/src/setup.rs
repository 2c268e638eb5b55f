//! `cargo xtask setup`: does only what is missing, so a second run needs neither root nor network.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use fabbench_lab::{Kernel, python_environment, workspace_root};

use crate::pypi;
use crate::shell::{at_root, succeed};

const PACKAGES: &str = include_str!("../packages.txt");
const PYTHON_PACKAGES: [&str; 3] =
    ["hdrhistogram==0.10.3", "nvidia-cuda-runtime-cu12==12.9.79", "ruff==0.17.8"];
/// For `nccl.h` and the headers that it includes.
const LONG_PYTHON_PACKAGES: [&str; 3] = [
    "nvidia-cuda-cccl-cu12==12.9.27",
    "nvidia-cuda-nvcc-cu12==12.9.86",
    "nvidia-nccl-cu12==2.32.7",
];

/// With `long`, also what only the long tests need.
pub fn run(long: bool) -> Result<()> {
    debian_packages()?;
    let more = if long { &LONG_PYTHON_PACKAGES[..] } else { &[] };
    pypi::install(&python_environment(), &[&PYTHON_PACKAGES, more].concat())?;
    kernels(&Kernel::ALL)
}

fn debian_packages() -> Result<()> {
    let mut query = at_root("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status} ${Package}\n"]);
    let listing = query.output().context("no dpkg-query: this command is for Debian 12")?.stdout;
    let missing = missing(PACKAGES, &String::from_utf8_lossy(&listing));
    // Fetching a kernel also needs package lists that are present and current.
    if missing.is_empty() && Kernel::ALL.into_iter().all(Kernel::is_cached) {
        return Ok(());
    }
    let script = workspace_root().join("tools/xtask/install-packages.sh");
    let is_root = at_root("id").arg("-u").output()?.stdout == b"0\n";
    eprintln!("Running apt-get update{}.", if is_root { "" } else { " through sudo" });
    if !missing.is_empty() {
        eprintln!(
            "Then installing these Debian packages, starting no daemon: {}",
            missing.join(" ")
        );
    }
    let mut install = at_root(if is_root { "sh" } else { "sudo" });
    succeed(install.arg(script).args(missing))
}

fn missing<'a>(wanted: &'a str, listing: &str) -> Vec<&'a str> {
    let installed: BTreeSet<_> =
        listing.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let names =
        wanted.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    names.filter(|name| !installed.contains(name)).collect()
}

pub fn kernels(kernels: &[Kernel]) -> Result<()> {
    for kernel in kernels.iter().filter(|kernel| !kernel.is_cached()) {
        let siw = if kernel.has_siw() { ", and building siw from its source" } else { "" };
        eprintln!("Downloading Debian's Linux {kernel} for the guests{siw}; it is not installed.");
        kernel.fetch()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_removed_or_unknown_package_is_missing() {
        let listing = "installed cpio\nconfig-files munge\ninstalled kmod-extra\n";
        assert_eq!(super::missing("# Guests\ncpio kmod\n\nmunge\n", listing), ["kmod", "munge"]);
    }
}
