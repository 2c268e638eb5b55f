use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Gpu;

/// The adapters that one process sees.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    /// Names the host in events and in its made-up `/proc`.
    pub name: String,
    /// One device per rail.
    pub devices: Vec<Device>,
    /// The GPUs that the stand-in CUDA driver shows. With none, there is no such driver.
    pub gpus: Vec<Gpu>,
    /// Whether a peer-memory module is loaded, so that `ibv_reg_mr` takes a GPU's addresses.
    pub peer_memory: bool,
    /// If not, messages only take the link's time. That is cheap enough to time tools on, but nothing
    /// that is posted is checked, and no fault strikes it.
    pub moves_data: bool,
    /// Refuses a region larger than the process's memlock limit, even to root.
    pub honours_memlock: bool,
    /// The made-up file tree whose port state and counters the model keeps current.
    pub root: Option<PathBuf>,
}

/// One adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    /// The name in the device list.
    pub name: String,
    /// The firmware version.
    pub firmware: String,
    /// The ports, of which the first is number 1.
    pub ports: Vec<Port>,
    /// Whether fetch-and-add and compare-and-swap exist.
    pub atomics: bool,
    /// The largest entry in a send queue, which limits inline data. A multiple of 64, up to 1024.
    pub max_request_bytes: u16,
    /// The longest message.
    pub max_message: u32,
    /// Whether a write's last byte lands last. If not, it lands first.
    pub writes_in_order: bool,
    /// Whether its driver imports dma-bufs.
    pub dma_buf: bool,
}

/// One port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Port {
    /// Unique in the fabric. Adding the host to a fabric assigns it.
    pub id: u32,
    /// The port reaches only the ports whose network has the same name and link layer.
    pub network: String,
    /// InfiniBand or RoCE.
    pub link_layer: LinkLayer,
    /// The InfiniBand address. Adding the host to a fabric assigns it, from 1 in each network.
    pub lid: u16,
    /// The GID table, in which `None` is an empty slot. If it has no slots, adding the host to a
    /// fabric gives it a usual table.
    pub gids: Vec<Option<Gid>>,
    /// How far the link has come up.
    pub link: Link,
    /// The active MTU in bytes: 256, 512, 1024, 2048 or 4096.
    pub mtu: u32,
    /// The partition key table. Zero is an empty slot.
    pub pkeys: Vec<u16>,
    /// Whether every packet needs a global routing header, even on InfiniBand.
    pub grh_required: bool,
    /// The reported width: 1, 2, 4, 8 or 12.
    pub lanes: u8,
    /// The reported speed of a lane.
    pub speed: Speed,
    /// The rate that the port really carries each way, with 30 bytes of headers a packet. Unlimited if `None`.
    pub bytes_per_second: Option<u64>,
    /// How long a packet takes each way. Between two ports, the longer of their delays holds.
    pub delay: Duration,
    /// What goes wrong with the work that this process posts on this port.
    pub faults: Vec<Fault>,
}

/// What a port's cable carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// InfiniBand.
    Infiniband,
    /// RoCE.
    Ethernet,
}

/// One of a port's global addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// An IPv4 address is mapped into IPv6.
    pub address: Ipv6Addr,
    /// Packets from this GID reach only a GID of the same type.
    pub kind: GidType,
}

/// The protocol that a [`Gid`] is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GidType {
    /// InfiniBand.
    Infiniband,
    /// RoCE in Ethernet frames.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

/// How far a link has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// Carries traffic.
    Active,
    /// Cabled, but stuck in INIT with no LID.
    NoSubnetManager,
    /// No cable.
    Down,
}

/// An InfiniBand lane speed. The values are those of `ibv_port_attr.active_speed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Speed {
    /// 2.5 Gb/s.
    Sdr = 1,
    /// 5 Gb/s.
    Ddr = 2,
    /// 10 Gb/s.
    Qdr = 4,
    /// 14 Gb/s.
    Fdr = 16,
    /// 25 Gb/s.
    Edr = 32,
    /// 50 Gb/s.
    Hdr = 64,
    /// 100 Gb/s.
    Ndr = 128,
}

/// A state that `ibv_modify_qp` leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// INIT.
    Init,
    /// RTR.
    ReadyToReceive,
    /// RTS.
    ReadyToSend,
}

/// Something that goes wrong through no fault of the program. Counts are of the send-queue requests
/// that one process has posted on one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// `ibv_modify_qp` into this state gives `EINVAL`.
    RefuseTransition(Stage),
    /// Every request after the first `after` is lost, so RC runs out of retries.
    RetryExceeded { after: u64 },
    /// The port goes down, for every process, after `after` requests.
    PortDown { after: u64 },
    /// Every request is lost once the fabric's folder holds [`CUT_FILE`](crate::CUT_FILE).
    LostOnceCut,
    /// Every request longer than `bytes` is lost.
    FailAbove { bytes: u64 },
    /// Every `every`th request is lost, if it is a datagram.
    LoseDatagrams { every: u64 },
    /// Every `every`th send, write or read has its middle byte inverted, if at least `min_bytes` long.
    FlipByte { every: u64, min_bytes: u64 },
    /// Requests complete at both ends, but no payload moves.
    DropData,
    /// The `symbol_error` counter grows by one with the first request and every `every`th after it.
    SymbolErrors { every: u64 },
    /// The data counters show this share of what the port carried.
    Miscount { percent: u64 },
}

impl Default for Host {
    fn default() -> Self {
        Self {
            name: "model".into(),
            devices: vec![Device::default()],
            gpus: Vec::new(),
            peer_memory: false,
            moves_data: true,
            honours_memlock: false,
            root: None,
        }
    }
}

impl Default for Device {
    fn default() -> Self {
        Self {
            name: "model0".into(),
            firmware: "1.0.0".into(),
            ports: vec![Port::default()],
            atomics: true,
            max_request_bytes: 1024,
            max_message: 1 << 30,
            writes_in_order: false,
            dma_buf: true,
        }
    }
}

impl Default for Port {
    fn default() -> Self {
        Self {
            id: 0,
            network: String::new(),
            link_layer: LinkLayer::Infiniband,
            lid: 0,
            gids: Vec::new(),
            link: Link::Active,
            mtu: 4096,
            pkeys: vec![0xffff],
            grh_required: false,
            lanes: 4,
            speed: Speed::Edr,
            bytes_per_second: None,
            delay: Duration::ZERO,
            faults: Vec::new(),
        }
    }
}

impl Host {
    /// A healthy host with one single-port device, `model0`.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Replaces the devices with healthy ones named `model0`, `model1` and so on.
    pub fn rails(self, count: usize) -> Self {
        let device = |rail| Device { name: format!("model{rail}"), ..Device::default() };
        Self { devices: (0..count).map(device).collect(), ..self }
    }

    /// Gives each device a healthy GPU.
    pub fn with_gpus(self) -> Self {
        Self { gpus: vec![Gpu::default(); self.devices.len()], ..self }
    }

    /// Changes one GPU.
    pub fn gpu(mut self, place: usize, change: impl FnOnce(&mut Gpu)) -> Self {
        change(&mut self.gpus[place]);
        self
    }

    /// Changes one device.
    pub fn device(mut self, rail: usize, change: impl FnOnce(&mut Device)) -> Self {
        change(&mut self.devices[rail]);
        self
    }

    /// Changes the first port of one device.
    pub fn port(self, rail: usize, change: impl FnOnce(&mut Port)) -> Self {
        self.device(rail, |device| change(&mut device.ports[0]))
    }

    /// Adds a fault to every port.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.ports_mut().for_each(|port| port.faults.push(fault));
        self
    }

    /// Makes every port a RoCE port.
    pub fn roce(mut self) -> Self {
        self.ports_mut().for_each(|port| port.link_layer = LinkLayer::Ethernet);
        self
    }

    /// Makes every port report and carry 100, 200, 400 or 800 Gb/s, with this delay each way.
    pub fn timed(mut self, gigabits: u64, delay: Duration) -> Self {
        let (lanes, speed) = match gigabits {
            100 => (4, Speed::Edr),
            200 => (4, Speed::Hdr),
            400 => (4, Speed::Ndr),
            800 => (8, Speed::Ndr),
            _ => panic!("no port reports {gigabits} Gb/s"),
        };
        for port in self.ports_mut() {
            (port.lanes, port.speed, port.delay) = (lanes, speed, delay);
            port.bytes_per_second = Some(gigabits * 125_000_000);
        }
        self
    }

    /// Clears [`Host::moves_data`].
    pub fn without_data(self) -> Self {
        Self { moves_data: false, ..self }
    }

    /// Every port of every device.
    pub fn ports_mut(&mut self) -> impl Iterator<Item = &mut Port> {
        self.devices.iter_mut().flat_map(|device| &mut device.ports)
    }

    /// A device's sysfs folder under [`Host::root`].
    pub fn sysfs(&self, device: &Device) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join("sys/class/infiniband").join(&device.name))
    }
}

impl Device {
    /// The port with this number, counting from 1.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    /// The node GUID, which is that of the first port.
    pub fn guid(&self) -> u64 {
        self.ports.first().map_or(0, Port::guid)
    }
}

impl Port {
    /// The port GUID: a locally administered one, made from the id.
    pub fn guid(&self) -> u64 {
        0x0200_00fb_0000_0000 | u64::from(self.id)
    }

    /// Whether every packet needs a global routing header.
    pub fn needs_grh(&self) -> bool {
        self.grh_required || self.link_layer == LinkLayer::Ethernet
    }
}

impl Link {
    /// The text of the port's `state` and `phys_state` files.
    pub fn sysfs_states(self) -> [(&'static str, &'static str); 2] {
        let (state, physical) = match self {
            Self::Active => ("4: ACTIVE", "5: LinkUp"),
            Self::NoSubnetManager => ("2: INIT", "5: LinkUp"),
            Self::Down => ("1: DOWN", "2: Polling"),
        };
        [("state", state), ("phys_state", physical)]
    }
}
