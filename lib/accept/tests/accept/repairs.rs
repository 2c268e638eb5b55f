use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use fabbench_accept::{Plan, SavedRun, Spec};
use fabbench_inventory::Inventory;
use tempfile::TempDir;

use crate::hardware::{inventories, plan_for, plan_for_some, two_rails};
use crate::simulation::{Judged, Simulation, assert_incomplete, assert_judged, slow_if};

fn healthy_hosts() -> Vec<Inventory> {
    inventories(12, two_rails, |_, _| {})
}

fn retest(
    folder: &TempDir,
    hosts: &[Inventory],
    repaired: &str,
    simulation: &mut Simulation,
) -> (Judged, TempDir) {
    let (saved, repaired) = (SavedRun::open(folder.path()).unwrap(), [repaired.to_owned()]);
    let names = saved.hosts_for_retest(&repaired, |_| true).unwrap();
    let started =
        Plan { soak: saved.plan.soak, ..plan_for_some(hosts, names, saved.plan.spec.clone()) };
    simulation.continue_run(&saved.retest(started, &repaired).unwrap())
}

#[test]
fn a_repaired_host_passes_with_a_few_partners_and_its_own_soak() {
    let hosts = healthy_hosts();
    let plan = Plan { soak: Duration::from_secs(600), ..plan_for(&hosts, Spec::default()) };
    let faulty = || Simulation::new(1, |at| slow_if(at.link.touches(6) && at.link.rail == 1));
    let (judged, first) = faulty().save(&plan);
    assert_judged(&judged, &["n6 mlx5_1:1"], &[]);
    assert_judged(
        &retest(&first, &hosts, "n6", &mut faulty()).0,
        &["n6 mlx5_1:1"],
        &["at 2027-03-02"],
    );

    let used = RefCell::new(BTreeSet::new());
    let mut repaired = Simulation::new(1, |at| {
        used.borrow_mut().insert(at.link.from);
        1.0
    });
    let phrases =
        ["PASS: 12 hosts", "n6 had a retest", "last at 2027-03-02", "the run of 2027-03-01"];
    assert_judged(&retest(&first, &hosts, "n6", &mut repaired).0, &[], &phrases);
    assert!(used.borrow().len() == 4 && repaired.time >= plan.soak);
}

#[test]
fn among_three_hosts_a_retest_of_a_healthy_one_still_names_the_faulty_one() {
    let hosts = inventories(3, two_rails, |_, _| {});
    let corrupts = |from, rail| if (from, rail) == (1, 1) { -1.0 } else { 1.0 };
    let faulty = || Simulation::new(1, |at| corrupts(at.link.from, at.link.rail));
    let (judged, first) = faulty().save(&plan_for(&hosts, Spec::default()));
    for judged in [judged, retest(&first, &hosts, "n0", &mut faulty()).0] {
        assert_judged(&judged, &["n1 mlx5_1:1, sending"], &[]);
    }
}

#[test]
fn other_faults_stay_until_each_is_retested() {
    let hosts = healthy_hosts();
    let mut simulation = Simulation::new(1, |at| slow_if(at.link.touches(0) || at.link.touches(1)));
    simulation.death = Some((9, 20));
    let (judged, mut folder) = simulation.save(&plan_for(&hosts, Spec::default()));
    assert_judged(&judged, &["n0", "n1", "n9"], &[]);
    for (repaired, left) in [("n0", &["n1", "n9"][..]), ("n9", &["n1"]), ("n1", &[])] {
        let judged;
        (judged, folder) = retest(&folder, &hosts, repaired, &mut Simulation::healthy());
        assert_judged(&judged, left, &[]);
    }
}

#[test]
fn a_bad_route_is_not_forgotten_by_retesting_one_end() {
    let hosts = healthy_hosts();
    let faulty = || {
        Simulation::new(1, |at| {
            slow_if(at.link.touches(2) && at.link.touches(7) && at.link.rail == 0)
        })
    };
    let (_, folder) = faulty().save(&plan_for(&hosts, Spec::default()));
    assert_judged(
        &retest(&folder, &hosts, "n2", &mut faulty()).0,
        &["between n2 and n7 on mlx5_0:1"],
        &[],
    );
    let saved = SavedRun::open(folder.path()).unwrap();
    let error = saved.hosts_for_retest(&["n2".into()], |name| name != "n7").unwrap_err();
    assert!(error.contains("n2 failed with n7"), "{error}");
}

#[test]
fn a_port_that_was_down_is_tested_once_it_is_up() {
    let before = inventories(12, two_rails, |number, host| {
        if number == 4 {
            host.write("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN");
        }
    });
    let plan = Plan { quick: true, ..plan_for(&before, Spec::default()) };
    let (judged, folder) = Simulation::healthy().save(&plan);
    assert_judged(&judged, &["n4"], &[]);
    assert_judged(&retest(&folder, &before, "n4", &mut Simulation::healthy()).0, &["n4"], &[]);
    let mut slow = Simulation::new(1, |at| slow_if(at.link.touches(4) && at.link.rail == 1));
    assert_judged(&retest(&folder, &healthy_hosts(), "n4", &mut slow).0, &["n4 mlx5_1:1"], &[]);
    assert_judged(&retest(&folder, &healthy_hosts(), "n4", &mut Simulation::healthy()).0, &[], &[]);
}

#[test]
fn an_unfinished_run_or_retest_does_not_pass() {
    let (hosts, mut interrupted) = (healthy_hosts(), Simulation::healthy());
    interrupted.limit = 10;
    let plan = plan_for(&hosts, Spec::default());
    let (_, unfinished) = interrupted.save(&plan);
    let saved = SavedRun::open(unfinished.path()).unwrap();
    let refusal = |name: &str| saved.hosts_for_retest(&[name.into()], |_| true).unwrap_err();
    assert!(
        refusal("n1").contains("not finished") && refusal("n99").contains("was not in that run")
    );

    let (_, folder) = Simulation::healthy().save(&plan);
    interrupted.measurements = 0;
    assert_incomplete(&retest(&folder, &hosts, "n1", &mut interrupted).0, "not fully tested");
}
