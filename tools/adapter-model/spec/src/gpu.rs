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
    /// The rate at which adapters read its memory, and write it. Unlimited if `None`.
    pub bytes_per_second: Option<u64>,
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            rdma: true,
            dma_buf: true,
            memory_bytes: 16 << 30,
            bar1_bytes: 32 << 30,
            bytes_per_second: None,
        }
    }
}

impl Gpu {
    /// The PCI address of a host's nth GPU.
    pub fn pci_address(place: usize) -> String {
        format!("0000:{:02x}:00.0", 0x1c + 8 * place)
    }
}
