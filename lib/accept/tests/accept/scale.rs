use std::collections::BTreeSet;
use std::time::Instant;

use fabbench_accept::{Evidence, Layout, Plan};
use fabbench_report::{Findings, Format};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::simulation::{Simulation, plain, plan, verdict};

/// Plants `count` hosts that are 15% slow, under 2% noise.
fn trial(plan: &Plan, seed: u64, count: usize) -> (Evidence, BTreeSet<String>) {
    let (hosts, mut random) = (&plan.layout.hosts, SmallRng::seed_from_u64(!seed));
    let mut planted = BTreeSet::new();
    while planted.len() < count {
        planted.insert(random.random_range(0..hosts.len()));
    }
    let speeds = Vec::from_iter(
        (0..hosts.len()).map(|host| if planted.contains(&host) { 0.85 } else { 1.0_f64 }),
    );
    let evidence =
        Simulation::new(seed, |at| speeds[at.link.from].min(speeds[at.link.to])).run(plan);
    (evidence, planted.into_iter().map(|host| hosts[host].clone()).collect())
}

fn exact_trials(hosts: usize, trials: u64) -> usize {
    let plan = plain(hosts);
    let is_exact = |&seed: &u64| {
        let (evidence, planted) = trial(&plan, seed, seed as usize % 11);
        let findings = verdict(&plan, &evidence).findings;
        planted == findings.into_iter().map(|finding| finding.subject).collect()
    };
    (0..trials).filter(is_exact).count()
}

#[test]
fn slow_hosts_among_64_are_found() {
    assert_eq!(exact_trials(64, 11), 11);
}

#[test]
#[ignore = "long: 100 trials of 1024 hosts"]
fn slow_hosts_among_1024_are_found() {
    let exact = exact_trials(1024, 100);
    println!("{exact} of 100 trials named exactly the planted hosts");
    assert!(exact >= 99);
}

#[test]
#[ignore = "long: reports on 1024 hosts"]
fn the_report_on_1024_hosts_stays_small() {
    let plan = plain(1024);
    let (evidence, _) = trial(&plan, 1, 10);
    let started = Instant::now();
    let verdict = verdict(&plan, &evidence);
    let (page, junit) =
        (verdict.html("simulated", &[]).unwrap(), verdict.render(Format::Junit).unwrap());
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    println!(
        "analysis and report took {:.2?}; the page has {} bytes; {peak}",
        started.elapsed(),
        page.len()
    );
    assert!(page.len() < 4 << 20 && junit.matches("<testcase ").count() == 1024);
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/accept-1024.html"), page).unwrap();
}

#[test]
fn host_names_stay_text_in_both_forms_of_the_map() {
    for (hosts, form) in [(4, "<td style="), (50, "data:image/png")] {
        let plan =
            plan(Layout::plain((0..hosts).map(|host| format!("<script>{host}")).collect(), |_| {
                None
            }));
        let page = verdict(&plan, &trial(&plan, 1, 1).0)
            .html("<script>", &[("Command", "<script>".into())])
            .unwrap();
        assert!(
            page.contains(form) && page.contains("&lt;script&gt;0") && !page.contains("<script")
        );
    }
}
