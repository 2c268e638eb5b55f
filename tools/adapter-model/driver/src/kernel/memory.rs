//! Protection domains, memory regions and address handles.

use std::ptr;

use fabbench_model_spec::{Kind, Rule};
use fabbench_sys::verbs::ibv_access_flags as Access;
use rustix::mm::{MsyncFlags, msync};
use rustix::process::{Resource, getrlimit};

use super::Context;
use super::abi::{AddressReply, CreateAddress, RegisterMemory};
use crate::adapter::{Owner, adapter, release};
use crate::dma::Span;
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

fn check_region(Span { address, length }: Span, access: u32) -> Result<(), Errno> {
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
    if process().host.honours_memlock && over_limit() {
        return Err(Errno(libc::ENOMEM));
    }
    let relaxed_ordering = has(Access::IBV_ACCESS_RELAXED_ORDERING);
    record(Kind::Registered { relaxed_ordering, remote_write }, length);
    if remote_write || has(Access::IBV_ACCESS_REMOTE_READ) {
        record(Kind::Exposed, length);
    }
    Ok(())
}

/// Gives the handle, the local key and the remote key.
pub fn register(asked: &RegisterMemory) -> Result<[u32; 3], Errno> {
    let (memory, access) =
        (Span { address: asked.start, length: asked.length }, asked.access_flags);
    check_region(memory, access)?;
    let id =
        Shared::create(Region { domain: asked.pd_handle, memory, iova: asked.hca_va, access }, 0)?
            .id;
    adapter().adopt(id, Owner::NoEvents, vec![asked.pd_handle]);
    Ok([id, id, id | REMOTE_KEY_BIT])
}

pub fn deregister(id: u32) -> Result<(), Errno> {
    let _locked = release(id, "a memory region")?;
    Shared::<Region>::find(id).inspect(|region| region.retire());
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
