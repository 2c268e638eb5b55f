//! Holds the manual's examples to the command line.

use crate::Cli;
use clap::Parser;
use std::fs;
use std::path::Path;
use std::process::Command;

/// The words that a shell hands to fabbench for this line.
fn words(line: &str) -> Vec<String> {
    let script = format!("fabbench() {{ printf '%s\\n' fabbench \"$@\"; }}\n{line}");
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn every_example_is_a_valid_command() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let manual = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = manual.filter(|path| path.extension().is_some_and(|ending| ending == "md"));
    let mut examples = 0;
    for page in pages.chain([root.join("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        let code = text.split("```").skip(1).step_by(2).flat_map(str::lines);
        for line in code.map(str::trim_start).filter(|line| line.starts_with("fabbench ")) {
            if let Err(error) = Cli::try_parse_from(words(line)) {
                panic!("{}: {line}\n{error}", page.display());
            }
            examples += 1;
        }
    }
    assert!(examples >= 30, "only {examples} examples were found");
}
