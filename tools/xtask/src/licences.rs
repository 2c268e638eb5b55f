//! The notices that must travel with a binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{cargo, printed};

/// Each crate that the binary is built from, and each licence file of theirs, once.
pub fn notices() -> Result<String> {
    let tree = printed(&mut cargo("tree --locked -p fabbench -e normal --prefix none"))?;
    let used = BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(" (").next()));
    let metadata = "metadata --locked --format-version 1 --filter-platform host-tuple";
    let metadata: Value = serde_json::from_str(&printed(&mut cargo(metadata))?)?;
    let mut notices = "fabbench is built from these crates.\n\n".to_owned();
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if used.contains(name.as_str()) {
            notices += &format!("{name}: {}\n", field("license"));
            for text in licence_files(&Path::new(field("manifest_path")).with_file_name(""))? {
                texts.entry(text).or_default().push(name.clone());
            }
        }
    }
    notices
        .extend(texts.iter().map(|(text, names)| format!("\n== {}\n\n{text}", names.join(", "))));
    Ok(notices)
}

fn licence_files(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_uppercase();
        let starts = ["LICEN", "COPY", "NOTICE"];
        if starts.iter().any(|start| name.starts_with(start)) && entry.path().is_file() {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).into_owned());
        }
    }
    Ok(texts)
}
