use std::io::Write;
use std::path::Path;
use std::time::Duration;

use fabbench_accept::journal::FILE;
use fabbench_accept::{Entry, Metric, Plan, SavedRun};
use fabbench_inventory::Inventory;
use fabbench_mockhost::MockHost;

use crate::hardware::{cluster, plan_for};
use crate::simulation::{Simulation, assert_judged, plain, slow_if};
use crate::specs::parse;

#[test]
fn a_run_cut_short_anywhere_accuses_nobody_wrongly_and_resumes() {
    let plan = plain(6);
    let simulation = || {
        let mut simulation = Simulation::new(1, |at| slow_if(at.link.touches(4)));
        simulation.noise = 0.0;
        simulation
    };
    let mut whole = simulation();
    whole.run(&plan);
    for limit in 1..whole.measurements {
        let (mut first, mut second) = (simulation(), simulation());
        first.limit = limit;
        let ((verdict, blamed, text), folder) = first.save(&plan);
        assert!(verdict != "pass" && blamed.iter().all(|part| part.starts_with("n4")), "{text}");
        let torn = std::fs::File::options().append(true).open(folder.path().join(FILE));
        torn.unwrap().write_all(b"{\"measu").unwrap();

        assert_judged(&second.resume(&folder, &plan), &["n4"], &[]);
        assert!(limit - 1 + second.measurements <= whole.measurements);
    }
}

#[test]
fn other_hosts_options_or_transports_are_refused() {
    let with_mtu = |mtu: &str| Plan { options: [("mtu".into(), mtu.into())].into(), ..plain(4) };
    let (_, folder) = Simulation::healthy().save(&with_mtu("4096"));
    for (plan, phrase) in [
        (plain(5), "other hosts"),
        (plain(4), "had --mtu 4096, and this one has no --mtu"),
        (with_mtu("1024"), "this one has --mtu 1024"),
        (Plan { transport: "rc".into(), ..with_mtu("4096") }, "this one has rc"),
    ] {
        let error = SavedRun::open(folder.path()).unwrap().resume(plan).unwrap_err();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn a_resumed_bisection_is_measured_with_all_hosts_at_once() {
    // The pairs share one link's worth.
    let simulation = || {
        let mut simulation = Simulation::new(1, |at| match at.batch.metric {
            Metric::Bisection => 1.0 / at.links.len() as f64,
            _ => 1.0,
        });
        simulation.noise = 0.0;
        simulation
    };
    let mut first = simulation();
    first.death = Some((3, 0));
    let judged = simulation().resume(&first.save(&plain(4)).1, &plain(4));
    assert_judged(&judged, &[], &["bisection bandwidth was 194.0 Gb/s"]);
}

#[test]
fn a_host_that_was_lost_in_the_soak_gets_a_whole_one() {
    let plan = Plan { soak: Duration::from_secs(3600), ..plain(4) };
    let (mut first, mut second) = (Simulation::healthy(), Simulation::healthy());
    first.death = Some((1, 400));
    let (judged, folder) = first.save(&plan);
    assert_judged(&judged, &["n1"], &["it was lost at 2027-03-01 08:"]);
    assert_judged(&second.resume(&folder, &plan), &[], &["n1 was lost at"]);
    assert!(second.time >= plan.soak);
}

#[test]
fn figures_of_other_firmware_are_measured_again() {
    let (_, folder) = Simulation::healthy().save(&cluster(MockHost::infiniband, |_, _| {}));
    let plan = cluster(MockHost::infiniband, |number, host| {
        if number == 2 {
            host.device("fw_ver", "16.36.1");
        }
    });
    let earlier = SavedRun::open(folder.path()).unwrap().resume(plan).unwrap();
    assert!(earlier.notes[0].contains("n2: its firmware was 16.35.2000, and is now 16.36.1"));
    let (judged, _) = Simulation::new(1, |at| slow_if(at.link.touches(2))).continue_run(&earlier);
    assert_judged(&judged, &["n2 mlx5_0:1"], &["at 2027-03-02"]);
}

#[test]
fn an_old_failure_is_given_with_its_date() {
    let (_, folder) = Simulation::new(1, |at| slow_if(at.link.touches(2))).save(&plain(5));
    let phrases = ["bandwidth was", "at 2027-03-01 08:00", "in an earlier run", "use --retest"];
    assert_judged(&Simulation::healthy().resume(&folder, &plain(5)), &["n2"], &phrases);
}

/// The run has three hosts with two rails on the adapter model. Its soak loaded two links of six.
#[test]
fn a_run_of_format_1_resumes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let info: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("run.json")).unwrap()).unwrap();
    let inventory = |host: &serde_json::Value| {
        let mut inventory: Inventory = serde_json::from_value(host["inventory"].clone()).unwrap();
        inventory.software = Inventory::read(MockHost::infiniband(1).root()).software;
        inventory
    };
    let inventories = Vec::from_iter(info["hosts"].as_array().unwrap().iter().map(inventory));
    let spec = parse("min_percent_of_expected = 0\nmax_percent_below_peers = 70").unwrap();
    let mut plan =
        Plan { transport: "rc".into(), oversubscribed: true, ..plan_for(&inventories, spec) };
    plan.layout.hosts = ["a", "b", "c"].map(str::to_owned).into();
    for (soak, measurements) in [(0, 0), (300, 4)] {
        let plan = Plan { soak: Duration::from_millis(soak), ..plan.clone() };
        let saved = SavedRun::open(&folder).unwrap();
        assert_eq!(saved.format_1_command.as_ref().unwrap()[1], "accept");
        let mut simulation = Simulation::healthy();
        let journal = std::fs::read_to_string(folder.join(FILE)).unwrap();
        let first = serde_json::from_str(journal.lines().nth(1).unwrap()).unwrap();
        let Entry::Baseline(.., counters) = first else { panic!("{first:?}") };
        simulation.still_counters = counters;
        let (judged, _) = simulation.continue_run(&saved.resume(plan).unwrap());
        assert_judged(&judged, &[], &["0.2794", "0.9246 Gb/s at 2027-01-02 16:43:59 UTC"]);
        assert_eq!(simulation.measurements, measurements);
    }
}
