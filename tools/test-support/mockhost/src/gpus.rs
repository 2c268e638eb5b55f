//! Made-up hosts with eight GPUs, after their vendors' public diagrams.

use crate::{Card, MockHost, Slot, Tree};

const GPU: [&str; 3] = ["10de", "2330", "0302"];
const BRIDGE: [&str; 2] = ["1000", "c030"];
const NDR: Card =
    Card::new("mlx5_core", ["15b3", "1021", "0207"], "InfiniBand", "400 Gb/sec (4X NDR)");
const HDR: Card =
    Card::new("mlx5_core", ["15b3", "101b", "0207"], "InfiniBand", "200 Gb/sec (4X HDR)");

/// How eight GPUs and eight compute adapters are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuLayout {
    /// Four trees of switches, each with two GPUs and two adapters.
    A100,
    /// A switch for each GPU and its adapter. Two of them also have a slower storage adapter.
    H100,
    /// A virtual machine, in which each device has a PCI domain of its own.
    FlatVm,
}

impl Tree {
    /// Adds a PCI function by the addresses from its root port down to it. Returns its folder.
    pub fn add_pci_function(&self, chain: &[String], [vendor, device, class]: [&str; 3]) -> String {
        let folder = format!("sys/devices/pci{}/{}", &chain[0][..7], chain.join("/"));
        self.write(&format!("{folder}/vendor"), format!("0x{vendor}"))
            .write(&format!("{folder}/device"), format!("0x{device}"))
            .write(&format!("{folder}/class"), format!("0x{class}00"))
            .link(&format!("sys/bus/pci/devices/{}", chain[chain.len() - 1]), &folder);
        folder
    }

    /// Adds an idle NVIDIA GPU in the same way.
    pub fn add_gpu(&self, chain: &[String], bar1_bytes: u64) -> String {
        let folder = self.add_pci_function(chain, GPU);
        let region =
            |first: u64, bytes: u64| format!("{first:#018x} {:#018x} 0x0", first + bytes - 1);
        let regions = [region(1 << 31, 16 << 20), region(1 << 40, bar1_bytes), region(0, 1)];
        self.write(&format!("{folder}/resource"), regions.join("\n"))
            .write(&format!("{folder}/uevent"), "DRIVER=nvidia")
            .write(&format!("{folder}/current_link_speed"), "2.5 GT/s PCIe")
            .write(&format!("{folder}/current_link_width"), 16)
            .write(&format!("{folder}/max_link_speed"), "32.0 GT/s PCIe")
            .write(&format!("{folder}/max_link_width"), 16)
            .write("sys/module/nvidia/version", "570.86.15");
        folder
    }
}

impl GpuLayout {
    pub const ALL: [Self; 3] = [Self::A100, Self::H100, Self::FlatVm];

    /// The healthy host `node<number>`.
    pub fn build(self, number: u8) -> MockHost {
        let mut host = MockHost::bare(number);
        for n in 0..8 {
            let card = if self == Self::A100 { &HDR } else { &NDR };
            host = self.with_adapter(host, &self.adapter(n), card, self.chain(n, 1), n);
            let gpu = host.tree.add_gpu(&self.chain(n, 2), 128 << 30);
            host.write(&format!("{gpu}/numa_node"), self.numa_node(n));
        }
        match self {
            Self::A100 => host,
            Self::H100 => {
                [(0, "mlx5_8"), (4, "mlx5_9")].into_iter().fold(host, |host, (n, name)| {
                    self.with_adapter(host, name, &HDR, self.chain(n, 0), n)
                })
            }
            Self::FlatVm => {
                host.write("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor");
                host
            }
        }
    }

    /// The PCI address of the nth GPU.
    pub fn gpu(self, n: u8) -> String {
        self.chain(n, 2).pop().expect("a chain ends in its function")
    }

    /// The name of the adapter that belongs with the nth GPU. Names do not follow the bus.
    pub fn adapter(self, n: u8) -> String {
        format!(
            "mlx5_{}",
            if self == Self::FlatVm { n } else { [2, 3, 0, 1, 6, 7, 4, 5][usize::from(n)] }
        )
    }

    fn numa_node(self, n: u8) -> i32 {
        if self == Self::FlatVm { -1 } else { i32::from(n / 4) }
    }

    /// The way to the nth storage adapter (0), compute adapter (1) or GPU (2).
    fn chain(self, n: u8, part: u8) -> Vec<String> {
        let at = |bus: u8, slot: u8| format!("0000:{bus:02x}:{slot:02x}.0");
        match self {
            Self::H100 => {
                let bus = 0x10 + 8 * n;
                vec![at(bus, 0), at(bus + 1, 0), at(bus + 2, part), at(bus + 3 + part, 0)]
            }
            Self::A100 => {
                let (bus, own) = (0x10 + n / 2 * 0x20, 0x14 + n / 2 * 0x20 + 4 * part);
                let lower = [at(own, 0), at(own + 1, n % 2), at(own + 2 + n % 2, 0)];
                [[at(bus, 0), at(bus + 1, 0), at(bus + 2, part)], lower].concat()
            }
            Self::FlatVm => vec![format!("{:02x}{:02x}:00:00.0", 2 - part, n + 1)],
        }
    }

    fn with_adapter(
        self,
        host: MockHost,
        name: &str,
        card: &Card,
        mut chain: Vec<String>,
        n: u8,
    ) -> MockHost {
        let link = if self == Self::A100 { (16.0, 16) } else { (32.0, 16) };
        let address = chain.pop().expect("a chain ends in its function");
        let bridges = chain.into_iter().map(|address| (address, BRIDGE, link)).collect();
        let host = host.with_in(name, card, &Slot { address, link: Some(link), bridges });
        host.device_named(name, "device/numa_node", self.numa_node(n));
        host
    }
}
