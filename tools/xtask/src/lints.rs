//! The formatters and linters, for every language in the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use fabbench_lab::{python_environment, workspace_root};
use walkdir::{DirEntry, WalkDir};

use crate::shell::{at_root, cargo};

/// Outside the workspace, so no command on the workspace reaches it.
const BASELINES: &str = "--manifest-path=tools/speed/baselines/Cargo.toml";

/// Each check with its name, quickest first.
pub fn all() -> Result<Vec<(&'static str, Command)>> {
    let mut shellcheck = at_root("shellcheck");
    shellcheck.arg("--external-sources").args(shell_scripts()?);
    let clippy = |which| cargo(&format!("clippy {which} --locked --all-targets -- -D warnings"));
    let mut doc = cargo("doc --workspace --no-deps");
    doc.env("RUSTDOCFLAGS", "-D warnings");
    Ok(vec![
        ("rustfmt", cargo("fmt --all --check")),
        ("rustfmt, baselines", cargo(&format!("fmt {BASELINES} --check"))),
        ("ruff format", ruff(&["format", "--check"])),
        ("ruff check", ruff(&["check"])),
        ("shellcheck", shellcheck),
        ("clippy", clippy("--workspace --features fabbench/manuals")),
        ("clippy, baselines", clippy(BASELINES)),
        ("rustdoc", doc),
    ])
}

fn ruff(task: &[&str]) -> Command {
    let mut ruff = at_root(python_environment().join("bin/ruff"));
    ruff.args(task).args(["--no-cache", "--line-length=100", "--exclude=target,*.md"]);
    ruff
}

fn shell_scripts() -> Result<Vec<PathBuf>> {
    let is_source = |entry: &DirEntry| entry.file_name() != ".git" && entry.file_name() != "target";
    let entries = WalkDir::new(workspace_root()).into_iter().filter_entry(is_source);
    let paths = entries.map(|entry| Ok(entry?.into_path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| is_shell_script(path)).collect())
}

fn is_shell_script(path: &Path) -> bool {
    let text = fs::read_to_string(path).unwrap_or_default();
    let interpreter = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
    let is_shell = |line: &str| line.split(['/', ' ']).any(|word| ["sh", "bash"].contains(&word));
    path.extension().is_some_and(|ending| ending == "sh") || interpreter.is_some_and(is_shell)
}
