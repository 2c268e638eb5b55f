//! NVIDIA's GPUs, through the driver API.

use super::{Api, Driver, GpuId, GpuInfo};
use crate::foreign::text;
use crate::{Error, ErrorKind, Result};
use fabbench_sys::cuda::*;
use std::ffi::{c_char, c_int, c_uint};
use std::fmt::Display;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

/// The loaded and initialised driver.
#[derive(Clone, Copy)]
struct Library(&'static Cuda);

/// Calls a function of the driver, and turns its status into a result.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.check(stringify!($function), ($library.0.$function)($($argument),*))
    };
}

mod stream;

pub(crate) use stream::Stream;

impl Library {
    fn load() -> Result<Self> {
        let library = Cuda::load().map(Self).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot load the CUDA driver: {error}"))
                .advise("Install NVIDIA's driver, or start the container with its GPUs")
        })?;
        // SAFETY: the call has no preconditions, and may be repeated.
        unsafe { call!(library, cuInit(0)) }.map(|()| library)
    }

    fn check(self, action: impl Display, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS { Ok(()) } else { Err(self.failure(&action, status)) }
    }

    #[cold]
    fn failure(self, action: &dyn Display, status: CUresult) -> Error {
        let mut name = null();
        // SAFETY: the name is static, or stays null. The toolkit's stub gives none.
        let name = unsafe {
            (self.0.cuGetErrorName)(status, &mut name);
            text(name)
        };
        let (kind, remedy) = meaning(status);
        let cause = format!("{action} failed with CUDA error {status} {name}");
        Error::new(kind, cause.trim_end()).advise(remedy)
    }

    /// `None` if the driver is too old to know it.
    fn attribute(self, device: CUdevice, attribute: c_uint) -> Option<c_uint> {
        let mut value = 0;
        // SAFETY: the value is written through a valid pointer.
        let status = unsafe { (self.0.cuDeviceGetAttribute)(&mut value, attribute, device) };
        (status == CUDA_SUCCESS).then_some(value as c_uint)
    }

    fn device(self, ordinal: u32) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the handle is written through a valid pointer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as c_int)) }.map(|()| device)
    }

    fn describe(self, ordinal: u32) -> Result<GpuInfo> {
        const ROOM: c_int = 255;
        let device = self.device(ordinal)?;
        let [mut name, mut address] = [[0 as c_char; ROOM as usize + 1]; 2];
        let (mut version, mut bytes) = (0, 0);
        // SAFETY: each result has its room, and the texts' last bytes stay zero.
        let (name, address) = unsafe {
            call!(self, cuDriverGetVersion(&mut version))?;
            call!(self, cuDeviceTotalMem_v2(&mut bytes, device))?;
            call!(self, cuDeviceGetName(name.as_mut_ptr(), ROOM, device))?;
            call!(self, cuDeviceGetPCIBusId(address.as_mut_ptr(), ROOM, device))?;
            (text(name.as_ptr()), text(address.as_ptr()))
        };
        let has = |attribute| self.attribute(device, attribute).map(|value| value != 0);
        Ok(GpuInfo {
            id: GpuId { api: Api::Cuda, ordinal },
            name,
            pci_address: address.to_lowercase(),
            memory_bytes: bytes as u64,
            api_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            rdma: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            dma_buf: has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == Some(true)
                && self.0.cuMemGetHandleForAddressRange.is_some(),
        })
    }
}

fn meaning(status: CUresult) -> (ErrorKind, &'static str) {
    let remedy = match status {
        CUDA_ERROR_OUT_OF_MEMORY => {
            let remedy = "Use smaller messages, or end the programs that `nvidia-smi` shows";
            return (ErrorKind::Exhausted, remedy);
        }
        CUDA_ERROR_STUB_LIBRARY => {
            "This libcuda is the toolkit's stub: take its folder out of LD_LIBRARY_PATH"
        }
        CUDA_ERROR_NO_DEVICE => {
            "No GPU is visible: check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the job or \
             container was given GPUs"
        }
        CUDA_ERROR_DEVICE_UNAVAILABLE => {
            "Another process has the GPU in exclusive mode: see `nvidia-smi`"
        }
        CUDA_ERROR_SYSTEM_NOT_READY => {
            "On a host with NVSwitches, start the nvidia-fabricmanager service"
        }
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "libcuda and the kernel's module are of different versions: reboot after an update"
        }
        _ => "Look for the driver's Xid messages in `dmesg`",
    };
    (ErrorKind::Unavailable, remedy)
}

pub(super) fn list() -> Result<Vec<GpuInfo>> {
    let (library, mut count) = (Library::load()?, 0);
    // SAFETY: the count is written through a valid pointer.
    unsafe { call!(library, cuDeviceGetCount(&mut count)) }?;
    if count < 1 {
        return Err(library.failure(&"cuDeviceGetCount", CUDA_ERROR_NO_DEVICE));
    }
    (0..count as u32).map(|ordinal| library.describe(ordinal)).collect()
}

/// A GPU with its primary context, which libraries such as NCCL share.
pub(super) struct Device {
    library: Library,
    context: CUcontext,
    can_flush: bool,
    info: GpuInfo,
}

impl Device {
    pub(super) fn open(info: GpuInfo) -> Result<Self> {
        let library = Library::load()?;
        let (device, mut context) = (library.device(info.id.ordinal)?, null_mut());
        // SAFETY: the context is written through a valid pointer.
        let status = unsafe { (library.0.cuDevicePrimaryCtxRetain)(&mut context, device) };
        library.check(format_args!("cuDevicePrimaryCtxRetain on {info}"), status)?;
        let flushes =
            library.attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        let can_flush = flushes.unwrap_or(0) & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0;
        Ok(Self { library, context, can_flush, info })
    }

    /// Makes this the calling thread's GPU.
    fn enter(&self) -> Result<Library> {
        // SAFETY: the context is never released.
        unsafe { call!(self.library, cuCtxSetCurrent(self.context)) }.map(|()| self.library)
    }

    /// Filling and copying in may return before the bytes are in place, where an adapter reads them.
    fn finish(&self) -> Result<()> {
        // SAFETY: the call has no preconditions.
        unsafe { call!(self.library, cuCtxSynchronize()) }
    }
}

impl Driver for Device {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn make_current(&self) -> Result<()> {
        self.enter().map(drop)
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let (library, mut address) = (self.enter()?, 0);
        // SAFETY: the address is written through a valid pointer.
        let status = unsafe { (library.0.cuMemAlloc_v2)(&mut address, len) };
        library.check(format_args!("cuMemAlloc of {len} bytes on {}", self.info), status)?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise.
        let _ = self.enter().and_then(|library| unsafe { call!(library, cuMemFree_v2(address)) });
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        let library = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(library, cuMemsetD8_v2(address, 0, len)) }?;
        self.finish()
    }

    unsafe fn copy_in(&self, address: u64, from: &[u8]) -> Result<()> {
        let library = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(library, cuMemcpyHtoD_v2(address, from.as_ptr().cast(), from.len())) }?;
        self.finish()
    }

    unsafe fn copy_out(&self, address: u64, into: &mut [u8]) -> Result<()> {
        let library = self.enter()?;
        // Before Hopper, a completion does not prove that the GPU itself sees the adapter's writes.
        if let Some(flush) = library.0.cuFlushGPUDirectRDMAWrites.filter(|_| self.can_flush) {
            let target = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
            // SAFETY: the call takes no pointer.
            let status = unsafe { flush(target, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER) };
            library.check("cuFlushGPUDirectRDMAWrites", status)?;
        }
        // SAFETY: the caller's promise.
        unsafe { call!(library, cuMemcpyDtoH_v2(into.as_mut_ptr().cast(), address, into.len())) }
    }

    fn export(&self, address: u64, len: usize) -> Result<(OwnedFd, u64)> {
        let (library, mut file): (_, c_int) = (self.enter()?, -1);
        let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let status = match library.0.cuMemGetHandleForAddressRange {
            // SAFETY: for this kind of handle, the result is an int.
            Some(export) => unsafe { export((&raw mut file).cast(), address, len, kind, 0) },
            None => CUDA_ERROR_NOT_SUPPORTED,
        };
        library.check("cuMemGetHandleForAddressRange", status)?;
        // SAFETY: the descriptor is new, and the caller's to close.
        Ok((unsafe { OwnedFd::from_raw_fd(file) }, 0))
    }
}
