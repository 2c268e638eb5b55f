//! Protection domains, memory regions and address handles.

use std::ffi::{c_int, c_void};

use fabbench_model_spec::{Kind, Rule};
use fabbench_sys::verbs::{ibv_access_flags as Access, *};
use rustix::mm::{MsyncFlags, msync};
use rustix::process::{Resource, getrlimit};

use super::device::Context;
use super::{Handle, or_null};
use crate::dma::Span;
use crate::region::{REMOTE_KEY_BIT, Region};
use crate::shared::{Shared, next_id};
use crate::transition::check_address;
use crate::world::{Errno, INVALID, UNSUPPORTED, broke, record, require, world};

pub(super) type Domain = Handle<ibv_pd>;
pub(super) type Address = Handle<ibv_ah, ibv_ah_attr>;
type Registration = Handle<ibv_mr, std::sync::Arc<Shared<Region>>>;

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Context) -> *mut Domain {
    or_null(|| {
        let id = next_id()?;
        let c = ibv_pd { context: context.pointer(), handle: id };
        Ok(Handle { c, id, home: context.home, extra: () }.publish(vec![]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(domain: *mut Domain) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(domain, |_, _| ()) }
}

fn check_region(addr: *mut c_void, length: usize, access: u32) -> Result<(), Errno> {
    let has = |rights: Access| access & rights.0 != 0;
    let changed_remotely = has(Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_ATOMIC);
    let consistent = has(Access::IBV_ACCESS_LOCAL_WRITE) || !changed_remotely;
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
    let into_page = addr.addr() % rustix::param::page_size();
    // SAFETY: an asynchronous msync changes nothing; it only fails where nothing is mapped.
    let mapped = unsafe {
        msync(
            addr.wrapping_byte_sub(into_page),
            length.saturating_add(into_page),
            MsyncFlags::ASYNC,
        )
    };
    require!(
        mapped.is_ok(),
        AttributeValue,
        Errno(libc::EFAULT),
        "{length} bytes at {addr:?} are not all mapped"
    );
    let over_limit =
        || getrlimit(Resource::Memlock).current.is_some_and(|most| length as u64 > most);
    if world().host.honours_memlock && over_limit() {
        return Err(Errno(libc::ENOMEM));
    }
    if changed_remotely || has(Access::IBV_ACCESS_REMOTE_READ) {
        record(Kind::Exposed, length);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    domain: &Domain,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut Registration {
    ibv_reg_mr_iova2(domain, addr, length, addr as u64, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    domain: &Domain,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut Registration {
    or_null(|| {
        check_region(addr, length, access)?;
        let memory = Span { address: addr as u64, length: length as u64 };
        let region = Shared::create(Region { domain: domain.id, memory, iova, access }, 0)?;
        let (id, context, pd) = (region.id, domain.c.context, domain.pointer());
        let c =
            ibv_mr { context, pd, addr, length, handle: id, lkey: id, rkey: id | REMOTE_KEY_BIT };
        Ok(Handle { c, id, home: domain.home, extra: region }.publish(vec![domain.id]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(region: *mut Registration) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(region, |_, region| region.extra.retire()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(domain: &Domain, attr: &ibv_ah_attr) -> *mut Address {
    or_null(|| {
        check_address(domain.home.device, attr)?;
        let id = next_id()?;
        let c = ibv_ah { context: domain.c.context, pd: domain.pointer(), handle: id };
        Ok(Handle { c, id, home: domain.home, extra: *attr }.publish(vec![domain.id]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(address: *mut Address) -> c_int {
    let check = |adapter: &mut crate::adapter::Adapter, address: &Address| {
        if adapter.pairs.values().any(|pair| pair.uses_address(address.id)) {
            broke(
                Rule::StillInUse,
                (),
                "an address handle destroyed before its send's completion was polled",
            );
        }
    };
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(address, check) }
}
