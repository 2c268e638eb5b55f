//! The way between each port and its GPU: what it should carry, and what it did.
//!
//! Links are tested with host memory first. So a GPU needs only one partner, and what is slow with
//! GPU memory alone is the GPU's path, not the link.

mod limits;

use fabbench_inventory::{Distance, Inventory};
use serde::{Deserialize, Serialize};

pub(crate) use self::limits::Limits;
use crate::Reading;
use crate::line_rate::pcie_gbps;

/// The GPU that a port is tested with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuPath {
    /// The GPU's PCI address.
    pub gpu: String,
    /// What lies between the two.
    pub distance: Distance,
    /// The payload that the PCIe links between them allow one way, in Gb/s.
    pub pcie_gbps: Option<f64>,
    /// What the host shows that may slow it.
    pub obstacles: Vec<String>,
    /// Why the host cannot use the GPU at all.
    pub unusable: Option<String>,
}

impl GpuPath {
    /// From the GPU at a PCI address to an RDMA device.
    pub fn read(inventory: &Inventory, gpu: &str, device: &str) -> Self {
        let obstacles = inventory.gpu_obstacles(gpu, device).into_iter();
        Self {
            gpu: gpu.to_owned(),
            distance: inventory.gpu_distance(gpu, device),
            pcie_gbps: inventory
                .gpu_route(gpu, device)
                .and_then(|route| route.narrowest)
                .map(pcie_gbps),
            obstacles: obstacles.map(|fault| fault.message).collect(),
            unusable: None,
        }
    }

    /// Whether the data stays below PCIe switches, so that the links alone set its rate.
    pub(crate) fn is_direct(&self) -> bool {
        self.distance <= Distance::Pxb
    }
}

/// One direction of a GPU's path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuEnd {
    /// The host.
    pub host: usize,
    /// The rail of the port.
    pub rail: usize,
    /// Whether the data leaves the GPU.
    pub sends: bool,
}

/// How the test of a [`GpuEnd`] came out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuResult {
    /// The measurement that decided it.
    pub reading: Reading,
    /// The least bandwidth that would pass, and the rule behind it.
    pub limit: Option<(f64, String)>,
    /// The same link with host memory, if the GPU was in doubt.
    pub with_host_memory: Option<Reading>,
    /// The judgement.
    pub outcome: GpuOutcome,
}

/// What is to blame for a [`GpuResult`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuOutcome {
    /// Nothing.
    Passed,
    /// This GPU's path.
    Failed,
    /// This GPU's path or its partner's: each works with host memory at the other end.
    FailedTogether,
    /// The link, which hides how the GPU's path would do.
    HiddenByLink,
}
