//! GPUs, as owners of memory that adapters reach directly.
//!
//! A vendor's driver is loaded when it is first asked for. To add a vendor, implement `Driver` in a
//! file beside `cuda`, and name it in [`Api`].

mod cuda;

pub(crate) use cuda::Stream;

use crate::{Description, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::os::fd::OwnedFd;
use std::rc::Rc;

/// The driver through which a GPU is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Api {
    /// NVIDIA's.
    Cuda,
}

/// Names a GPU to its driver. Variables such as `CUDA_VISIBLE_DEVICES` change the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GpuId {
    /// Its driver.
    pub api: Api,
    /// Its number there, from 0.
    pub ordinal: u32,
}

/// What the driver says of a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// How to open it.
    pub id: GpuId,
    /// The product's name.
    pub name: String,
    /// Its PCI address, as sysfs spells it.
    pub pci_address: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The newest version of the API that the driver has.
    pub api_version: String,
    /// Whether adapters can reach its memory. An old driver does not say.
    pub rdma: Option<bool>,
    /// Whether the driver can export its memory as a dma-buf.
    pub dma_buf: bool,
}

/// How an adapter gets at a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuRegistration {
    /// The GPU's driver exports the memory as a file, which the adapter's driver imports.
    DmaBuf,
    /// A kernel module lets `ibv_reg_mr` take the GPU's addresses.
    PeerMemory,
}

/// One GPU, opened through its vendor's driver. Each call has finished its work when it returns.
pub(crate) trait Driver {
    fn info(&self) -> &GpuInfo;

    /// Makes it the calling thread's GPU, for other libraries.
    fn make_current(&self) -> Result<()>;

    fn allocate(&self, len: usize) -> Result<u64>;

    /// # Safety
    /// `address` must come from `allocate`, and not be used again.
    unsafe fn free(&self, address: u64);

    /// # Safety
    /// Here and below, the range must lie in an allocation that no other reference covers.
    unsafe fn zero(&self, address: u64, len: usize) -> Result<()>;

    /// # Safety
    /// As for `zero`.
    unsafe fn copy_in(&self, address: u64, from: &[u8]) -> Result<()>;

    /// Sees all that adapters have reported as written.
    ///
    /// # Safety
    /// As for `zero`.
    unsafe fn copy_out(&self, address: u64, into: &mut [u8]) -> Result<()>;

    /// A dma-buf of whole pages, and the offset in it of `address`.
    fn export(&self, address: u64, len: usize) -> Result<(OwnedFd, u64)>;
}

/// An open GPU. Clones share it. Its memory comes as a [`GpuBuffer`](crate::GpuBuffer).
#[derive(Clone)]
pub struct Gpu(pub(crate) Rc<dyn Driver>);

impl Api {
    /// Loads the driver, and lists the GPUs that this process may use. There is at least one.
    pub fn list(self) -> Result<Vec<GpuInfo>> {
        match self {
            Self::Cuda => cuda::list(),
        }
    }
}

impl Gpu {
    /// Opens a GPU. Its context lasts as long as the process, since making one can take seconds.
    pub fn open(id: GpuId) -> Result<Self> {
        let all = id.api.list()?;
        let info = id.find_in(&all)?.clone();
        Ok(Self(match id.api {
            Api::Cuda => Rc::new(cuda::Device::open(info)?),
        }))
    }

    /// What the driver says of it.
    pub fn info(&self) -> &GpuInfo {
        self.0.info()
    }

    /// Adds to a transport's description that it reaches this GPU, and in what `way`.
    pub(crate) fn describe(&self, way: &dyn fmt::Display, description: &mut Description) {
        self.record(description);
        description.settings.insert("gpu_registration".into(), way.to_string());
        description.notes.push(format!("Buffers on GPU {} are registered by {way}.", self.info()));
    }

    /// Adds only which GPU it is.
    pub(crate) fn record(&self, description: &mut Description) {
        let GpuInfo { id, name, pci_address, api_version, .. } = self.info();
        let settings = [
            ("gpu", id.to_string()),
            ("gpu_name", name.clone()),
            ("gpu_pci_address", pci_address.clone()),
            ("gpu_api_version", api_version.clone()),
        ];
        description.settings.extend(settings.map(|(name, value)| (name.into(), value)));
    }
}

impl GpuId {
    /// This GPU, in a list from [`Api::list`].
    pub fn find_in(self, all: &[GpuInfo]) -> Result<&GpuInfo> {
        all.iter().find(|gpu| gpu.id == self).ok_or_else(|| {
            let known = crate::error::listed(all.iter().map(|gpu| gpu.id));
            Error::new(ErrorKind::InvalidInput, format_args!("there is no GPU {self}"))
                .advise(format_args!("Choose one of: {known}"))
        })
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "cuda",
        })
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.api, self.ordinal)
    }
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, PCI {})", self.id, self.name, self.pci_address)
    }
}

impl fmt::Display for GpuRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DmaBuf => "dma-buf",
            Self::PeerMemory => "peer-memory",
        })
    }
}
