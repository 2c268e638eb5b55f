//! The families of RDMA hardware, and the drivers that serve them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A family of RDMA hardware.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// InfiniBand, other than TrueScale.
    InfiniBand,
    /// RDMA over Converged Ethernet.
    Roce,
    /// RDMA over TCP; connections need rdma_cm.
    Iwarp,
    /// Intel or Cornelis Omni-Path.
    OmniPath,
    /// QLogic or Intel TrueScale InfiniBand.
    TrueScale,
    /// AWS Elastic Fabric Adapter, which has no RC.
    Efa,
    /// HPE Slingshot, which has no verbs.
    Slingshot,
    /// Something that this version does not know.
    #[default]
    Unknown,
}

impl Kind {
    /// Whether a subnet manager brings ports up and gives them LIDs.
    pub fn has_subnet_manager(self) -> bool {
        matches!(self, Self::InfiniBand | Self::OmniPath | Self::TrueScale)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
            Self::OmniPath => "Omni-Path",
            Self::TrueScale => "TrueScale",
            Self::Efa => "EFA",
            Self::Slingshot => "Slingshot",
            Self::Unknown => "RDMA",
        })
    }
}

/// A kernel driver, and what goes with it.
pub(crate) struct Driver {
    /// The names that it binds PCI functions under; the first is the usual one.
    pub names: &'static [&'static str],
    /// The module that registers the RDMA device.
    pub module: &'static str,
    /// What the kernel calls its devices, before udev renames them.
    pub device_prefix: &'static str,
    /// The libibverbs providers that can drive it.
    pub providers: &'static [&'static str],
    /// Set where the driver alone decides the family.
    pub kind: Option<Kind>,
}

const fn driver(
    names: &'static [&'static str],
    module: &'static str,
    device_prefix: &'static str,
    providers: &'static [&'static str],
    kind: Option<Kind>,
) -> Driver {
    Driver { names, module, device_prefix, providers, kind }
}

static DRIVERS: [Driver; 13] = [
    driver(&["mlx5_core"], "mlx5_ib", "mlx5_", &["mlx5"], None),
    driver(&["mlx4_core"], "mlx4_ib", "mlx4_", &["mlx4"], None),
    driver(&["hfi1"], "hfi1", "hfi1_", &["hfi1verbs"], Some(Kind::OmniPath)),
    driver(&["ib_qib"], "ib_qib", "qib", &["ipathverbs"], Some(Kind::TrueScale)),
    driver(&["efa"], "efa", "efa_", &["efa"], Some(Kind::Efa)),
    driver(&["cxi_ss1", "cxi_core"], "cxi_user", "cxi", &[], Some(Kind::Slingshot)),
    driver(&["bnxt_en"], "bnxt_re", "bnxt_re", &["bnxt_re"], None),
    driver(&["ice", "i40e"], "irdma", "irdma", &["irdma", "i40iw"], None),
    driver(&["cxgb4"], "iw_cxgb4", "cxgb4_", &["cxgb4"], Some(Kind::Iwarp)),
    driver(&["qede"], "qedr", "qedr", &["qedr"], None),
    driver(&["hns3"], "hns_roce_hw_v2", "hns_", &["hns"], None),
    driver(&["rdma_rxe"], "rdma_rxe", "rxe", &["rxe"], Some(Kind::Roce)),
    driver(&["siw"], "siw", "siw", &["siw"], Some(Kind::Iwarp)),
];

impl Driver {
    pub fn named(name: &str) -> Option<&'static Self> {
        DRIVERS.iter().find(|driver| driver.names.contains(&name))
    }

    /// A last resort for trees copied without their links, since udev renames devices.
    pub fn guessed_from(device: &str) -> Option<&'static Self> {
        DRIVERS.iter().find(|driver| device.starts_with(driver.device_prefix))
    }
}

/// The family and usual driver of a PCI function that is made for RDMA.
///
/// Ethernet cards on which RDMA is a rarely used option count only once they show an RDMA device.
pub(crate) fn of_pci(vendor: u32, device: u32, class: u32) -> Option<(Kind, Option<&'static str>)> {
    // ConnectX-4 and later, and BlueField.
    let is_mlx5 = matches!(device, 0x1011..0x1100 | 0xa2d2..=0xa2df);
    let mellanox = if is_mlx5 { "mlx5_core" } else { "mlx4_core" };
    Some(match (vendor, device, class >> 8) {
        (0x8086, 0x24f0 | 0x24f1, _) | (0x434e, _, 0x0208) => (Kind::OmniPath, Some("hfi1")),
        (0x1077, 0x7220 | 0x7322, _) | (0x1fc1, 0x0010, _) => (Kind::TrueScale, Some("ib_qib")),
        (0x1d0f, 0xefa0..=0xefaf, _) => (Kind::Efa, Some("efa")),
        (0x17db, 0x0501, _) | (0x1590, 0x0371, _) => (Kind::Slingshot, Some("cxi_ss1")),
        (0x15b3, _, 0x0200) => (Kind::Roce, Some(mellanox)),
        (0x15b3, _, 0x0207 | 0x0280 | 0x0c06) => (Kind::InfiniBand, Some(mellanox)),
        (_, _, 0x0207 | 0x0c06) => (Kind::InfiniBand, None),
        _ => return None,
    })
}
