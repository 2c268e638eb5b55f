//! Protection domains, memory regions and address handles.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use fabbench_model_spec::{Kind, Rule};
use fabbench_sys::verbs::ibv_access_flags as Access;
use rustix::mm::{MsyncFlags, msync};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Context;
use super::abi::{AddressReply, CreateAddress, RegisterMemory};
use crate::adapter::{Owner, adapter, release};
use crate::dma::Span;
use crate::gpu;
use crate::process::{Errno, INVALID, UNSUPPORTED, broke, process, record, require};
use crate::region::{REMOTE_KEY_BIT, Region};
use crate::request::Destination;
use crate::shared::{Shared, next_id};
use crate::transition::check_address;

pub fn create_domain() -> Result<u32, Errno> {
    let id = next_id()?;
    adapter().adopt(id, Owner::NoEvents, vec![]);
    Ok(id)
}

fn check_access(length: u64, access: u32) -> Result<(), Errno> {
    let has = |rights: Access| access & rights.0 != 0;
    let remote_write = has(Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_ATOMIC);
    let consistent = has(Access::IBV_ACCESS_LOCAL_WRITE) || !remote_write;
    require!(
        consistent,
        AccessRights,
        INVALID,
        "remote write or atomic access without LOCAL_WRITE"
    );
    require!(length > 0, AttributeValue, INVALID, "an empty memory region");
    if has(Access::IBV_ACCESS_ON_DEMAND | Access::IBV_ACCESS_ZERO_BASED) {
        return Err(UNSUPPORTED);
    }
    Ok(())
}

fn check_host_memory(Span { address, length }: Span) -> Result<(), Errno> {
    let into_page = address % rustix::param::page_size() as u64;
    let start = ptr::with_exposed_provenance_mut((address - into_page) as usize);
    // SAFETY: an asynchronous msync changes nothing; it only fails where nothing is mapped.
    let mapped =
        unsafe { msync(start, length.saturating_add(into_page) as usize, MsyncFlags::ASYNC) };
    require!(
        mapped.is_ok(),
        AttributeValue,
        Errno(libc::EFAULT),
        "{length} bytes at {address:#x} are not all mapped"
    );
    let over_limit = || getrlimit(Resource::Memlock).current.is_some_and(|most| length > most);
    let is_exempt =
        || capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    if process().host.honours_memlock && over_limit() && !is_exempt() {
        return Err(Errno(libc::ENOMEM));
    }
    Ok(())
}

/// Gives the handle, the local key and the remote key.
fn create_region(region: Region) -> Result<[u32; 3], Errno> {
    let (has, length) = (|rights: Access| region.access & rights.0 != 0, region.memory.length);
    let remote_write = has(Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_ATOMIC);
    let relaxed_ordering = has(Access::IBV_ACCESS_RELAXED_ORDERING);
    record(Kind::Registered { relaxed_ordering, remote_write }, length);
    if remote_write || has(Access::IBV_ACCESS_REMOTE_READ) {
        record(Kind::Exposed, length);
    }
    let id = Shared::create(region, 0)?.id;
    adapter().adopt(id, Owner::NoEvents, vec![region.domain]);
    Ok([id, id, id | REMOTE_KEY_BIT])
}

pub fn register(asked: &RegisterMemory) -> Result<[u32; 3], Errno> {
    let (memory, access) =
        (Span { address: asked.start, length: asked.length }, asked.access_flags);
    check_access(memory.length, access)?;
    let region =
        Region { domain: asked.pd_handle, memory, iova: asked.hca_va, access, gpu_wire: None };
    match gpu::pages(memory) {
        None => check_host_memory(memory).and_then(|()| create_region(region)),
        Some(file) if process().host.peer_memory => on_gpu(region, file.as_fd(), 0, false),
        Some(_) => Err(Errno(libc::EFAULT)),
    }
}

/// In `region`, the memory's address is its offset in `file`.
pub fn register_dma_buf(region: Region, file: BorrowedFd) -> Result<[u32; 3], Errno> {
    let Span { address: offset, length } = region.memory;
    check_access(length, region.access)?;
    let agree = (offset ^ region.iova).is_multiple_of(rustix::param::page_size() as u64);
    require!(agree, AttributeValue, INVALID, "a dma-buf's offset and iova differ within a page");
    on_gpu(region, file, offset, true)
}

fn on_gpu(region: Region, file: BorrowedFd, offset: u64, dma_buf: bool) -> Result<[u32; 3], Errno> {
    let (memory, wire) = gpu::map(file, offset, region.memory.length)?;
    record(Kind::RegisteredOnGpu { dma_buf }, memory.length);
    create_region(Region { memory, gpu_wire: Some(wire), ..region })
}

pub fn deregister(id: u32) -> Result<(), Errno> {
    let _locked = release(id, "a memory region")?;
    if let Some(region) = Shared::<Region>::find(id) {
        region.retire();
        gpu::unmap(region.get().memory);
    }
    Ok(())
}

/// libmlx5 asks only on RoCE, where it needs the peer's Ethernet address.
pub fn create_address(context: Context, asked: &CreateAddress) -> Result<AddressReply, Errno> {
    check_address(context.device, &asked.address())?;
    let id = next_id()?;
    adapter().adopt(id, Owner::NoEvents, vec![asked.pd_handle]);
    Ok(AddressReply { ah_handle: id, dmac: Destination::mac_for(id), ..Default::default() })
}

pub fn destroy_address(id: u32) -> Result<(), Errno> {
    if release(id, "an address handle")?.0.pairs.values().any(|pair| pair.uses_address(id)) {
        broke(
            Rule::StillInUse,
            (),
            "an address handle destroyed before its send's completion was polled",
        );
    }
    Ok(())
}
