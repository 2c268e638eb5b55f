//! Registering a GPU's memory with an adapter, and saying why that fails.

use super::Device;
use super::handle::unsupported;
use crate::gpu::{Gpu, GpuRegistration};
use crate::{Error, ErrorKind, Result};
use fabbench_inventory::{default_root, peer_memory_module};
use fabbench_sys::mlx5::*;
use fabbench_sys::verbs::*;
use std::io;
use std::os::fd::AsRawFd;

/// Registers a range of `gpu`'s memory, under its own addresses. The result is never null.
///
/// # Safety
/// The domain must be `device`'s, and the range must be whole pages of one allocation.
pub(super) unsafe fn register(
    (device, domain): (&Device, *mut ibv_pd),
    (gpu, way): (&Gpu, GpuRegistration),
    (address, len): (u64, usize),
    access: ibv_access_flags,
) -> Result<*mut ibv_mr> {
    let (verbs, mut file) = (device.verbs(), None);
    let raw = match way {
        GpuRegistration::DmaBuf => {
            if !gpu.info().dma_buf {
                return Err(unavailable("the GPU's driver has no dma-buf")
                    .advise("install NVIDIA's open kernel modules, 515 or later"));
            }
            let register = verbs.ibv_reg_dmabuf_mr.ok_or_else(|| {
                unavailable("libibverbs has no dma-buf").advise("install rdma-core 34 or later")
            })?;
            let (file, offset) = file.insert(gpu.0.export(address, len)?);
            // SAFETY: the caller's promise. The region keeps its own reference to the file.
            unsafe { register(domain, *offset, len, address, file.as_raw_fd(), access.0 as i32) }
        }
        // SAFETY: the caller's promise.
        GpuRegistration::PeerMemory => unsafe {
            match verbs.ibv_reg_mr_iova2 {
                Some(register) => register(domain, address as *mut _, len, address, access.0),
                None => (verbs.ibv_reg_mr)(domain, address as *mut _, len, access.0 as i32),
            }
        },
    };
    if raw.is_null() { Err(explain(way, len, io::Error::last_os_error())) } else { Ok(raw) }
}

fn unavailable(cause: &str) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

fn explain(way: GpuRegistration, len: usize, error: io::Error) -> Error {
    use GpuRegistration::{DmaBuf, PeerMemory};
    let verb = if way == DmaBuf { "ibv_reg_dmabuf_mr" } else { "ibv_reg_mr" };
    let (kind, cause, remedy) = match (way, error.raw_os_error().unwrap_or(0)) {
        (PeerMemory, _) if peer_memory_module(&default_root()).is_none() => (
            ErrorKind::Unavailable,
            "no peer-memory module is loaded",
            "run `modprobe nvidia-peermem` as root, which needs the adapter vendor's kernel drivers",
        ),
        (DmaBuf, libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => (
            ErrorKind::Unavailable,
            "the adapter's driver has no dma-buf",
            "use Linux 5.12 or later, with a driver that imports dma-bufs",
        ),
        (_, libc::ENOMEM | libc::ENOSPC) => (
            ErrorKind::Exhausted,
            "the GPU has too little BAR1 space free",
            "use smaller messages, or see `nvidia-smi -q -d MEMORY` and turn on resizable BAR",
        ),
        _ => (
            ErrorKind::Unavailable,
            "the kernel refused",
            "look for the drivers' messages in `dmesg`",
        ),
    };
    Error::os(kind, format_args!("{cause}: {verb} of {len} bytes"), error).advise(remedy)
}

/// One error for all the ways that were tried.
pub(super) fn failure(device: &Device, gpu: &Gpu, tried: &[(GpuRegistration, Error)]) -> Error {
    // A way that ran out of room works otherwise, so the other way does not matter.
    let full = tried.iter().position(|(_, error)| error.kind() == ErrorKind::Exhausted);
    let tried = full.map_or(tried, |index| &tried[index..=index]);
    let causes = tried.iter().map(|(way, error)| format!("By {way}, {}", error.cause()));
    let remedies = Vec::from_iter(tried.iter().filter_map(|(_, error)| error.remedy()));
    let cause = format!(
        "{} cannot register the memory of GPU {}. {}",
        device.name(),
        gpu.info(),
        Vec::from_iter(causes).join(". ")
    );
    Error::new(if full.is_some() { ErrorKind::Exhausted } else { ErrorKind::Unavailable }, cause)
        .advise(format_args!("To mend this, {}", remedies.join("; or ")))
}

/// Refuses a GPU whose driver says that no adapter can reach it, and an adapter that needs the CPU to.
pub(super) fn check_support(device: &Device, gpu: &Gpu) -> Result<()> {
    if device.always_scatters() {
        let cause = format!(
            "the library of {} copies payloads with the CPU, which cannot reach a GPU",
            device.name()
        );
        return Err(unavailable(&cause).advise("Measure host memory instead"));
    }
    if gpu.info().rdma == Some(false) {
        return Err(unavailable(&format!("GPU {} does not support GPUDirect RDMA", gpu.info()))
            .advise("That needs a data-centre or workstation GPU. Measure host memory instead"));
    }
    Ok(())
}

/// Makes queue pairs on ConnectX that never deliver a payload inside a completion, from where libmlx5
/// would copy it with the CPU.
#[derive(Clone, Copy)]
pub(super) struct WithoutScatter(&'static Mlx5);

impl WithoutScatter {
    /// `None` for the adapters of other providers.
    pub(super) fn of(device: &Device) -> Result<Option<Self>> {
        if device.provider() != super::provider::Provider::Mellanox {
            return Ok(None);
        }
        let library = Mlx5::load().map_err(|error| {
            unsupported(format_args!("GPU memory on {} needs libmlx5: {error}", device.name()))
                .advise("Install rdma-core 21 or later")
        })?;
        // SAFETY: the context is open.
        let is_mlx5 = unsafe { (library.mlx5dv_is_supported)((*device.raw()).device) };
        Ok(is_mlx5.then_some(Self(library)))
    }

    /// # Safety
    /// As for `ibv_create_qp_ex`.
    pub(super) unsafe fn create(
        self,
        device: &Device,
        wanted: &mut ibv_qp_init_attr_ex,
    ) -> *mut ibv_qp {
        let mut own = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            create_flags: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        unsafe { (self.0.mlx5dv_create_qp)(device.raw(), wanted, &mut own) }
    }
}
