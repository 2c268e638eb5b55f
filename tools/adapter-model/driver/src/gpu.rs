//! A GPU's memory as the adapter sees it: a second mapping of the stand-in CUDA driver's file.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use fabbench_model_spec::GPU_FILE_PREFIX;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::dma::Span;
use crate::port::add_wire;
use crate::process::{Errno, INVALID, NO_ROOM, process};

/// Set in the ids of GPUs' wires, and in no port's.
const GPU_WIRE: u32 = 1 << 31;

/// This process's windows, by their addresses.
static WINDOWS: Mutex<BTreeMap<u64, Window>> = Mutex::new(BTreeMap::new());

struct Window {
    gpu: usize,
    mapping: Span,
}

fn windows() -> MutexGuard<'static, BTreeMap<u64, Window>> {
    WINDOWS.lock().expect("a panic in the model aborts")
}

/// The pages behind `memory`, if it is a GPU's.
pub fn pages(memory: Span) -> Option<OwnedFd> {
    if process().host.gpus.is_empty() {
        return None;
    }
    // SAFETY: the library is the stand-in, if it has this function, which gives a new descriptor.
    unsafe {
        let library = fabbench_sys::open("libcuda.so.1").ok()?;
        let pages: unsafe extern "C" fn(u64, u64) -> c_int =
            *library.get("fabbench_gpu_pages").ok()?;
        let file = pages(memory.address, memory.length);
        (file >= 0).then(|| OwnedFd::from_raw_fd(file))
    }
}

/// Maps `length` bytes from `offset` in an exported file. Gives them, and the id of the GPU's wire.
pub fn map(file: BorrowedFd, offset: u64, length: u64) -> Result<(Span, u32), Errno> {
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let name = path.to_string_lossy();
    let number = name.split_once(GPU_FILE_PREFIX).and_then(|(_, rest)| rest.split(' ').next());
    let place: usize = number.and_then(|number| number.parse().ok()).ok_or(INVALID)?;
    let (host, mut windows) = (&process().host, windows());
    let gpu = &host.gpus[place];
    let own = windows.values().filter(|window| window.gpu == place);
    if !gpu.rdma {
        return Err(Errno(libc::EFAULT));
    } else if own.map(|window| window.mapping.length).sum::<u64>() + length > gpu.bar1_bytes {
        return Err(NO_ROOM);
    }
    let start = rustix::fs::tell(file).map_err(std::io::Error::from)? + offset;
    let into_page = start % rustix::param::page_size() as u64;
    let (access, mapped) = (ProtFlags::READ | ProtFlags::WRITE, length + into_page);
    // SAFETY: the kernel chooses the address.
    let address = unsafe {
        mmap(null_mut(), mapped as usize, access, MapFlags::SHARED, file.as_fd(), start - into_page)
    };
    let mapping = Span { address: address.map_err(std::io::Error::from)? as u64, length: mapped };
    let memory = Span { address: mapping.address + into_page, length };
    windows.insert(memory.address, Window { gpu: place, mapping });
    let wire = GPU_WIRE | (place as u32) << 24 | host.devices[0].ports[0].id;
    add_wire(wire, gpu.bytes_per_second)?;
    Ok((memory, wire))
}

/// Ends what [`map`] gave. Other memory is left alone.
pub fn unmap(memory: Span) {
    if let Some(Window { mapping, .. }) = windows().remove(&memory.address) {
        // SAFETY: the region that used the mapping has been retired.
        let _ = unsafe { munmap(mapping.address as *mut _, mapping.length as usize) };
    }
}
