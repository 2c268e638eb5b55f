//! How much several ports of one host can carry together.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{Inventory, PcieLink, pci};

impl Inventory {
    /// The Gb/s that ports can carry together between the network and host memory, one way.
    ///
    /// Each port comes with what its wire carries, and `payload` says that of a PCIe link. Ports
    /// may share a card, a PCIe switch's uplink or, with Socket Direct, a wire. A card counts with
    /// the link that it is capable of, so that a degraded one falls short of the result.
    pub fn combined_gbps(
        &self,
        ports: &[(&str, u8, f64)],
        payload: impl Fn(PcieLink) -> f64,
    ) -> f64 {
        let function = |device: &str| {
            let device = self.devices.get(device)?;
            Some((pci::slot(device.pci_address.as_ref()?), self.pci_of(device)?))
        };
        let cards = ports.iter().filter_map(|(device, ..)| function(device));
        let cards_below =
            (cards.unique_by(|(slot, _)| *slot)).flat_map(|(_, pci)| pci.bridges.keys()).counts();
        let mut unused = BTreeMap::<&str, f64>::new();
        let mut total = 0.0;
        for &(name, number, wire) in ports {
            let mut links = Vec::new();
            if let Some((slot, pci)) = function(name) {
                let own = pci.capable.or(pci.bottleneck().map(|(_, link)| link));
                let shared = pci.bridges.iter().filter(|(address, _)| cards_below[address] > 1);
                links.extend(own.map(|link| (slot, link)));
                links.extend(shared.map(|(address, link)| (address.as_str(), *link)));
            }
            let shares_wire = |(other, port, _): &&(&str, u8, f64)| {
                let device = self.devices.get(name);
                *port == number && device.is_some_and(|own| own.shares_wire_with.contains(*other))
            };
            let mut carried = wire / (1 + ports.iter().filter(shares_wire).count()) as f64;
            for &(key, link) in &links {
                carried = carried.min(*unused.entry(key).or_insert(payload(link)));
            }
            for (key, _) in links {
                unused.entry(key).and_modify(|left| *left -= carried);
            }
            total += carried;
        }
        total
    }
}
