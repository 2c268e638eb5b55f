//! Registered memory, and the checks on its keys, bounds and access rights.

use fabbench_sys::verbs::*;

use crate::dma::Span;
use crate::process::require;
use crate::shared::{Held, Shared, record};

/// Set in remote keys and clear in local ones, so that one cannot stand in for the other.
pub const REMOTE_KEY_BIT: u32 = 1 << 31;

/// A memory region, under its local key.
#[derive(Clone, Copy)]
pub struct Region {
    pub domain: u32,
    pub memory: Span,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub access: u32,
    /// The wire of the GPU that holds the memory.
    pub gpu_wire: Option<u32>,
}
record!(Region, ());

impl Region {
    fn locate(&self, address: u64, length: u64) -> Option<Span> {
        let offset = address.checked_sub(self.iova)?;
        (offset.checked_add(length)? <= self.memory.length)
            .then(|| Span { address: self.memory.address + offset, length })
    }
}

/// The wire of the GPU behind a local or remote key.
pub fn gpu_wire(key: u32) -> Option<u32> {
    Shared::<Region>::find(key & !REMOTE_KEY_BIT)?.get().gpu_wire
}

/// Memory that passed its checks. Its regions cannot be deregistered while this lives.
#[derive(Default)]
pub struct Checked {
    pub spans: Vec<Span>,
    pub relaxed_ordering: bool,
    held: Vec<Held<Region>>,
}

/// The check failed, and the broken rule has been recorded.
pub struct Refused;

impl Checked {
    /// Checks a scatter list by its local keys.
    pub fn local(list: &[ibv_sge], domain: u32, written: bool) -> Result<Self, Refused> {
        let mut checked = Self::default();
        for &ibv_sge { addr, length, lkey } in list {
            let found = find(lkey, domain);
            let span = found.as_ref().and_then(|(_, region)| region.locate(addr, length.into()));
            require!(
                span.is_some(),
                LocalKey,
                Refused,
                "lkey {lkey:#x} does not cover {length} bytes at {addr:#x}"
            );
            let (held, region) = found.ok_or(Refused)?;
            let writable = region.access & ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 != 0;
            require!(
                writable || !written,
                AccessRights,
                Refused,
                "lkey {lkey:#x} lacks LOCAL_WRITE"
            );
            checked.spans.extend(span);
            checked.held.push(held);
        }
        Ok(checked)
    }

    /// Checks the target of a one-sided operation. An empty one needs no key.
    pub fn remote(rkey: u32, target: Span, domain: u32, right: u32) -> Result<Self, Refused> {
        let Span { address, length } = target;
        if length == 0 {
            return Ok(Self::default());
        }
        let found = find(rkey ^ REMOTE_KEY_BIT, domain);
        require!(
            found.is_some(),
            RemoteKey,
            Refused,
            "rkey {rkey:#x} names no region in the responder's domain"
        );
        let (held, region) = found.ok_or(Refused)?;
        require!(
            region.access & right != 0,
            AccessRights,
            Refused,
            "rkey {rkey:#x} lacks access right {right:#x}"
        );
        let span = region.locate(address, length);
        require!(
            span.is_some(),
            RemoteBounds,
            Refused,
            "rkey {rkey:#x} does not cover {length} bytes at {address:#x}"
        );
        let relaxed_ordering = region.access & ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0 != 0;
        Ok(Self { spans: Vec::from_iter(span), relaxed_ordering, held: vec![held] })
    }
}

fn find(key: u32, domain: u32) -> Option<(Held<Region>, Region)> {
    let held = Shared::<Region>::hold(key)?;
    let region = held.get();
    (region.domain == domain).then_some((held, region))
}
