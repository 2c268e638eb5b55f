use serde::{Deserialize, Serialize};

/// Starts the name of each memfd that holds a GPU's memory. The GPU's place in its host follows.
pub const GPU_FILE_PREFIX: &str = "fabbench-gpu-";

/// One GPU of the stand-in CUDA driver. The nth shares a PCIe switch with the host's nth device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    /// Whether adapters can reach its memory at all.
    pub rdma: bool,
    /// Whether its driver exports dma-bufs.
    pub dma_buf: bool,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The most that one process can have registered.
    pub bar1_bytes: u64,
    /// The rate at which adapters read its memory, and write it, and at which NCCL sends it.
    /// Unlimited if `None`.
    pub bytes_per_second: Option<u64>,
    /// What goes wrong with its rank of the stand-in NCCL.
    pub nccl_fault: Option<NcclFault>,
}

/// A fault of one rank in the stand-in NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NcclFault {
    /// Its calls never return, after this many have.
    Hangs { after: u64 },
    /// The last byte of whatever it receives is inverted.
    FlipsByte,
    /// Its collectives fail, as when a link breaks.
    RemoteError,
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            rdma: true,
            dma_buf: true,
            memory_bytes: 16 << 30,
            bar1_bytes: 32 << 30,
            bytes_per_second: None,
            nccl_fault: None,
        }
    }
}

impl Gpu {
    /// The PCI address of a host's nth GPU.
    pub fn pci_address(place: usize) -> String {
        format!("0000:{:02x}:00.0", 0x1c + 8 * place)
    }
}
