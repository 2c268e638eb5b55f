//! What may slow a GPU's path is a warning, and never a failure.

use fabbench_doctor::{Probe, Requirements, Status};
use fabbench_mockhost::{GpuLayout, MockHost};

use crate::{after, findings, findings_for, only, read};

fn gpu_file(n: u8, file: &str) -> String {
    format!("sys/bus/pci/devices/{}/{file}", GpuLayout::H100.gpu(n))
}

#[test]
fn healthy_layouts_have_no_finding_and_a_probe_for_each_pair() {
    for layout in GpuLayout::ALL {
        let host = read(&layout.build(1), &[]);
        let mut probes = Probe::plan(&host.inventory, &host.requirements);
        probes.retain(|probe| matches!(probe, Probe::GpuMemory { .. }));
        let pair = |n| Probe::GpuMemory { gpu: layout.gpu(n), device: layout.adapter(n) };
        assert_eq!(probes, Vec::from_iter((0..8).map(pair)), "{layout:?}");
        // A virtual machine hides its adapters' NUMA nodes, which is told with or without GPUs.
        let mut found = findings(&[host]);
        found.retain(|check| check.id != "numa" || !matches!(layout, GpuLayout::FlatVm));
        assert_eq!(found, [], "{layout:?}");
    }
}

#[test]
fn a_translating_iommu_and_lost_lanes_are_warned_of() {
    let host = || GpuLayout::H100.build(1);
    let translated = after(host(), |host| host.write(&gpu_file(3, "iommu_group/type"), "DMA-FQ"));
    only(&translated, Status::Warn, "gpu-iommu", &[&GpuLayout::H100.gpu(3), "iommu=pt"]);
    assert_eq!(after(host(), |host| host.write(&gpu_file(3, "iommu_group/type"), "identity")), []);
    let narrow = after(host(), |host| host.write(&gpu_file(5, "current_link_width"), 8));
    only(&narrow, Status::Warn, "gpu-pcie", &["8 of 16 lanes"]);
}

#[test]
fn an_acs_redirect_is_warned_of() {
    let redirected = after(GpuLayout::H100.build(1), |host| {
        let mut config = vec![0; 4096];
        config[0x100..][..8].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0, 0x1d, 0]);
        std::fs::write(host.root().join(gpu_file(0, "../config")), config).unwrap();
        host
    });
    only(&redirected, Status::Warn, "gpu-acs", &["0000:12:02.0", "mlx5_2"]);
}

#[test]
fn a_gpu_far_from_every_adapter_is_warned_of_unless_gpus_are_left_out() {
    let host = MockHost::infiniband(1);
    let tree = fabbench_mockhost::Tree(host.root().to_owned());
    let gpu = tree.add_gpu(&["0000:80:00.0".into(), "0000:81:00.0".into()], 1 << 30);
    host.write(&format!("{gpu}/numa_node"), 0);
    only(&findings(&[read(&host, &[])]), Status::Warn, "gpu-distance", &["mlx5_0", "SYS"]);
    assert_eq!(
        findings_for(&host, Requirements { gpu_memory: Some(false), ..Default::default() }),
        []
    );
}
