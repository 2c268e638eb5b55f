use std::time::Duration;

use fabbench_accept::{Layout, Link, Plan, Port, Rail};
use fabbench_report::{Findings, Format};

use crate::simulation::{
    Judged, Simulation, assert_judged, dead_if, names, plan, slow_if, verdict,
};

pub fn rails(hosts: usize, rails: usize) -> Plan {
    let rail = |rail| {
        let mut port = Port::with_rate(Some(108.0));
        (port.device, port.number) = (format!("mlx5_{rail}"), 1);
        Rail::new(vec![Some(port); hosts])
    };
    plan(Layout::new(names(hosts), (0..rails).map(rail).collect()))
}

fn judge(ports: usize, speed: impl Fn(Link) -> f64) -> Judged {
    let mut simulation = Simulation::new(1, |at| speed(at.link));
    let judged = simulation.judge(&rails(1, ports));
    assert!(simulation.time < Duration::from_secs(7));
    judged
}

#[test]
fn it_says_whether_a_port_used_its_cable() {
    for ports in [2, 3, 8] {
        assert_judged(&judge(ports, |_| 1.0), &[], &["through its cable"]);
    }
    let isolated = |link: Link| dead_if(link.from != link.to);
    for ports in [1, 2, 8] {
        assert_judged(&judge(ports, isolated), &[], &["tests no cable", "PASS: n0"]);
    }
}

#[test]
fn one_bad_port_of_eight_is_one_finding() {
    for bad in 0..8 {
        let port = format!("n0 mlx5_{bad}:1");
        let corrupts = |link: Link| if link.from == bad { -1.0 } else { 1.0 };
        let looped = |link: Link| dead_if(link.from != link.to) * slow_if(link.from == bad);
        for (judged, phrase) in [
            (judge(8, |link| slow_if(link.touches(bad))), "that the hardware allows"),
            (judge(8, |link| slow_if(link.to == bad)), "receiving from"),
            (judge(8, corrupts), "corrupted data"),
            (
                judge(8, |link| dead_if(link.touches(bad) && link.from != link.to)),
                "reaches no other port",
            ),
            (judge(8, |link| dead_if(link.touches(bad))), "no data got through"),
            (judge(8, looped), "looped back, one-way"),
        ] {
            assert_judged(&judged, &[&port], &[phrase]);
        }
    }
}

#[test]
fn two_ports_that_are_slow_together_fail_the_host() {
    assert_judged(&judge(2, |link| slow_if(link.touches(1))), &["n0"], &["mlx5_0:1", "mlx5_1:1"]);
}

#[test]
fn no_port_passes_in_a_check_that_was_cut_short() {
    let (plan, mut simulation) = (rails(1, 8), Simulation::healthy());
    simulation.limit = 8;
    let ports = verdict(&plan, &simulation.run(&plan)).render(Format::Csv).unwrap();
    assert_eq!(ports.matches(",untested,").count(), 8, "{ports}");
}
