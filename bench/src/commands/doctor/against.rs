//! `--against`: what changed since a good run.

use crate::exit::Failure;
use fabbench_doctor::{Check, Host, Status};
use fabbench_results::{Change, Run};
use std::path::Path;

/// Parts of the paths of facts in which any two hosts differ.
const IDENTITIES: [&str; 5] = ["hostname", "guid", "serial", ".gids.", ".lid"];

pub fn open(path: &Path) -> Result<Run, Failure> {
    let run = Run::open(path)?;
    if !run.info.hosts.iter().any(|host| host.inventory.is_object()) {
        return Err(Failure::bad_input(format_args!(
            "{} records nothing about its hosts; --against takes the folder of a fabbench run",
            path.display()
        )));
    }
    Ok(run)
}

pub fn changes(run: &Run, hosts: &[Host]) -> Vec<Check> {
    hosts.iter().flat_map(|host| host_changes(run, host)).collect()
}

fn host_changes(run: &Run, host: &Host) -> Vec<Check> {
    let now = serde_json::to_value(&host.inventory).unwrap_or_default();
    let recorded = || run.info.hosts.iter().filter(|old| old.inventory.is_object());
    let same = (recorded().find(|old| old.name.eq_ignore_ascii_case(&host.name)))
        .or_else(|| recorded().find(|old| old.inventory["hostname"] == now["hostname"]));
    let Some(old) = same.or_else(|| recorded().next()) else { return Vec::new() };
    let mut changes = fabbench_results::changes(&old.inventory, &now);
    let since = match same {
        Some(_) => "since the good run".to_owned(),
        None => {
            changes.retain(|change| !IDENTITIES.iter().any(|part| change.path.contains(part)));
            format!("against {} in the good run, which did not include this host", old.name)
        }
    };
    if changes.is_empty() {
        return vec![Check::new("changed", &host.name, Status::Pass, format!("nothing {since}"))];
    }
    let warn = |change: &Change| {
        Check::new("changed", &host.name, Status::Warn, format!("{change} {since}"))
    };
    let mut checks: Vec<_> = changes.iter().map(warn).collect();
    let last = checks.pop().map(|last| last.remedy("Undo these one at a time, the kernel first"));
    checks.extend(last);
    checks
}
