//! Fat trees of leaves and spines, with two cables between each leaf and each spine.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fabbench_accept::{Link, Metric, Plan, Topology, Wiring};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::one_host::rails;
use crate::simulation::{Conditions, Simulation, assert_judged, dead_if, plain, slow_if, verdict};

/// A leaf, and which of its uplinks.
type Cable = (usize, usize);

struct FatTree {
    leaves: usize,
    per_leaf: usize,
    spines: usize,
    topology: String,
    routes: String,
    /// By leaf and then by spine: the port towards each host.
    ports: Vec<Vec<usize>>,
}

pub fn try_wire(mut plan: Plan, topology: &[&str], routes: &[&str]) -> Result<Plan, String> {
    let folder = tempfile::tempdir().unwrap();
    let save = |kind: &str, texts: &[&str]| {
        let path = |number| folder.path().join(format!("{kind}{number}"));
        texts
            .iter()
            .enumerate()
            .for_each(|(number, text)| std::fs::write(path(number), text).unwrap());
        Vec::from_iter((0..texts.len()).map(path))
    };
    let topology = Topology::open(&save("topology", topology), &save("routes", routes))?;
    plan.wiring = Some(Wiring::new(topology, &plan.layout)?);
    Ok(plan)
}

pub fn with_node_names(mut plan: Plan) -> Plan {
    plan.layout.hosts =
        (1..=plan.layout.hosts.len()).map(|host| format!("node{host:02}")).collect();
    plan
}

impl FatTree {
    /// Routed by destination, as OpenSM's ftree engine does.
    fn new(leaves: usize, per_leaf: usize, spines: usize) -> Self {
        let (mut topology, mut routes) = (String::new(), String::new());
        for switch in 0..leaves + spines {
            let (guid, spine) = (0x20_0000 + switch, switch.checked_sub(leaves));
            let name =
                spine.map_or(format!("leaf{}", switch + 1), |spine| format!("spine{}", spine + 1));
            writeln!(topology, "Switch 64 \"S-{guid:016x}\" # \"{name}\" base port 0 lid 0 lmc 0")
                .unwrap();
            let mut cable =
                |port: usize, kind: char, guid: usize, far: usize, name: String, lid: usize| {
                    writeln!(
                        topology,
                        "[{port}] \"{kind}-{guid:016x}\"[{far}] # \"{name}\" lid {lid} 4xHDR"
                    )
                    .unwrap();
                };
            if let Some(spine) = spine {
                for down in 0..2 * leaves {
                    let far = per_leaf + 1 + 2 * spine + down % 2;
                    cable(
                        down + 1,
                        'S',
                        0x20_0000 + down / 2,
                        far,
                        format!("leaf{}", down / 2 + 1),
                        0,
                    );
                }
            } else {
                for port in 1..=per_leaf {
                    let host = switch * per_leaf + port;
                    cable(port, 'H', 0x10_0000 + host, 1, format!("node{host:02} mlx5_0"), host);
                }
                for up in 0..2 * spines {
                    let (guid, far) = (0x20_0000 + leaves + up / 2, 2 * switch + up % 2 + 1);
                    cable(per_leaf + 1 + up, 'S', guid, far, format!("spine{}", up / 2 + 1), 0);
                }
            }
            writeln!(routes, "Unicast lids [0-9] of switch Lid 0 guid {guid:#018x} ({name}):")
                .unwrap();
            for host in 0..leaves * per_leaf {
                let (leaf, up) = (host / per_leaf, host % (2 * spines));
                let port = match spine {
                    Some(_) => 2 * leaf + up % 2 + 1,
                    None if leaf == switch => host % per_leaf + 1,
                    None => per_leaf + 1 + up,
                };
                writeln!(routes, "{:#06x} {port:03} : 'node{:02} mlx5_0'", host + 1, host + 1)
                    .unwrap();
            }
        }
        Self::of_files((leaves, per_leaf, spines), topology, routes)
    }

    /// The simulation reads the routes by the names in them, and so apart from the library.
    fn of_files(
        (leaves, per_leaf, spines): (usize, usize, usize),
        topology: String,
        routes: String,
    ) -> Self {
        let number = |line: &str, word: &str| {
            let digits = line.split_once(word)?.1.split([')', ' ', '\'']).next()?;
            Some(digits.parse::<usize>().ok()? - 1)
        };
        let (mut ports, mut switch) = (vec![vec![0; leaves * per_leaf]; leaves + spines], 0);
        for line in routes.lines() {
            if line.starts_with("Unicast") {
                switch =
                    number(line, "leaf").or(number(line, "spine").map(|n| leaves + n)).unwrap();
            } else if let Some(host) = number(line, "'node") {
                ports[switch][host] = line[7..10].parse().unwrap();
            }
        }
        Self { leaves, per_leaf, spines, topology, routes, ports }
    }

    fn read(folder: &Path, shape: (usize, usize, usize)) -> Self {
        let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
        Self::of_files(shape, read("ibnetdiscover.txt"), read("dump_fts.txt"))
    }

    /// 1,024 hosts. `FABBENCH_FAT_TREE` may name a folder with a real subnet manager's files.
    fn large() -> Self {
        let folder = std::env::var_os("FABBENCH_FAT_TREE").map(PathBuf::from);
        folder.map_or_else(|| Self::new(32, 32, 16), |folder| Self::read(&folder, (32, 32, 16)))
    }

    /// The cable up and the cable down.
    fn route(&self, link: Link) -> Option<[Cable; 2]> {
        let (from, to) = (link.from / self.per_leaf, link.to / self.per_leaf);
        let up = self.ports[from][link.to].checked_sub(self.per_leaf + 1)?;
        let down = self.ports[self.leaves + up / 2][link.to] - 1;
        Some([(from, up), (to, up / 2 * 2 + down % 2)])
    }

    fn crosses(&self, link: Link, cable: Cable) -> bool {
        self.route(link).is_some_and(|cables| cables.contains(&cable))
    }

    fn name(&self, (leaf, up): Cable) -> String {
        let (near, far) = (self.per_leaf + 1 + up, 2 * leaf + up % 2 + 1);
        format!("the cable between leaf{} port {near} and spine{} port {far}", leaf + 1, up / 2 + 1)
    }

    fn plan(&self, quick: bool) -> Plan {
        let plan = with_node_names(Plan { quick, ..plain(self.leaves * self.per_leaf) });
        try_wire(plan, &[&self.topology], &[&self.routes]).unwrap()
    }

    /// The number of trials in which exactly the planted cables, 15% to 75% slow, are named.
    fn exact_trials(&self, quick: bool, trials: u64, faults: impl Fn(u64) -> u64) -> usize {
        let plan = self.plan(quick);
        let is_exact = |&seed: &u64| {
            let (mut random, mut planted) = (SmallRng::seed_from_u64(!seed), BTreeSet::new());
            let mut speeds = vec![vec![1.0_f64; 2 * self.spines]; self.leaves];
            while (planted.len() as u64) < faults(seed) {
                let cable =
                    (random.random_range(0..self.leaves), random.random_range(0..2 * self.spines));
                speeds[cable.0][cable.1] = random.random_range(0.25..0.85);
                planted.insert(self.name(cable));
            }
            let speed = |at: Conditions| {
                self.route(at.link)
                    .into_iter()
                    .flatten()
                    .map(|(leaf, up)| speeds[leaf][up])
                    .fold(1.0, f64::min)
            };
            let evidence = Simulation::new(seed, speed).run(&plan);
            let verdict = verdict(&plan, &evidence);
            let named =
                BTreeSet::from_iter(verdict.findings.into_iter().map(|finding| finding.subject));
            if named != planted {
                println!("trial {seed} planted {planted:?} and named {named:?}");
            }
            named == planted && verdict.problems.is_empty()
        };
        (0..trials).filter(is_exact).count()
    }
}

#[test]
fn a_slow_cable_is_named_on_the_routes_of_the_real_opensm() {
    let tree =
        FatTree::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fat-tree"), (3, 2, 2));
    let cable = tree.route(Link { rail: 0, from: 0, to: 5 }).unwrap()[0];
    let judged =
        Simulation::new(1, |at| slow_if(tree.crosses(at.link, cable))).judge(&tree.plan(false));
    // No route comes down this cable.
    let upwards = format!("{}, leaf1 port 6 to spine2 port 2", tree.name(cable));
    assert_judged(&judged, &[&upwards], &["of the 12 cables"]);
}

#[test]
fn slow_cables_among_64_hosts_are_named() {
    let tree = FatTree::new(8, 8, 4);
    for quick in [false, true] {
        assert_eq!(tree.exact_trials(quick, 12, |seed| seed % 6), 12);
    }
}

#[test]
#[ignore = "long: 200 trials of 1024 hosts"]
fn slow_cables_among_1024_hosts_are_named_by_a_quick_run() {
    let tree = FatTree::large();
    let [faulty, healthy] =
        [5, 0].map(|most| tree.exact_trials(true, 100, |seed| most.min(seed % 5 + 1)));
    println!(
        "{faulty} of 100 trials named exactly the planted cables; {healthy} of 100 healthy ones passed"
    );
    assert!(faulty >= 95 && healthy == 100);
}

#[test]
#[ignore = "long: all pairs of 1024 hosts, 10 times"]
fn slow_cables_among_1024_hosts_are_named_by_a_full_run() {
    assert_eq!(FatTree::large().exact_trials(false, 10, |seed| seed % 6), 10);
}

#[test]
#[ignore = "long: eight fabrics of 1024 hosts"]
fn a_quick_run_of_eight_rails_takes_minutes() {
    let tree = FatTree::large();
    let on_rail = |text: &str, rail: usize| {
        let text = text.replace("mlx5_0", &format!("mlx5_{rail}"));
        text.replace("00000000002", &format!("0000000{rail}002"))
    };
    let [topology, routes] = [&tree.topology, &tree.routes]
        .map(|text| Vec::from_iter((0..8).map(|rail| on_rail(text, rail))));
    let [topology, routes] =
        [&topology, &routes].map(|texts| Vec::from_iter(texts.iter().map(String::as_str)));
    let full = try_wire(with_node_names(rails(1024, 8)), &topology, &routes).unwrap();
    let (quick, mut simulation) = (Plan { quick: true, ..full.clone() }, Simulation::healthy());
    assert_judged(&simulation.judge(&quick), &[], &["cross 8192 of the 8192 cables"]);
    let (estimate, all_pairs) = (quick.estimate(), full.estimate());
    println!(
        "quick: {estimate:?}, and {:?} simulated with retests; all pairs: {all_pairs:?}",
        simulation.time
    );
    assert!(estimate.1.max(simulation.time) < Duration::from_secs(300));
}

#[test]
fn a_quick_run_crosses_every_cable_and_shares_none() {
    // Four hosts share each uplink.
    let tree = FatTree::new(12, 16, 2);
    let speed = |at: Conditions| {
        let Some([up, down]) = tree.route(at.link).filter(|_| at.batch.metric == Metric::OneWay)
        else {
            return 1.0;
        };
        let routes = at.links.iter().filter_map(|&link| tree.route(link));
        1.0 / routes.filter(|other| other[0] == up || other[1] == down).count().max(1) as f64
    };
    let mut simulation = Simulation::new(1, speed);
    simulation.noise = 0.0;
    let judged = simulation.judge(&tree.plan(true));
    assert_judged(&judged, &[], &["cross 48 of the 48 cables"]);
    assert!(!judged.2.contains("contention"), "{}", judged.2);
}

#[test]
fn hosts_cables_and_switches_are_told_apart() {
    let tree = FatTree::new(6, 4, 2);
    let (cable, name) = ((2, 1), tree.name((2, 1)));
    let down = |link: Link| tree.route(link).is_some_and(|[_, down]| down == cable);
    let spine = |link: Link| tree.route(link).is_some_and(|[(_, up), _]| up / 2 == 1);
    let downwards = format!("{name}, spine1 port 6 to leaf3 port 6");
    type Speed<'a> = &'a dyn Fn(Link) -> f64;
    let cases: [(Speed, &[&str]); 7] = [
        (&|link| slow_if(link.to == 9), &["node10, receiving"]),
        (&|link| slow_if(down(link)), &[&downwards]),
        (&|link| dead_if(tree.crosses(link, cable)), &[&name]),
        (&|link| slow_if(spine(link)), &["the switch spine2"]),
        (&|link| slow_if((link.from / 4 == 1) != (link.to / 4 == 1)), &["the uplinks of leaf2"]),
        (&|link| slow_if(link.from / 4 == 1 || link.to / 4 == 1), &["the switch leaf2"]),
        (&|link| slow_if(link.touches(1) || tree.crosses(link, cable)), &["node02", &name]),
    ];
    for (speed, expected) in cases {
        for quick in [false, true] {
            assert_judged(
                &Simulation::new(1, |at| speed(at.link)).judge(&tree.plan(quick)),
                expected,
                &[],
            );
        }
    }
}

#[test]
fn cables_that_the_same_routes_cross_are_named_together() {
    let tree = FatTree::new(2, 4, 2);
    let judged =
        Simulation::new(1, |at| slow_if(tree.crosses(at.link, (0, 2)))).judge(&tree.plan(false));
    let both = format!("{} or {}", tree.name((0, 2)), tree.name((1, 2)));
    assert_judged(&judged, &[&both], &["cannot be told apart"]);
}

#[test]
fn without_routes_a_slow_cable_is_not_taken_for_a_host() {
    let tree = FatTree::new(8, 4, 2);
    let plan = try_wire(with_node_names(plain(32)), &[&tree.topology], &[]).unwrap();
    let down =
        |at: Conditions| slow_if(tree.route(at.link).is_some_and(|[_, down]| down == (2, 1)));
    let judged = Simulation::new(1, down).judge(&plan);
    assert_judged(
        &judged,
        &["an uplink of leaf3 on the routes of node10, downwards"],
        &["--routes"],
    );
}

/// The hosts are dealt to three leaves in turn, so the host list shows nothing of the switches.
fn three_leaves() -> Plan {
    let conf = "SwitchName=a Nodes=n[0,3,6,9]\nSwitchName=b Nodes=n[1,4,7,10]\n\
                SwitchName=c Nodes=n[2,5,8,11]\nSwitchName=top Switches=a,b,c\n";
    try_wire(plain(12), &[conf], &[]).unwrap()
}

#[test]
fn slurms_topology_names_the_switch_with_a_slow_uplink() {
    for quick in [false, true] {
        let speed = |at: Conditions| slow_if((at.link.from % 3 == 1) != (at.link.to % 3 == 1));
        let judged = Simulation::new(1, speed).judge(&Plan { quick, ..three_leaves() });
        assert_judged(&judged, &["the uplinks of b"], &[]);
    }
}

#[test]
fn the_bisection_crosses_the_uplinks() {
    let speed = |at: Conditions| {
        dead_if(at.batch.metric == Metric::Bisection && at.link.from % 3 == at.link.to % 3)
    };
    assert_judged(
        &Simulation::new(1, speed).judge(&three_leaves()),
        &[],
        &["summed over 12 hosts"],
    );
    assert_eq!(Simulation::new(1, speed).judge(&plain(12)).0, "incomplete");
}

#[test]
fn latency_is_judged_by_the_number_of_switches() {
    let judge = |plan: &Plan, far: f64, odd: f64| {
        let mut simulation = Simulation::healthy();
        simulation.latency = Box::new(move |Conditions { link, .. }| match (link.from, link.to) {
            (0, 3) => odd,
            _ if link.from % 3 == link.to % 3 => 1.0,
            _ => far,
        });
        simulation.judge(plan)
    };
    assert_judged(&judge(&three_leaves(), 2.5, 1.0), &[], &[]);
    assert_judged(
        &judge(&three_leaves(), 2.0, 3.0),
        &["between n0 and n3"],
        &["the first is on a"],
    );
    assert_eq!(judge(&three_leaves(), 9.0, 1.0).0, "fail");
    assert_eq!(judge(&plain(12), 2.5, 1.0).0, "fail");
}

#[test]
fn a_link_that_the_file_shows_degraded_is_a_finding() {
    let tree = FatTree::new(3, 4, 2);
    let degrade = |line: &str| {
        let marks = ["[6] \"S-0000000000200003\"[4]", "[4] \"S-0000000000200001\"[6]", "node07"];
        let is_marked = marks.iter().any(|mark| line.contains(mark));
        line.replace("4xHDR", if is_marked { "4xEDR" } else { "4xHDR" }) + "\n"
    };
    let topology: String = tree.topology.lines().map(degrade).collect();
    let plan = try_wire(with_node_names(plain(12)), &[&topology], &[]).unwrap();
    let phrases = ["at 100 Gb/s (4X EDR), and others at 200", "cabled to leaf2 port 3"];
    assert_judged(&Simulation::healthy().judge(&plan), &["node07", &tree.name((1, 1))], &phrases);
}

#[test]
fn a_port_on_the_leaf_of_another_rail_is_a_finding() {
    let topology = |swapped: bool| {
        let mut text = String::new();
        for leaf in 0..2 {
            writeln!(
                text,
                "Switch 9 \"S-{}\" # \"leaf{leaf}\"\n[9] \"S-{}\"[9] # \"\" lid 1 4xHDR",
                leaf + 1,
                2 - leaf
            )
            .unwrap();
            for host in 0..6 {
                let rail = if swapped && host == 4 { 1 - leaf } else { leaf };
                writeln!(
                    text,
                    "[{}] \"H-{host}{rail}1\"[1] # \"n{host} mlx5_{rail}\" lid 1 4xHDR",
                    host + 1
                )
                .unwrap();
            }
        }
        text
    };
    let judge = |swapped| {
        Simulation::healthy().judge(&try_wire(rails(6, 2), &[&topology(swapped)], &[]).unwrap())
    };
    assert_judged(&judge(false), &[], &[]);
    assert_judged(
        &judge(true),
        &["n4"],
        &["mlx5_0:1: its leaf switch serves the rail of mlx5_1:1"],
    );
}
