//! What may slow the data between a GPU and an adapter. Some hosts are built so on purpose.

use crate::{Fault, Inventory};

impl Inventory {
    /// For the GPU at a PCI address, and the RDMA device that is paired with it.
    pub fn gpu_obstacles(&self, address: &str, device: &str) -> Vec<Fault> {
        let Some((gpu, route)) =
            self.gpus.devices.get(address).zip(self.gpu_route(address, device))
        else {
            return Vec::new();
        };
        let far = route.distance.crosses_cpu().then(|| {
            let message = format!("data to {device} passes through a CPU ({})", route.distance);
            let remedy =
                "Expect less than the link's rate, or move an adapter to the GPU's PCIe switch";
            Fault::new("gpu-distance", message, remedy)
        });
        let redirected = (!route.redirects.is_empty()).then(|| {
            let bridges = route.redirects.join(" and ");
            let message = format!("ACS on {bridges} sends data to {device} up to the CPU");
            let remedy =
                "Turn ACS off in the BIOS or with `setpci`, unless virtual machines need it";
            Fault::new("gpu-acs", message, remedy)
        });
        let translated = gpu.iommu_translates.then(|| {
            let remedy = "If GPU memory is slow or fails, boot with iommu=pt";
            Fault::new("gpu-iommu", "an IOMMU translates its addresses", remedy)
        });
        let lanes = gpu.lanes.zip(route.narrowest).filter(|(lanes, link)| *lanes < link.lanes);
        let narrow = lanes.map(|(lanes, link)| {
            let message = format!("its PCIe link has {lanes} of {} lanes", link.lanes);
            Fault::new("gpu-pcie", message, "Reseat the GPU, and check its slot and riser")
        });
        [far, redirected, translated, narrow].into_iter().flatten().collect()
    }
}
