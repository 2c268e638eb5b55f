//! Programs from PyPI, each set in a Python environment of its own.

use std::path::Path;

use anyhow::Result;

use crate::shell::{at_root, printed, succeed};

/// Makes `folder` an environment with these `name==version` packages, unless it already is one.
pub fn install(folder: &Path, packages: &[&str]) -> Result<()> {
    let pip = || at_root(folder.join("bin/pip"));
    let present = printed(pip().arg("freeze")).unwrap_or_default();
    if packages.iter().all(|package| present.lines().any(|line| line == *package)) {
        return Ok(());
    }
    eprintln!("Installing {} from PyPI into {}.", packages.join(" and "), folder.display());
    succeed(at_root("python3").args(["-m", "venv", "--clear"]).arg(folder))?;
    succeed(pip().args(["install", "--quiet"]).args(packages))
}
