//! Which GPU goes with which adapter.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{Distance, Inventory, PortFilter, Route, UsablePort};

impl Inventory {
    /// The way from the GPU at a PCI address to an RDMA device, if the PCI tree shows both.
    pub fn gpu_route(&self, gpu: &str, device: &str) -> Option<&Route> {
        self.gpus.devices.get(gpu)?.routes.get(self.devices.get(device)?.pci_address.as_ref()?)
    }

    /// What lies between them.
    pub fn gpu_distance(&self, gpu: &str, device: &str) -> Distance {
        self.gpu_route(gpu, device).map_or(Distance::Unknown, |route| route.distance)
    }

    /// The port of the compute fabric, among those that `filter` allows, that is nearest to a GPU.
    pub fn port_for_gpu(&self, gpu: &str, filter: &PortFilter) -> Option<UsablePort> {
        let ports = self.compute_ports(filter);
        let distance = |gpu: &&str, port: &UsablePort| self.gpu_distance(gpu, &port.device);
        share_out(&gpu, &self.gpus_with(&[gpu]), &ports, distance).cloned()
    }

    /// The GPU nearest to an RDMA device, among those at the PCI addresses `visible`.
    pub fn gpu_for_device<'a>(&self, device: &str, visible: &[&'a str]) -> Option<&'a str> {
        let ports = self.compute_ports(&PortFilter::default());
        let mut devices = ports.iter().map(|port| port.device.as_str()).dedup().collect_vec();
        if !devices.contains(&device) {
            devices = vec![device];
        }
        let among = |gpus: &[&str]| {
            let distance = |device: &&str, gpu: &&str| self.gpu_distance(gpu, device);
            let nearest = share_out(&device, &devices, gpus, distance)?;
            visible.iter().copied().find(|gpu| gpu == nearest)
        };
        // Hidden GPUs keep their adapters, so that the pairs are the same for every process.
        among(&self.gpus_with(visible)).or_else(|| among(visible))
    }

    /// In the order of the PCI bus, which the names of devices need not follow.
    fn compute_ports(&self, filter: &PortFilter) -> Vec<UsablePort> {
        let class = self.port_classes(filter).into_iter().next();
        let mut ports = class.map(|class| class.ports).unwrap_or_default();
        ports.sort_by_key(|port| &self.devices[&port.device].pci_address);
        ports
    }

    /// The GPUs on the bus, and `more` that only their driver shows.
    fn gpus_with<'a>(&'a self, more: &[&'a str]) -> Vec<&'a str> {
        let known = self.gpus.devices.keys().map(String::as_str);
        BTreeSet::from_iter(known.chain(more.iter().copied())).into_iter().collect()
    }
}

/// The nearest of `targets` to `one` of `all`. Those that have the same nearest targets share them
/// out evenly and in order.
fn share_out<'a, A: PartialEq, B>(
    one: &A,
    all: &[A],
    targets: &'a [B],
    distance: impl Fn(&A, &B) -> Distance,
) -> Option<&'a B> {
    let nearest = |from: &A| (0..targets.len()).min_set_by_key(|&to| distance(from, &targets[to]));
    let own = nearest(one);
    let rivals = all.iter().filter(|other| nearest(other) == own).collect_vec();
    let turn = rivals.iter().position(|rival| *rival == one)?;
    Some(&targets[*own.get(turn * own.len() / rivals.len())?])
}
