//! A stand-in for `libcuda.so.1`, with the GPUs of a host of the adapter model. It runs no kernels.
//!
//! Its device addresses fault on any access by the CPU, so the real libmlx5 crashes on an inline send
//! or a payload inside a completion. Each exported function takes what NVIDIA's header says it takes,
//! and that is the reason for every `unsafe` block here.
#![allow(non_snake_case)]

mod driver;
mod memory;
mod stream;

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::os::fd::IntoRawFd;
use std::{ptr, slice};

use driver::{CURRENT, Outcome, current, device, memory, visible};
use fabbench_sys::cuda::*;
use memory::Write;
use stream::{Event, Stream};

/// Stores a result where the caller asked for it.
fn give<T>(out: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's pointer is null, or has room for the result.
    unsafe { out.as_mut() }.map(|out| *out = value).ok_or(CUDA_ERROR_INVALID_VALUE)
}

fn give_text(out: *mut c_char, room: c_int, text: &str) -> Outcome {
    let kept = text.bytes().take(usize::try_from(room - 1).or(Err(CUDA_ERROR_INVALID_VALUE))?);
    (0..).zip(kept.chain([0])).try_for_each(|(at, byte)| give(out.wrapping_add(at), byte as c_char))
}

fn require(holds: bool) -> Outcome {
    if holds { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
}

/// The stream or event behind a handle.
fn object<'a, T>(handle: *mut c_void) -> Outcome<&'a T> {
    current()?;
    // SAFETY: the caller's handle is null, or one that it was given and has not destroyed.
    unsafe { handle.cast::<T>().as_ref() }.ok_or(CUDA_ERROR_INVALID_VALUE)
}

fn destroy<T>(handle: *mut c_void) -> Outcome {
    // SAFETY: as above, and the handle came from a box.
    object::<T>(handle).map(|_| drop(unsafe { Box::from_raw(handle.cast::<T>()) }))
}

fn time_of(event: CUevent) -> Outcome<std::time::Instant> {
    object::<Event>(event)?.time().ok_or(CUDA_ERROR_NOT_READY)
}

fn error_name(status: CUresult) -> Option<&'static CStr> {
    Some(match status {
        CUDA_ERROR_INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        CUDA_ERROR_OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        CUDA_ERROR_NOT_INITIALIZED => c"CUDA_ERROR_NOT_INITIALIZED",
        CUDA_ERROR_NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        CUDA_ERROR_INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        CUDA_ERROR_INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        CUDA_ERROR_NOT_SUPPORTED => c"CUDA_ERROR_NOT_SUPPORTED",
        _ => return None,
    })
}

fabbench_model_spec::export! {
    Cuda {};

    fn cuInit(flags: c_uint) {
        require(flags == 0).and_then(|()| driver::initialise())
    }

    fn cuGetErrorName(status: CUresult, out: *mut *const c_char) {
        give(out, error_name(status).map_or(ptr::null(), CStr::as_ptr))?;
        require(error_name(status).is_some())
    }

    fn cuDriverGetVersion(out: *mut c_int) {
        give(out, 12_080)
    }

    fn cuDeviceGetCount(out: *mut c_int) {
        give(out, visible()?.len() as c_int)
    }

    fn cuDeviceGet(out: *mut CUdevice, ordinal: c_int) {
        device(ordinal).and_then(|_| give(out, ordinal))
    }

    fn cuDeviceGetName(out: *mut c_char, room: c_int, gpu: CUdevice) {
        device(gpu).and_then(|_| give_text(out, room, "Model GPU"))
    }

    fn cuDeviceGetPCIBusId(out: *mut c_char, room: c_int, gpu: CUdevice) {
        give_text(out, room, &fabbench_model_spec::Gpu::pci_address(device(gpu)?.0).to_uppercase())
    }

    fn cuDeviceGetAttribute(out: *mut c_int, attribute: c_uint, gpu: CUdevice) {
        let (_, gpu) = device(gpu)?;
        let value = match attribute {
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS => gpu.rdma,
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => gpu.rdma && gpu.dma_buf,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        give(out, value.into())
    }

    fn cuDeviceTotalMem_v2(out: *mut usize, gpu: CUdevice) {
        give(out, device(gpu)?.1.memory_bytes as usize)
    }

    fn cuDevicePrimaryCtxRetain(out: *mut CUcontext, gpu: CUdevice) {
        device(gpu).and_then(|_| give(out, ptr::without_provenance_mut(gpu as usize + 1)))
    }

    fn cuCtxSetCurrent(context: CUcontext) {
        let gpu = context.addr().checked_sub(1).map(|gpu| gpu as CUdevice);
        gpu.map(device).transpose().or(Err(CUDA_ERROR_INVALID_CONTEXT))?;
        CURRENT.set(gpu);
        Ok(())
    }

    fn cuCtxSynchronize() {
        memory().synchronise()
    }

    fn cuMemAlloc_v2(out: *mut CUdeviceptr, len: usize) {
        give(out, memory().allocate(len as u64)?)
    }

    fn cuMemFree_v2(address: CUdeviceptr) {
        memory().free(address)
    }

    fn cuMemsetD8_v2(address: CUdeviceptr, byte: c_uchar, len: usize) {
        memory().start(address, len as u64, Write::Fill(byte, len as u64))
    }

    fn cuMemcpyHtoD_v2(address: CUdeviceptr, from: *const c_void, len: usize) {
        // SAFETY: the caller has `len` bytes there.
        let bytes = unsafe { slice::from_raw_parts(from.cast(), len) }.to_vec();
        memory().start(address, len as u64, Write::Bytes(bytes))
    }

    fn cuMemcpyDtoH_v2(into: *mut c_void, address: CUdeviceptr, len: usize) {
        let mut memory = memory();
        memory.synchronise()?;
        // SAFETY: the caller has room for `len` bytes there.
        let into = unsafe { slice::from_raw_parts_mut(into.cast(), len) };
        memory.find(address, len as u64).map(|allocation| allocation.read(address, into))
    }

    fn cuStreamCreate(out: *mut CUstream, flags: c_uint) {
        current()?;
        require(flags <= CU_STREAM_NON_BLOCKING)?;
        give(out, Box::into_raw(Box::new(Stream::new())).cast())
    }

    fn cuStreamDestroy_v2(stream: CUstream) {
        destroy::<Stream>(stream)
    }

    fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void) {
        let (function, data) = (function.ok_or(CUDA_ERROR_INVALID_VALUE)?, data as usize);
        // SAFETY: the caller keeps its data for the function.
        object::<Stream>(stream)?.push(Box::new(move || unsafe { function(data as *mut c_void) }));
        Ok(())
    }

    fn cuEventCreate(out: *mut CUevent, flags: c_uint) {
        current()?;
        require(flags == 0).and_then(|()| give(out, Box::into_raw(Box::<Event>::default()).cast()))
    }

    fn cuEventRecord(event: CUevent, stream: CUstream) {
        object::<Event>(event)?.record(object(stream)?);
        Ok(())
    }

    fn cuEventQuery(event: CUevent) {
        // The stream's thread may need this CPU.
        time_of(event).map(drop).inspect_err(|_| std::thread::yield_now())
    }

    fn cuEventElapsedTime(out: *mut f32, start: CUevent, end: CUevent) {
        give(out, time_of(end)?.duration_since(time_of(start)?).as_secs_f32() * 1e3)
    }

    fn cuEventDestroy_v2(event: CUevent) {
        destroy::<Event>(event)
    }

    fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint) {
        current()?;
        require(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX)?;
        require(scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)
    }

    fn cuMemGetHandleForAddressRange(
        out: *mut c_void,
        address: CUdeviceptr,
        len: usize,
        kind: c_uint,
        flags: c_ulonglong
    ) {
        if !current()?.1.dma_buf {
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        let whole_pages = (address as usize | len).is_multiple_of(rustix::param::page_size());
        require(whole_pages && len > 0 && kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0)?;
        let file = fabbench_gpu_pages(address, len as u64);
        require(file >= 0).and_then(|()| give(out.cast(), file))
    }
}

/// What the peer-memory module gets from the GPU's kernel driver: a new descriptor for the pages, or
/// -1 if they are not a GPU's.
#[unsafe(no_mangle)]
extern "C" fn fabbench_gpu_pages(address: u64, len: u64) -> c_int {
    let file = memory().find(address, len).ok().and_then(|allocation| allocation.export(address));
    file.map_or(-1, IntoRawFd::into_raw_fd)
}

/// For the stand-in NCCL: the place in its host of the calling thread's GPU, or -1, and its context.
#[unsafe(no_mangle)]
extern "C" fn fabbench_current_gpu(context: *mut CUcontext) -> isize {
    let handle = CURRENT.get().map_or(0, |gpu| gpu as usize + 1);
    let given = give(context, ptr::without_provenance_mut(handle));
    given.and_then(|()| current()).map_or(-1, |(place, _)| *place as isize)
}
