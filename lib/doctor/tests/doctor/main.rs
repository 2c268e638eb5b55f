//! The checks, on made-up hosts. Each fault is planted in a host that was first shown healthy.

mod cluster;
mod explain;
mod gpus;
mod host;
mod machines;
mod reach;
mod settings;

use fabbench_doctor::{Check, Host, Requirements, Status, diagnose};
use fabbench_inventory::Inventory;
use fabbench_mockhost::MockHost;

fn read(mock: &MockHost, variables: &[(&str, &str)]) -> Host {
    let variables = variables.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
    let inventory = Inventory::read_with_environment(mock.root(), &variables);
    let mut host = Host::new(inventory.hostname.clone().unwrap(), inventory);
    host.read_counters(mock.root());
    host
}

fn findings(hosts: &[Host]) -> Vec<Check> {
    diagnose(hosts).into_iter().filter(Check::is_finding).collect()
}

fn findings_for(mock: &MockHost, requirements: Requirements) -> Vec<Check> {
    findings(&[Host { requirements, ..read(mock, &[]) }])
}

/// The findings that `plant` causes in a host that had none.
#[track_caller]
fn after(mock: MockHost, plant: impl FnOnce(&MockHost) -> &MockHost) -> Vec<Check> {
    assert_eq!(findings(&[read(&mock, &[])]), [], "the healthy twin");
    findings(&[read(plant(&mock), &[])])
}

/// Asserts that there is one finding alone, and what it says.
#[track_caller]
fn only(findings: &[Check], status: Status, id: &str, words: &[&str]) {
    let [finding] = findings else { panic!("expected one finding: {findings:#?}") };
    assert_eq!((finding.status, &*finding.id), (status, id), "{finding}");
    assert!(!finding.remedy.is_empty(), "{finding}");
    for word in words {
        assert!(finding.to_string().contains(word), "no {word:?} in: {finding}");
    }
}
