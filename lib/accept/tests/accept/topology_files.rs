//! The files in tests/fat-tree are the output of the real tools, on ibsim and OpenSM.

use crate::simulation::{Simulation, assert_incomplete, assert_judged, plain, slow_if, verdict};
use crate::switches::{try_wire, with_node_names};

const TOPOLOGY: &str = include_str!("../fat-tree/ibnetdiscover.txt");
const ROUTES: [&str; 2] =
    [include_str!("../fat-tree/dump_fts.txt"), include_str!("../fat-tree/opensm-lfts.dump")];

/// What is blamed when the uplinks of the second leaf are slow.
fn blamed(topology: &str, routes: &[&str]) -> Vec<String> {
    let plan = try_wire(with_node_names(plain(6)), &[topology], routes).unwrap();
    Simulation::new(1, |at| slow_if((at.link.from / 2 == 1) != (at.link.to / 2 == 1)))
        .judge(&plan)
        .1
}

#[test]
fn files_read_the_same_as_people_save_them() {
    let slurm = "# rack 1\nSwitchName=leaf1 Nodes=node[01-02]\nswitchname=leaf2 Nodes=node03,\\\nnode04 LinkSpeed=1\n\
                 SwitchName=leaf3 Nodes=NODE[05-06].example # new\nSwitchName=top Level=1 Nodes=node[01-06] Switches=leaf[1-3]";
    let saved = |text: &str| {
        format!("\u{feff}Cluster 7\r\n\r\n{}", text.replace('\n', " \r\n").replace('\t', "    "))
    };
    for (topology, routes) in
        [(TOPOLOGY, &ROUTES[..1]), (TOPOLOGY, &ROUTES[1..]), (TOPOLOGY, &[]), (slurm, &[])]
    {
        assert_eq!(blamed(topology, routes), ["the uplinks of leaf2"]);
        let routes = Vec::from_iter(routes.iter().map(|text| saved(text)));
        let routes = Vec::from_iter(routes.iter().map(String::as_str));
        assert_eq!(blamed(&saved(topology), &routes), ["the uplinks of leaf2"]);
    }
}

#[test]
fn a_wrong_file_is_refused_with_the_cause() {
    let (stale, cut) = (
        TOPOLOGY.replace("lid 10 4x", "lid 9 4x"),
        &TOPOLOGY[..TOPOLOGY.find("devid=0x0\nsysimgguid=0x200004").unwrap()],
    );
    for (topology, routes, phrase) in [
        (ROUTES[0], None, "names no switch"),
        (cut, None, "line 13 names a switch that has no record"),
        (&TOPOLOGY.replace("[2]\t\"H", "[two]\t\"H"), None, "line 12 is not as"),
        (&TOPOLOGY.replace("node0", "gpu0"), None, "shows none of the hosts (node01, node02"),
        (TOPOLOGY, Some(TOPOLOGY), "no forwarding table"),
        (TOPOLOGY, Some(&ROUTES[0][..1800]), "has no way from"),
        (TOPOLOGY, Some(&ROUTES[0].replacen("Unicast", "", 1)), "no `Unicast lids` heading"),
        (TOPOLOGY, Some(&ROUTES[1].replace("\nUnicast", "\n")), "no `Unicast lids` heading"),
        (&stale, Some(ROUTES[0]), "to node05; save --topology and --routes at the same time"),
        ("SwitchName=a Nodes=node01", Some(ROUTES[0]), "none of its switches"),
        ("SwitchName=a Nodes=node[01", None, "line 1: "),
        (
            "SwitchName=a Nodes=node01\nSwitchName=b Switches=c",
            None,
            "line 2: no line defines the switch c",
        ),
        ("SwitchName=a Nodes=node01\nSwitchName=b Switches=a,b", None, "line 2: a switch cannot"),
        ("SwitchName=a Nodes=node01\nInclude more.conf", None, "line 2: expected SwitchName="),
    ] {
        let error =
            try_wire(with_node_names(plain(6)), &[topology], routes.as_slice()).unwrap_err();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn a_cable_that_only_a_slow_hosts_links_cross_does_not_pass() {
    let plan = try_wire(with_node_names(plain(6)), &[TOPOLOGY], &ROUTES[..1]).unwrap();
    let untested = |slow| {
        let evidence = Simulation::new(1, |at| slow_if(at.link.touches(slow))).run(&plan);
        verdict(&plan, &evidence).html("", &[]).unwrap().contains(">untested<")
    };
    assert_eq!([untested(4), untested(usize::MAX)], [true, false]);
}

#[test]
fn a_host_that_the_file_lacks_is_no_pass() {
    let judge = |hosts| {
        Simulation::healthy()
            .judge(&try_wire(with_node_names(plain(hosts)), &[TOPOLOGY], &ROUTES[..1]).unwrap())
    };
    assert_judged(&judge(5), &[], &[]);
    assert_incomplete(&judge(7), "node07: the topology does not show this port");
}
