//! GPU memory, on four hosts with eight rails.

use fabbench_accept::{GpuPath, Layout, Plan, Port, Rail, Spec};
use fabbench_inventory::{Distance, Inventory};
use fabbench_mockhost::GpuLayout;

use crate::simulation::*;

/// Each port is expected to carry the simulation's full speed.
fn cluster(hosts: usize, layout: GpuLayout) -> Plan {
    let inventory = Inventory::read(layout.build(1).root());
    let rail = |n: u8| {
        let mut port = Port::with_rate(Some(GBPS / 0.9));
        (port.device, port.number) = (layout.adapter(n), 1);
        port.gpu = Some(GpuPath::read(&inventory, &layout.gpu(n), &port.device));
        Rail::new(vec![Some(port); hosts])
    };
    plan(Layout::new(names(hosts), (0..8).map(rail).collect()))
}

/// Whether the data leaves a host's GPU on a rail, and whether it enters it.
fn uses_gpu(at: Conditions, host: usize, rail: usize) -> [bool; 2] {
    let on_rail = at.link.rail == rail;
    [
        at.batch.gpus[0] && at.link.from == host && on_rail,
        at.batch.gpus[1] && at.link.to == host && on_rail,
    ]
}

fn path(layout: GpuLayout, host: usize, n: u8) -> String {
    format!("the path from n{host} {}:1 to GPU {}", layout.adapter(n), layout.gpu(n))
}

#[test]
fn one_slow_gpu_path_is_named_as_that_in_every_layout() {
    for (seed, layout) in (1..).zip(GpuLayout::ALL) {
        let plan = cluster(4, layout);
        assert_judged(
            &Simulation::new(seed, |_| 1.0).judge(&plan),
            &[],
            &["from GPU memory", "into GPU memory"],
        );
        let mut slow = Simulation::new(seed, |at| slow_if(uses_gpu(at, 2, 5).contains(&true)));
        assert_judged(
            &slow.judge(&plan),
            &[&path(layout, 2, 5)],
            &["on the same link with host memory"],
        );
    }
}

#[test]
fn the_direction_is_named_also_with_two_or_three_hosts() {
    for hosts in [2, 3] {
        for (side, word) in ["sending", "receiving"].into_iter().enumerate() {
            let mut slow = Simulation::new(1, |at| slow_if(uses_gpu(at, 1, 0)[side]));
            let expected = format!("{}, {word}", path(GpuLayout::H100, 1, 0));
            assert_judged(&slow.judge(&cluster(hosts, GpuLayout::H100)), &[&expected], &["PIX"]);
        }
    }
}

#[test]
fn a_slow_link_is_not_blamed_on_a_gpu() {
    let mut slow = Simulation::new(1, |at| slow_if(at.link.rail == 5 && at.link.touches(2)));
    let judged = slow.judge(&cluster(4, GpuLayout::H100));
    let port = format!("n2 {}:1", GpuLayout::H100.adapter(5));
    assert!(judged.1.iter().all(|subject| !subject.contains("GPU")), "{}", judged.2);
    assert!(judged.2.contains(&format!("GPU memory was not judged on {port}:")), "{}", judged.2);
}

#[test]
fn a_fault_of_two_gpus_together_fails_both() {
    let plan = cluster(4, GpuLayout::H100);
    let mut dead = Simulation::new(1, |at| {
        dead_if(at.link.rail == 1 && at.batch.gpus == [true; 2] && at.link.touches(0))
    });
    let expected = [0, 3].map(|host| path(GpuLayout::H100, host, 1));
    assert_judged(
        &dead.judge(&plan),
        &[&expected[0], &expected[1]],
        &["only with a GPU at the other end"],
    );
}

#[test]
fn a_path_is_judged_by_its_distance() {
    let all_slow = || Simulation::new(1, |at| slow_if(at.batch.gpus.contains(&true)));
    let mut plan = cluster(2, GpuLayout::H100);
    assert_eq!(all_slow().judge(&plan).1.len(), 16);
    let ports = plan.layout.rails.iter_mut().flat_map(|rail| rail.ports.iter_mut().flatten());
    ports.for_each(|port| port.gpu.as_mut().unwrap().distance = Distance::Sys);
    assert_judged(&all_slow().judge(&plan), &[], &["whose distance is SYS", "only compared"]);
    plan.spec = Spec { min_gpu_bandwidth_gbps: Some(80.0), ..Spec::default() };
    assert_eq!(all_slow().judge(&plan).1.len(), 16);
}

#[test]
fn a_spec_for_gpus_cannot_pass_without_them() {
    let spec = Spec { min_gpu_bandwidth_gbps: Some(80.0), ..Spec::default() };
    assert_incomplete(&Simulation::healthy().judge(&Plan { spec, ..plain(3) }), "needs a GPU");
}

#[test]
fn an_interrupted_run_does_not_pass_and_resumes_with_the_gpus() {
    let plan = cluster(4, GpuLayout::A100);
    let mut whole = Simulation::healthy();
    whole.judge(&plan);
    let mut cut = Simulation::healthy();
    cut.limit = whole.measurements - 3;
    let (judged, folder) = cut.save(&plan);
    assert_incomplete(&judged, "GPU memory was not judged");
    let mut slow = Simulation::new(1, |at| slow_if(uses_gpu(at, 0, 7).contains(&true)));
    assert_judged(&slow.resume(&folder, &plan), &[&path(GpuLayout::A100, 0, 7)], &[]);
}

/// The verdict after an all-reduce whose bus bandwidth is `figure` of its hosts, and how many ran.
fn all_reduce(hosts: usize, figure: impl Fn(&[usize]) -> f64) -> (Judged, usize) {
    let plan = Plan {
        spec: Spec { min_nccl_bus_gb_s: Some(400.0), ..Spec::default() },
        quick: true,
        ..plain(hosts)
    };
    let (mut evidence, mut runs) = (Simulation::healthy().run(&plan), 0);
    assert_incomplete(&judged(&plan, &evidence), "was not measured");
    let measure = |hosts: &[usize]| {
        runs += 1;
        Ok::<_, ()>(fabbench_accept::AllReduce { hosts: hosts.into(), outcome: Ok(figure(hosts)) })
    };
    fabbench_accept::test_all_reduce(&plan, &mut evidence, measure).unwrap();
    (judged(&plan, &evidence), runs)
}

#[test]
fn halving_finds_a_slow_host_wherever_it_is() {
    assert_judged(&all_reduce(4, |_| 450.0).0, &[], &["NCCL all-reduce", "450"]);
    for (hosts, slow) in
        (3..10).flat_map(|hosts| (0..hosts).map(move |slow| (hosts, slow))).chain([(64, 37)])
    {
        let (judged, runs) =
            all_reduce(hosts, |group| if group.contains(&slow) { 200.0 } else { 450.0 });
        assert_judged(&judged, &[&format!("n{slow}")], &["200", "demands 400"]);
        assert!(runs <= 2 * hosts.ilog2() as usize + 3, "{runs} runs for {hosts} hosts");
    }
    let two = all_reduce(
        16,
        |group| if group.contains(&2) || group.contains(&11) { 200.0 } else { 450.0 },
    );
    assert_judged(&two.0, &["n2", "n11"], &[]);
}

#[test]
fn a_miss_that_no_host_explains_is_the_fabrics() {
    let (judged, runs) = all_reduce(64, |_| 300.0);
    assert_judged(&judged, &["the fabric on all rails"], &["no group of them passes"]);
    assert_eq!(runs, 15);
    let between_halves = all_reduce(8, |group| if group.len() > 4 { 300.0 } else { 450.0 });
    assert_judged(&between_halves.0, &["the fabric on all rails"], &["smaller groups pass"]);
}

#[test]
fn an_all_reduce_passes_only_on_all_hosts_and_an_error_outlasts_a_resume() {
    let spec = Spec { min_nccl_bus_gb_s: Some(400.0), ..Spec::default() };
    let plan = Plan { spec, quick: true, ..plain(4) };
    let start = |plan: &Plan, earlier, outcome: Result<f64, &str>| {
        let mut evidence = Simulation::healthy().run_from(plan, earlier);
        let measure = |hosts: &[usize]| {
            let outcome = outcome.map_err(str::to_owned);
            Ok::<_, ()>(fabbench_accept::AllReduce { hosts: hosts.into(), outcome })
        };
        fabbench_accept::test_all_reduce(plan, &mut evidence, measure).unwrap();
        evidence
    };
    let failed = start(&plan, fabbench_accept::Evidence::new(4), Err("wrong data"));
    let resumed = start(&plan, failed, Ok(450.0));
    assert_incomplete(&judged(&plan, &resumed), "(wrong data)");
    let of_three = Plan { absent: [3].into(), ..plan.clone() };
    let partial = start(&of_three, Simulation::healthy().run(&plan), Ok(450.0));
    assert_incomplete(&judged(&of_three, &partial), "ran on only 3 hosts");
}
