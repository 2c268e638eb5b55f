//! Protection domains, and the memory regions and address handles made in them.

use super::handle::{Handle, invalid, unsupported};
use super::request::Span;
use super::{Device, Path, gpu};
use crate::gpu::{Gpu, GpuRegistration};
use crate::memory::{Extent, MAX_PORTS, Owned, Registration};
use crate::{Buffer, Error, ErrorKind, Exposed, GpuBuffer, Lent, Result};
use fabbench_sys::verbs::{ibv_access_flags as Flags, *};
use rustix::process::{Resource, getrlimit};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, io};

/// The bytes of this process's live regions. Each counts in full against the limit, even where
/// they overlap.
static LOCKED: AtomicUsize = AtomicUsize::new(0);

/// How memory is registered.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryOptions {
    /// Lets the adapter fault pages in as it needs them, in place of locking them.
    pub on_demand_paging: bool,
    /// Lets PCIe reorder the adapter's writes. A device that cannot do so accepts it silently.
    pub relaxed_ordering: bool,
}

/// The scope in which queue pairs and memory may be used together. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain {
    pub(super) device: Device,
    handle: Rc<Handle<ibv_pd>>,
    /// Memory for the requests of empty messages to name, and its key.
    spare: Rc<(Lent, u32)>,
    /// The place of its port among the rank's.
    pub(super) place: usize,
    /// The GPU whose memory it takes, and how.
    gpu: Option<(Gpu, GpuRegistration)>,
}

/// Two cache lines: one that is sent from, and one that is received into.
const SPARE_BYTES: usize = 128;

impl ProtectionDomain {
    /// Allocates a domain.
    pub fn new(device: &Device) -> Result<Self> {
        Self::for_port(device, 0)
    }

    pub(super) fn for_port(device: &Device, place: usize) -> Result<Self> {
        let verbs = device.verbs();
        // SAFETY: the context is open, and the domain keeps it so.
        let handle = unsafe {
            Handle::new((verbs.ibv_alloc_pd)(device.raw()), verbs.ibv_dealloc_pd, device.clone())
        };
        let handle = Rc::new(handle.map_err(|error| refused(device, "ibv_alloc_pd", error))?);
        let mut spare = Buffer::new(SPARE_BYTES)?;
        let owner = Owner { device, handle: &handle, place, gpu: None };
        let key = Region::attach(owner, spare.owned(), MemoryOptions::default())?;
        Ok(Self {
            device: device.clone(),
            handle,
            spare: Rc::new((spare.lend(), key)),
            place,
            gpu: None,
        })
    }

    /// Allocates a domain that also takes the memory of `gpu`, which a registration proves.
    ///
    /// Without a `way`, it tries dma-buf and then peer memory. The domain's queue pairs send nothing
    /// inline and take no payload inside a completion, since the CPU would copy those.
    pub fn for_gpu(device: &Device, gpu: &Gpu, way: Option<GpuRegistration>) -> Result<Self> {
        Self::new(device)?.with_gpu(gpu, way)
    }

    /// The domain must have no queue pair yet.
    pub(super) fn with_gpu(self, gpu: &Gpu, way: Option<GpuRegistration>) -> Result<Self> {
        gpu::check_support(&self.device, gpu)?;
        let (trial, mut tried) = (GpuBuffer::new(gpu, 1)?.lend(), Vec::new());
        let ways = [GpuRegistration::DmaBuf, GpuRegistration::PeerMemory];
        for way in ways.into_iter().filter(|&one| way.is_none_or(|way| way == one)) {
            let domain = Self { gpu: Some((gpu.clone(), way)), ..self.clone() };
            let access = domain.remote_access() | Flags::IBV_ACCESS_LOCAL_WRITE;
            // SAFETY: the region goes before the buffer does, and nobody learns its keys.
            match unsafe { Region::on_gpu(domain.owner(), (gpu, way), trial.extent(), access) } {
                Ok(_) => return Ok(domain),
                Err(error) => tried.push((way, error)),
            }
        }
        Err(gpu::failure(&self.device, gpu, &tried))
    }

    /// The GPU whose memory the domain takes, and how it registers that.
    pub fn gpu(&self) -> Option<&(Gpu, GpuRegistration)> {
        self.gpu.as_ref()
    }

    /// Which of a buffer's keys is this domain's. Those for a GPU's memory lie apart, so that no queue
    /// pair that sends inline finds one.
    pub(super) fn key_place(&self) -> usize {
        self.place + if self.gpu.is_some() { MAX_PORTS } else { 0 }
    }

    fn owner(&self) -> Owner<'_> {
        Owner {
            device: &self.device,
            handle: &self.handle,
            place: self.key_place(),
            gpu: self.gpu.as_ref(),
        }
    }

    /// Makes `buffer` fit for posting on this domain's queue pairs, for as long as it lives.
    ///
    /// A buffer has one key, so the adapter refuses it on any domain that registered it earlier.
    /// On iWARP, the first read into it opens it to remote writes: read only from trusted peers.
    pub fn register(&self, buffer: &mut Buffer, options: MemoryOptions) -> Result<()> {
        Region::attach(self.owner(), buffer.owned(), options).map(drop)
    }

    /// The same for the memory of the domain's GPU.
    pub fn register_gpu(&self, buffer: &mut GpuBuffer, options: MemoryOptions) -> Result<()> {
        Region::attach(self.owner(), buffer.owned(), options).map(drop)
    }

    /// Opens `buffer` to the peers of this domain's queue pairs.
    pub fn expose(&self, mut buffer: Buffer, options: MemoryOptions) -> Result<Exposed> {
        self.open_to_peers(None, buffer.owned(), options)
    }

    /// The same for the memory of the domain's GPU.
    pub fn expose_gpu(&self, mut buffer: GpuBuffer, options: MemoryOptions) -> Result<Exposed> {
        self.open_to_peers(None, buffer.owned(), options)
    }

    /// With a `second` domain, the high half of the remote key is that one's. The caller must then
    /// drop the buffer.
    pub(super) fn open_to_peers(
        &self,
        second: Option<&Self>,
        buffer: Owned,
        options: MemoryOptions,
    ) -> Result<Exposed> {
        // SAFETY: `Exposed` releases the regions before it gives up the buffer.
        let region = |domain: &Self| unsafe {
            Region::new(domain.owner(), buffer.extent(), domain.remote_access(), options)
        };
        let (low, high) = (region(self)?, second.map(region).transpose()?);
        let key = u64::from(high.as_ref().map_or(0, Region::remote_key)) << u32::BITS
            | u64::from(low.remote_key());
        Ok(match high {
            Some(high) => Exposed::new(buffer, Box::new([low, high]), key),
            None => Exposed::new(buffer, Box::new(low), key),
        })
    }

    /// All that the device lets a peer do.
    pub(super) fn remote_access(&self) -> Flags {
        let plain = Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_REMOTE_READ;
        if self.device.has_atomics() { plain | Flags::IBV_ACCESS_REMOTE_ATOMIC } else { plain }
    }

    /// The key under which `buffer` takes the response to a read on iWARP, which is a remote write.
    ///
    /// The first call for a buffer registers it a second time. The key goes only to the peer's adapter.
    #[inline(never)]
    pub(super) fn read_target_key(&self, buffer: &Lent) -> Result<u32> {
        if let Some(key) = buffer.keys().verbs_read_target[self.key_place()].get() {
            return Ok(key);
        }
        let (memory, access) = (buffer.extent(), Flags::IBV_ACCESS_REMOTE_WRITE);
        // SAFETY: the buffer releases the region before it is unmapped.
        let region =
            unsafe { Region::new(self.owner(), memory, access, MemoryOptions::default()) }?;
        let key = region.local_key();
        buffer.attach(Box::new(region));
        buffer.keys().verbs_read_target[self.key_place()].set(Some(key));
        Ok(key)
    }

    /// The buffer that holds the two bytes below.
    pub(super) fn spare(&self) -> &Lent {
        &self.spare.0
    }

    /// A registered byte that is never a target.
    pub(super) fn spare_source(&self) -> Span {
        Span::byte(self.spare.0.address(), self.spare.1)
    }

    /// A registered byte that is never read.
    pub(super) fn spare_sink(&self) -> Span {
        Span::byte(self.spare.0.address().wrapping_add(SPARE_BYTES - 1), self.spare.1)
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.handle.raw()
    }
}

/// What a region needs of its domain.
#[derive(Clone, Copy)]
struct Owner<'a> {
    device: &'a Device,
    handle: &'a Rc<Handle<ibv_pd>>,
    place: usize,
    gpu: Option<&'a (Gpu, GpuRegistration)>,
}

/// A memory region. It belongs to its buffer, so that neither can go before the other.
struct Region {
    handle: Handle<ibv_mr>,
    locked: usize,
}

impl Region {
    /// # Safety
    /// The memory must stay mapped until the region is released, and allow this access.
    unsafe fn new(
        owner: Owner,
        memory: Extent,
        access: Flags,
        options: MemoryOptions,
    ) -> Result<Self> {
        let Owner { device, handle: domain, .. } = owner;
        let verbs = device.verbs();
        let mut access = access | Flags::IBV_ACCESS_LOCAL_WRITE;
        if let Some(gpu) = memory.gpu {
            let Some(&(_, way)) = owner.gpu.filter(|(own, _)| own.info() == gpu.info()) else {
                let cause = format!("{} was not set up for GPU {}", device.name(), gpu.info());
                return Err(invalid(cause).advise("Name that GPU in the transport's settings"));
            };
            if options.relaxed_ordering && verbs.ibv_reg_mr_iova2.is_some() {
                access |= Flags::IBV_ACCESS_RELAXED_ORDERING;
            }
            // SAFETY: the caller's promise.
            let region = unsafe { Self::on_gpu(owner, (gpu, way), memory, access) };
            return region.map_err(|error| gpu::failure(device, gpu, &[(way, error)]));
        }
        if options.on_demand_paging {
            access |= Flags::IBV_ACCESS_ON_DEMAND;
        }
        // Adapters refuse an empty region, and an empty buffer is never read or written.
        let (start, len) = (memory.start.cast(), memory.len.max(1));
        // SAFETY: the caller's promise.
        let handle = unsafe {
            let raw = if options.relaxed_ordering {
                let register = verbs
                    .ibv_reg_mr_iova2
                    .ok_or_else(|| unsupported("relaxed ordering needs rdma-core 28 or later"))?;
                access |= Flags::IBV_ACCESS_RELAXED_ORDERING;
                register(domain.raw(), start, len, start as u64, access.0)
            } else {
                (verbs.ibv_reg_mr)(domain.raw(), start, len, access.0 as i32)
            };
            Handle::new(raw, verbs.ibv_dereg_mr, Rc::clone(domain))
        };
        let locked = if options.on_demand_paging {
            0
        } else {
            len.next_multiple_of(rustix::param::page_size())
        };
        let handle = handle.map_err(|error| {
            let action = format_args!("ibv_reg_mr of {len} bytes with access {:#x}", access.0);
            short_of_memory(device, action, error, locked)
        })?;
        LOCKED.fetch_add(locked, Ordering::Relaxed);
        Ok(Self { handle, locked })
    }

    /// # Safety
    /// As for [`Region::new`], and the memory must be that GPU's.
    unsafe fn on_gpu(
        Owner { device, handle: domain, .. }: Owner,
        gpu: (&Gpu, GpuRegistration),
        Extent { start, len, .. }: Extent,
        access: Flags,
    ) -> Result<Self> {
        // SAFETY: the caller's promise. A GPU buffer's extent is whole pages.
        let handle = unsafe {
            let raw = gpu::register((device, domain.raw()), gpu, (start as u64, len), access)?;
            Handle::new(raw, device.verbs().ibv_dereg_mr, Rc::clone(domain))
        };
        Ok(Self {
            handle: handle.map_err(|error| refused(device, "ibv_reg_mr", error))?,
            locked: 0,
        })
    }

    /// Ties a new region to `buffer`, for local access, and returns its key.
    fn attach(owner: Owner, buffer: Owned, options: MemoryOptions) -> Result<u32> {
        // SAFETY: the buffer releases the region before it is unmapped.
        let region = unsafe { Self::new(owner, buffer.extent(), Flags(0), options) }?;
        let (key, place) = (region.local_key(), owner.place);
        buffer.attach(Box::new(region), |keys| {
            (keys.verbs[place], keys.verbs_read_target[place]) = (Some(key), None.into());
        });
        Ok(key)
    }

    fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.handle.raw()).lkey }
    }

    fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.handle.raw()).rkey }
    }
}

impl Registration for [Region; 2] {
    fn release(self: Box<Self>) -> Result<()> {
        let [first, second] = (*self).map(|region| Box::new(region).release());
        first.and(second)
    }
}

impl Registration for Region {
    fn release(self: Box<Self>) -> Result<()> {
        self.handle
            .close()
            .map_err(|error| Error::os(ErrorKind::Transfer, "ibv_dereg_mr", error))?;
        LOCKED.fetch_sub(self.locked, Ordering::Relaxed);
        Ok(())
    }
}

/// The way to a port, for datagrams.
pub struct AddressHandle(pub(super) Handle<ibv_ah>, pub(super) *mut ibv_pd);

impl AddressHandle {
    /// Resolves `path`.
    pub fn new(domain: &ProtectionDomain, path: &Path) -> Result<Self> {
        let verbs = domain.device.verbs();
        // SAFETY: the domain is live, and the handle keeps it so.
        let handle = unsafe {
            let raw = (verbs.ibv_create_ah)(domain.raw(), &mut path.address_vector());
            Handle::new(raw, verbs.ibv_destroy_ah, domain.clone())
        };
        handle.map(|handle| Self(handle, domain.raw())).map_err(|error| {
            let action = format_args!("ibv_create_ah on {} ({path})", domain.device.name());
            Error::os(ErrorKind::Connect, action, error)
                .advise("On RoCE, check that the peer's address answers a ping from this interface")
        })
    }
}

/// The failure of a verb that makes an object. Queues take locked memory too.
#[cold]
pub(super) fn refused(device: &Device, action: impl fmt::Display, error: io::Error) -> Error {
    short_of_memory(device, action, error, 0)
}

#[cold]
fn short_of_memory(
    device: &Device,
    action: impl fmt::Display,
    error: io::Error,
    more: usize,
) -> Error {
    let action = format!("{action} on {}", device.name());
    if !matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN)) {
        let lacking = error.raw_os_error() == Some(libc::EOPNOTSUPP);
        let kind = if lacking { ErrorKind::Unsupported } else { ErrorKind::Unavailable };
        return Error::os(kind, action, error).advise("Look for the driver's messages in `dmesg`");
    }
    let Some(allowed) = getrlimit(Resource::Memlock).current else {
        return Error::os(ErrorKind::Exhausted, action, error)
            .advise("Use smaller messages or queues, or raise the job's memory limit");
    };
    let needed = LOCKED.load(Ordering::Relaxed).saturating_add(more);
    let action = format!(
        "{action} (this process needs {needed} bytes of locked memory besides its queues, and its \
         memlock limit allows {allowed})"
    );
    Error::os(ErrorKind::Exhausted, action, error).advise(
        "Raise memlock in /etc/security/limits.conf (ssh), with LimitMEMLOCK in slurmd's unit and \
         PropagateResourceLimitsExcept=MEMLOCK (Slurm), or with --ulimit memlock=-1 (containers)",
    )
}
