//! Made-up hosts that are laid out like today's servers, after their vendors' public documents.

use crate::{Card, MockHost, Slot};

const GEN4: (f32, u8) = (16.0, 16);
const GEN5: (f32, u8) = (32.0, 16);
const ROOT_PORT: [&str; 2] = ["8086", "352a"];
const SWITCH: [&str; 2] = ["1000", "c030"];

const fn mlx5(
    device: &'static str,
    board: &'static str,
    link_layer: &'static str,
    rate: &'static str,
) -> Card {
    let class = if matches!(link_layer.as_bytes(), b"Ethernet") { "0200" } else { "0207" };
    Card { board: Some(board), ..Card::new("mlx5_core", ["15b3", device, class], link_layer, rate) }
}

const NDR: Card = mlx5("1021", "MT_0000000838", "InfiniBand", "400 Gb/sec (4X NDR)");
const NDR200: Card = Card { rate: "200 Gb/sec (2X NDR)", ..NDR };
const HDR: Card = mlx5("101b", "MT_0000000223", "InfiniBand", "200 Gb/sec (4X HDR)");
const STORAGE: Card = mlx5("1021", "MT_0000000937", "InfiniBand", "400 Gb/sec (4X NDR)");
const NVSWITCH: Card = mlx5("1021", "MT_0000001121", "InfiniBand", "100 Gb/sec (2X HDR)");
const BLUEFIELD: Card = mlx5("a2dc", "MT_0000000884", "Ethernet", "200 Gb/sec (2X NDR)");
const SPARK: Card = mlx5("1021", "NVD0000000087", "Ethernet", "200 Gb/sec (2X NDR)");

/// A kind of host that must pass every check, although something about it looks like a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// Eight compute ports, two storage ports of the same rate, and a bonded BlueField. Even and
    /// odd hosts number their devices differently.
    DgxH100,
    /// Eight compute ports, and four that only manage the host's NVSwitches.
    HgxB200,
    /// Eight 200 Gb/s adapters, two behind each Gen4 x16 uplink.
    AzureNdv4,
    /// A virtual function and a whole card, behind emulated bridges with made-up links.
    KvmGuest,
    /// One 200 Gb/s wire, reached through two Gen5 x4 slots.
    SocketDirect,
    /// Two 200 Gb/s links as one port. The second PCI function has no RDMA device.
    Bond,
    /// Eight NDR200 ports, which are healthy at two lanes.
    SplitPorts,
    /// Omni-Path with libfabric, and without libpsm2.
    OmniPathOpx,
    /// Intel MPI's `FI_PROVIDER_PATH`, in which one folder is missing.
    IntelMpi,
}

impl Machine {
    pub const ALL: [Self; 9] = [
        Self::DgxH100,
        Self::HgxB200,
        Self::AzureNdv4,
        Self::KvmGuest,
        Self::SocketDirect,
        Self::Bond,
        Self::SplitPorts,
        Self::OmniPathOpx,
        Self::IntelMpi,
    ];

    /// The healthy host `node<number>`.
    pub fn build(self, number: u8) -> MockHost {
        let host = MockHost::bare(number);
        host.write("proc/uptime", "172800.00 0.00");
        let compute = self.compute_devices(number);
        let each = |host: MockHost, card: &Card, slot: &dyn Fn(u8) -> Slot| {
            (0..).zip(&compute).fold(host, |host, (n, name)| host.with_in(name, card, &slot(n)))
        };
        match self {
            Self::DgxH100 => {
                let mut host = each(host, &NDR, &|n| direct(n, 0, GEN5));
                let others = (0..10).map(mlx5_name).filter(|name| !compute.contains(name));
                for (n, name) in (8..).zip(others) {
                    host = host.with_in(&name, &STORAGE, &direct(n, 0, GEN5));
                }
                with_bond(host, 10)
            }
            Self::HgxB200 => {
                let host = each(host, &NDR, &|n| direct(n, 0, GEN5));
                (0..4).fold(host, |host, n| {
                    host.with_in(&mlx5_name(n), &NVSWITCH, &direct(8, n, (8.0, 2)))
                })
            }
            Self::AzureNdv4 => each(host, &HDR, &behind_shared_switch),
            Self::KvmGuest => {
                let host = each(host, &NDR, &behind_qemu);
                host.device("device/physfn", "");
                for name in &compute {
                    host.device_named(name, "device/numa_node", -1);
                }
                host
            }
            Self::SocketDirect => {
                let host = each(host, &SPARK, &|n| direct(n, 0, (32.0, 4)));
                for name in &compute {
                    host.device_named(
                        name,
                        "sys_image_guid",
                        format!("4cbb:4703:0000:{number:04x}"),
                    );
                }
                host
            }
            Self::Bond => with_bond(host, 0),
            Self::SplitPorts => each(host, &NDR200, &|n| direct(n, 0, GEN5)),
            Self::OmniPathOpx => {
                host.remove("usr/lib64/libpsm2.so.2");
                host.with("hfi1_0", &Card::OMNI_PATH)
            }
            Self::IntelMpi => {
                host.write("opt/intel/mpi/libfabric/lib/prov/libverbs-fi.so", "");
                host.with("mlx5_0", &Card::INFINIBAND)
            }
        }
    }

    /// The devices on the compute fabric.
    pub fn compute_devices(self, number: u8) -> Vec<String> {
        match self {
            Self::DgxH100 if number.is_multiple_of(2) => (2..10).map(mlx5_name).collect(),
            Self::DgxH100 => [1, 3, 4, 5, 6, 7, 8, 9].map(mlx5_name).into(),
            Self::HgxB200 => (4..12).map(mlx5_name).collect(),
            Self::AzureNdv4 | Self::SplitPorts => (0..8).map(mlx5_name).collect(),
            Self::KvmGuest | Self::SocketDirect => (0..2).map(mlx5_name).collect(),
            Self::Bond => vec!["mlx5_bond_0".into()],
            Self::OmniPathOpx => vec!["hfi1_0".into()],
            Self::IntelMpi => vec![mlx5_name(0)],
        }
    }

    /// The environment variables of its users.
    pub fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::IntelMpi => {
                &[("FI_PROVIDER_PATH", "/opt/intel/mpi/libfabric/lib/prov:/usr/lib64/libfabric")]
            }
            _ => &[],
        }
    }

    /// Breaks one part of a host that [`Machine::build`] made. Returns the device that it is in.
    pub fn plant_fault(self, host: &MockHost) -> String {
        let name = self.compute_devices(host.number).pop().expect("a compute device");
        let put = |file, line| host.device_named(&name, file, line);
        match self {
            Self::DgxH100 => put("ports/1/rate", "200 Gb/sec (2X NDR)"),
            Self::HgxB200 | Self::OmniPathOpx => {
                put("ports/1/state", "1: DOWN");
                put("ports/1/phys_state", "2: Polling")
            }
            Self::AzureNdv4 | Self::KvmGuest => put("device/current_link_width", "8"),
            Self::SocketDirect => put("device/current_link_width", "2"),
            Self::Bond => host.write("sys/class/net/member1/operstate", "down"),
            Self::SplitPorts => put("ports/1/rate", "100 Gb/sec (1X NDR)"),
            Self::IntelMpi => put("ports/1/counters/link_downed", "40"),
        };
        name
    }
}

fn mlx5_name(number: u8) -> String {
    format!("mlx5_{number}")
}

fn address(bus: u8, function: u8) -> String {
    format!("0000:{bus:02x}:00.{function}")
}

/// A function of the card in the nth slot, which has a root port of its own.
fn direct(n: u8, function: u8, link: (f32, u8)) -> Slot {
    let bridges = vec![(address(0x10 + 2 * n, 0), ROOT_PORT, link)];
    Slot { address: address(0x11 + 2 * n, function), link: Some(link), bridges }
}

fn behind_shared_switch(n: u8) -> Slot {
    let bus = 0x10 + n / 2 * 8;
    let bridges = vec![
        (address(bus, 0), ROOT_PORT, GEN4),
        (address(bus + 1, 0), SWITCH, GEN4),
        (address(bus + 2, n % 2), SWITCH, GEN4),
    ];
    Slot { address: address(bus + 3 + n % 2, 0), link: Some(GEN4), bridges }
}

/// First a virtual function behind QEMU's switch, then a card behind its root port.
fn behind_qemu(n: u8) -> Slot {
    let root = (address(0, n), ["1b36", "000c"], if n == 0 { (2.5, 1) } else { (16.0, 16) });
    let switch =
        [(1, "8232"), (2, "8233")].map(|(bus, id)| (address(bus, 0), ["104c", id], (2.5, 1)));
    let bridges = [root].into_iter().chain(switch.into_iter().filter(|_| n == 0)).collect();
    Slot { address: address(3 + n, 0), link: (n > 0).then_some(GEN5), bridges }
}

/// Adds `mlx5_bond_0` in the nth slot. Its bond has the interfaces `member0` and `member1`.
fn with_bond(host: MockHost, n: u8) -> MockHost {
    let bond = format!("sys/class/net/eth{}", host.devices.len());
    let host = host.with_in("mlx5_bond_0", &BLUEFIELD, &direct(n, 0, GEN5));
    host.add_function(&direct(n, 1, GEN5), &BLUEFIELD);
    host.write(&format!("{bond}/bonding/slaves"), "member0 member1")
        .write(&format!("{bond}/bonding/mode"), "802.3ad 4");
    for member in 0..2 {
        let (folder, function) = (format!("sys/class/net/member{member}"), direct(n, member, GEN5));
        host.write(&format!("{folder}/speed"), 200_000)
            .write(&format!("{folder}/operstate"), "up")
            .write(&format!("{folder}/carrier_down_count"), 1)
            .link(
                &format!("{folder}/device"),
                &format!("sys/bus/pci/devices/{}", function.address),
            );
    }
    host
}
