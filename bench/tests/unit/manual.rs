//! Holds the manual's examples to the command line.

use crate::Cli;
use crate::commands::p2p::perftest;
use clap::Parser;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

/// The words that a shell hands to fabbench for this line.
fn words(line: &str) -> Vec<OsString> {
    let script = format!("fabbench() {{ printf '%s\\n' fabbench \"$@\"; }}\n{line}");
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(OsString::from).collect()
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
            let words = words(line);
            let error = match perftest::recognise(&words) {
                Some((test, flags)) => perftest::translate(test, flags).err().map(|e| e.message),
                None => Cli::try_parse_from(&words).err().map(|error| error.to_string()),
            };
            if let Some(error) = error {
                panic!("{}: {line}\n{error}", page.display());
            }
            examples += 1;
        }
    }
    assert!(examples >= 30, "only {examples} examples were found");
}
