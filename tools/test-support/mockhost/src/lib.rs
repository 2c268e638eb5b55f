//! Made-up hosts for tests, laid out as the kernel's sysfs documentation says.
//!
//! Each starts healthy; a test then breaks one thing. Everything here panics on failure.
//!
//! ```
//! let host = fabbench_mockhost::MockHost::infiniband(1);
//! host.port("state", "2: INIT");
//! assert!(host.root().join("sys/class/infiniband/mlx5_0/ports/1/state").exists());
//! ```
#![forbid(unsafe_code)]

mod gpus;
mod machines;
mod tree;

use std::fmt::Display;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

pub use gpus::GpuLayout;
pub use machines::Machine;
pub use tree::Tree;

/// The PCI address of a host's first adapter.
pub const CARD: &str = "0000:3b:00.0";
/// The bridge above every adapter.
pub const BRIDGE: &str = "0000:3a:00.0";

/// An adapter model: its driver, PCI identifiers, link layer and rate.
#[derive(Clone, Copy)]
pub struct Card {
    driver: &'static str,
    pci: [&'static str; 3],
    link_layer: &'static str,
    rate: &'static str,
    board: Option<&'static str>,
}

/// Where an adapter is on the PCI bus.
struct Slot {
    address: String,
    /// Its own link, as GT/s and lanes. A virtual function has none.
    link: Option<(f32, u8)>,
    /// From the root down: each bridge's address, identifiers and link.
    bridges: Vec<(String, [&'static str; 2], (f32, u8))>,
}

const EDR: &str = "100 Gb/sec (4X EDR)";
const QDR: &str = "40 Gb/sec (4X QDR)";

impl Card {
    pub const INFINIBAND: Self =
        Self::new("mlx5_core", ["15b3", "1017", "0207"], "InfiniBand", EDR);
    pub const ROCE: Self = Self::new("mlx5_core", ["15b3", "1017", "0200"], "Ethernet", EDR);
    pub const OMNI_PATH: Self = Self::new("hfi1", ["8086", "24f0", "0208"], "InfiniBand", EDR);
    pub const TRUE_SCALE: Self = Self::new("ib_qib", ["1077", "7322", "0c06"], "InfiniBand", QDR);
    pub const IWARP: Self = Self::new("cxgb4", ["1425", "6407", "0200"], "Ethernet", EDR);
    pub const EFA: Self = Self::new("efa", ["1d0f", "efa1", "0200"], "Unknown", EDR);

    const fn new(
        driver: &'static str,
        pci: [&'static str; 3],
        link_layer: &'static str,
        rate: &'static str,
    ) -> Self {
        Self { driver, pci, link_layer, rate, board: None }
    }
}

/// A host in a temporary folder, with two NUMA nodes and every library but PSM and DAPL.
pub struct MockHost {
    folder: TempDir,
    tree: Tree,
    number: u8,
    devices: Vec<String>,
}

impl MockHost {
    /// Host `node<number>`, without RDMA hardware.
    pub fn bare(number: u8) -> Self {
        let folder = TempDir::with_prefix("fabbench-host-").expect("a temporary folder");
        let host =
            Self { tree: Tree(folder.path().to_owned()), folder, number, devices: Vec::new() };
        host.write("proc/sys/kernel/hostname", format!("node{number}"))
            .write("proc/sys/kernel/osrelease", "5.14.0-427.el9.x86_64")
            .write("proc/sys/kernel/random/boot_id", format!("boot-{number}"))
            .write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Made-up CPU")
            .write("proc/self/status", "CapEff:\t0000000000000000\nCpus_allowed_list:\t0-7")
            .write("sys/devices/system/cpu/online", "0-7")
            .write("sys/devices/system/node/node0/cpulist", "0-3")
            .write("sys/devices/system/node/node1/cpulist", "4-7")
            .write("sys/bus/pci/devices/0000:00:00.0/class", "0x060000")
            .memlock("unlimited")
            .library("libibverbs.so.1", "libibverbs.so.1.14.48.0")
            .library("librdmacm.so.1", "librdmacm.so.1.3.48.0")
            .library("libpsm2.so.2", "libpsm2.so.2.2")
            .library("libfabric.so.1", "libfabric.so.1.21.0")
            .library("libucp.so.0", "libucp.so.0.0.0")
            .write("usr/lib64/ucx/libuct_ib.so.0", "");
        for provider in ["mlx5", "hfi1verbs", "ipathverbs", "cxgb4", "efa"] {
            host.write(&format!("usr/lib64/libibverbs/lib{provider}-rdmav34.so"), "");
        }
        host
    }

    /// A host with `mlx5_0` on InfiniBand.
    pub fn infiniband(number: u8) -> Self {
        Self::bare(number).with("mlx5_0", &Card::INFINIBAND)
    }

    /// A host with `mlx5_0` on `eth0`, at 192.0.2.`number`; GID 3 is that address under RoCE v2.
    pub fn roce(number: u8) -> Self {
        Self::bare(number).with("mlx5_0", &Card::ROCE)
    }

    /// A host with `hfi1_0`, which has 16 contexts.
    pub fn omni_path(number: u8) -> Self {
        Self::bare(number).with("hfi1_0", &Card::OMNI_PATH)
    }

    /// Adds an adapter with one active port.
    pub fn with(self, name: &str, card: &Card) -> Self {
        let address = format!("0000:3b:00.{}", self.devices.len());
        let bridges = vec![(BRIDGE.to_owned(), ["8086", "2030"], (8.0, 16))];
        self.with_in(name, card, &Slot { address, link: Some((8.0, 16)), bridges })
    }

    fn with_in(mut self, name: &str, card: &Card, slot: &Slot) -> Self {
        let unit = self.devices.len();
        self.devices.push(name.to_owned());
        let function = self.add_function(slot, card);
        let device = format!("{function}/infiniband/{name}");
        self.tree.add_device(&device, name, unit, "16.35.2000", self.guid(unit));
        if let Some(board) = card.board {
            self.write(&format!("{device}/board_id"), board);
        }
        if card.driver == "cxgb4" {
            self.write(&format!("{device}/node_type"), "4: RNIC");
        }
        self.link(&format!("{device}/device"), &function)
            .link(&format!("sys/class/infiniband/{name}"), &device)
            .write("dev/infiniband/rdma_cm", "");
        self.add_port(&format!("{device}/ports/1"), unit, card);
        if let Some(node) = match card.driver {
            "hfi1" => Some(format!("dev/hfi1_{unit}")),
            "ib_qib" => Some("dev/ipath".to_owned()),
            _ => None,
        } {
            self.write(&node, "")
                .write(&format!("{device}/nctxts"), 16)
                .write(&format!("{device}/nfreectxts"), 16)
                .write(&format!("{device}/ports/1/pkeys/0"), "0x8001");
        }
        self
    }

    fn guid(&self, unit: usize) -> u64 {
        0x0002_c903 << 32 | (unit as u64) << 16 | u64::from(self.number)
    }

    fn add_function(&self, slot: &Slot, card: &Card) -> String {
        let write_link = |folder: &str, which, (speed, lanes): (f32, u8)| {
            self.write(&format!("{folder}/{which}_link_speed"), format!("{speed:.1} GT/s PCIe"))
                .write(&format!("{folder}/{which}_link_width"), lanes);
        };
        let top = slot.bridges.first().map_or(&slot.address, |(address, ..)| address);
        let mut parent = format!("sys/devices/pci{}", &top[..7]);
        for (address, [vendor, device], link) in &slot.bridges {
            parent = format!("{parent}/{address}");
            self.write(&format!("{parent}/vendor"), format!("0x{vendor}"))
                .write(&format!("{parent}/device"), format!("0x{device}"));
            write_link(&parent, "current", *link);
        }
        let address = &slot.address;
        let function = format!("{parent}/{address}");
        for which in ["current", "max"] {
            write_link(&function, which, slot.link.unwrap_or_default());
        }
        let [vendor, device, class] = card.pci;
        let driver = format!("sys/bus/pci/drivers/{}", card.driver);
        self.write(&format!("{function}/vendor"), format!("0x{vendor}"))
            .write(&format!("{function}/device"), format!("0x{device}"))
            .write(&format!("{function}/class"), format!("0x{class}00"))
            .write(&format!("{function}/numa_node"), 1)
            .write(&format!("{function}/local_cpulist"), "4-7")
            .link(&format!("{function}/driver"), &driver)
            .link(&format!("{driver}/{address}"), &function)
            .link(&format!("sys/bus/pci/devices/{address}"), &function);
        function
    }

    fn add_port(&self, port: &str, unit: usize, card: &Card) {
        self.tree.add_port(port, card.link_layer, card.rate, self.guid(unit), self.number.into());
        let put = |file: &str, text: &str| self.write(&format!("{port}/{file}"), text);
        put("pkeys/1", "0x0000");
        put("counters/port_xmit_data", "123456");
        put("gids/7", "0000:0000:0000:0000:0000:0000:0000:0000");
        if card.link_layer != "Ethernet" {
            return;
        }
        let link_local = tree::link_local(self.guid(unit));
        let ipv4 =
            format!("0000:0000:0000:0000:0000:ffff:c000:{:02x}{:02x}", 2 + unit, self.number);
        for (index, gid) in [&link_local, &link_local, &ipv4, &ipv4].into_iter().enumerate() {
            put(&format!("gids/{index}"), gid);
            put(&format!("gid_attrs/types/{index}"), ["IB/RoCE v1", "RoCE v2"][index % 2]);
            put(&format!("gid_attrs/ndevs/{index}"), &format!("eth{unit}"));
        }
        self.write(&format!("sys/class/net/eth{unit}/mtu"), 9000)
            .write(&format!("sys/class/net/eth{unit}/flags"), "0x1003");
    }

    /// The folder to read the host from.
    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    /// Writes one line to a file under the root.
    pub fn write(&self, path: &str, line: impl Display) -> &Self {
        self.tree.write(path, line);
        self
    }

    /// Links one path under the root to another, relatively, as sysfs does.
    pub fn link(&self, path: &str, target: &str) -> &Self {
        self.tree.link(path, target);
        self
    }

    /// Removes a file, a link or a folder.
    pub fn remove(&self, path: &str) -> &Self {
        let path = self.root().join(path);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).expect("something to remove");
        self
    }

    /// Writes a file in a device's folder.
    pub fn device_named(&self, name: &str, file: &str, line: impl Display) -> &Self {
        self.write(&format!("sys/class/infiniband/{name}/{file}"), line)
    }

    /// Writes a file in the first device's folder.
    pub fn device(&self, file: &str, line: impl Display) -> &Self {
        self.device_named(&self.devices[0], file, line)
    }

    /// Writes a file in the folder of the first device's first port.
    pub fn port(&self, file: &str, line: impl Display) -> &Self {
        self.device(&format!("ports/1/{file}"), line)
    }

    /// Sets both memlock limits, in bytes.
    pub fn memlock(&self, limit: impl Display) -> &Self {
        self.write("proc/self/limits", format!("Max locked memory   {limit}   {limit}   bytes"))
    }

    /// Installs a library as `file`, in place of any other with that `soname`.
    pub fn library(&self, soname: &str, file: &str) -> &Self {
        let (link, file) = (format!("usr/lib64/{soname}"), format!("usr/lib64/{file}"));
        let _ = fs::remove_file(self.root().join(&link));
        self.write(&file, "").link(&link, &file)
    }
}
