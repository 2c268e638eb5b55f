//! Pairing GPUs with adapters, on made-up hosts.

use fabbench_inventory::{Distance, Inventory, PortFilter};
use fabbench_mockhost::{GpuLayout, MockHost};

fn port_for(inventory: &Inventory, gpu: &str, filter: &str) -> String {
    let filter = if filter.is_empty() { PortFilter::default() } else { filter.parse().unwrap() };
    inventory.port_for_gpu(gpu, &filter).unwrap().device
}

#[test]
fn each_layout_gives_every_gpu_its_own_adapter() {
    let distances = [Distance::Pxb, Distance::Pix, Distance::Unknown];
    for (layout, distance) in GpuLayout::ALL.into_iter().zip(distances) {
        let inventory = Inventory::read(layout.build(1).root());
        let gpus = Vec::from_iter((0..8).map(|n| layout.gpu(n)));
        let all = Vec::from_iter(gpus.iter().map(String::as_str));
        for (gpu, adapter) in gpus.iter().zip((0..8).map(|n| layout.adapter(n))) {
            assert_eq!(port_for(&inventory, gpu, ""), adapter, "{layout:?}");
            assert_eq!(inventory.gpu_for_device(&adapter, &all), Some(&**gpu), "{layout:?}");
            assert_eq!(inventory.gpu_distance(gpu, &adapter), distance, "{layout:?}");
        }
        assert_eq!(inventory.gpus.devices[&gpus[0]].bar1_bytes, Some(128 << 30));
    }
}

#[test]
fn with_few_gpus_or_adapters_allowed_the_nearest_is_taken() {
    let layout = GpuLayout::H100;
    let inventory = Inventory::read(layout.build(1).root());
    let (first, second, last) = (layout.gpu(0), layout.gpu(1), layout.gpu(7));
    assert_eq!(port_for(&inventory, &last, "mlx5_2,mlx5_6"), "mlx5_6");
    assert_eq!(inventory.gpu_for_device("mlx5_2", &[&last, &second]), Some(&*second));
    assert_eq!(inventory.gpu_for_device("mlx5_8", &[&second, &first]), Some(&*first));
    assert_eq!(inventory.gpu_distance(&second, "mlx5_2"), Distance::Node);
    assert_eq!(inventory.gpu_distance(&last, "mlx5_2"), Distance::Sys);
}

#[test]
fn a_gpu_that_the_bus_does_not_show_is_paired_at_an_unknown_distance() {
    let inventory = Inventory::read(MockHost::infiniband(1).root());
    assert_eq!(port_for(&inventory, "0000:99:00.0", ""), "mlx5_0");
    assert_eq!(inventory.gpu_distance("0000:99:00.0", "mlx5_0"), Distance::Unknown);
    assert!(!serde_json::to_string(&inventory).unwrap().contains("gpus"));
}

#[test]
fn only_a_redirect_on_the_way_counts() {
    let (layout, port) = (GpuLayout::H100, "0000:12:02.0");
    let host = layout.build(1);
    let redirects = |control: u8, next: u8| {
        let mut config = vec![0; 4096];
        config[0x100..][..4].copy_from_slice(&[0x01, 0, 0x01, next]);
        config[0x200..][..8].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0, control, 0]);
        let folder = "sys/devices/pci0000:10/0000:10:00.0/0000:11:00.0";
        std::fs::write(host.root().join(format!("{folder}/{port}/config")), config).unwrap();
        let inventory = Inventory::read(host.root());
        [0, 1].map(|n| {
            inventory.gpu_route(&layout.gpu(n), &layout.adapter(n)).unwrap().redirects.clone()
        })
    };
    assert_eq!(redirects(0x1d, 0x20), [vec![port], vec![]]);
    assert!(redirects(0x01, 0x20)[0].is_empty());
    // A list that points at itself.
    assert!(redirects(0x1d, 0x10)[0].is_empty());
}
