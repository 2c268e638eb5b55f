//! A reliable datagram endpoint with tagged messages.

use super::Config;
use super::choose::{WITH_CUDA, choose, socket_interfaces};
use super::completions::Completions;
use super::info::{Rules, dotted};
use super::objects::{Domain, Object, call};
use super::quirks;
use crate::gpu::Gpu;
use crate::tagged::{MatchedQueue, Message, Peer, Posted, environment};
use crate::{Buffer, Description, Error, ErrorKind, GpuBuffer, Lent, Result};
use fabbench_sys::ofi::*;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Longer than any provider's address.
const ADDRESS_BYTES: usize = 512;
/// Some providers advertise queues far deeper than anything here can use.
const CAPACITY: usize = 4096;

/// Long enough for what is already on its way to arrive.
const DRAIN_TIME: Duration = Duration::from_millis(20);

/// An open endpoint.
pub struct Endpoint {
    // In the order of closing.
    ep: Object<fid_ep>,
    av: Object<fid_av>,
    completions: Completions,
    domain: Rc<Domain>,
    /// The adapter or interface that carries the messages.
    device: String,
    rules: Rules,
    capacity: usize,
    name: Vec<u8>,
    peers: Vec<fi_addr_t>,
    gpu: Option<Gpu>,
}

/// An endpoint's name, which only the same provider can read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    provider: String,
    format: u32,
    name: Vec<u8>,
}

impl Endpoint {
    fn start(&mut self) -> Result<()> {
        let (library, ep) = (self.domain.offer.library(), self.ep.raw());
        self.ep.bind(library, &self.av, 0)?;
        self.ep.bind(library, &self.completions.queue, FI_SEND | FI_RECV)?;
        self.ep.enable(library)?;
        let (mut name, mut len) = (vec![0u8; ADDRESS_BYTES], ADDRESS_BYTES);
        // SAFETY: the endpoint is open, and there is room for `len` bytes.
        let code =
            unsafe { call!((*ep).cm, getname(ep.cast(), name.as_mut_ptr().cast(), &mut len)) };
        name.truncate(len);
        self.name = name;
        library.check("fi_getname", code)
    }

    fn insert(&mut self, address: &Address) -> Result<Peer> {
        let own = &self.domain.offer.provider;
        if (&address.provider, address.format) != (own, self.rules.address_format) {
            let cause = format!(
                "this rank chose provider {own} (address format {}), but a peer chose {} ({})",
                self.rules.address_format, address.provider, address.format
            );
            return Err(Error::new(ErrorKind::Connect, cause).advise(
                "Name one that every host has with --provider, and a network with --device",
            ));
        }
        let (av, mut name, mut peer) = (self.av.raw(), address.name.clone(), FI_ADDR_UNSPEC);
        name.resize(name.len() + ADDRESS_BYTES, 0);
        // SAFETY: the vector is open, and the padding outlasts an address of any format.
        let count = unsafe {
            call!((*av).ops, insert(av, name.as_ptr().cast(), 1, &mut peer, 0, null_mut()))
        };
        let code = if count == 0 { -libc::EHOSTUNREACH } else { count };
        self.domain.offer.library().check("fi_av_insert", code)?;
        self.peers.push(peer);
        Ok(Peer(self.peers.len() - 1))
    }

    /// Closing over `rxm` crashes libfabric 1.17 if one of rxm's own messages, such as a credit,
    /// has arrived unpolled: it posts a new receive on the connection that it has just freed.
    ///
    /// Both steps are within the one call, so no order of closing avoids that. The last thing done
    /// here is a poll, since a peer can send while this rank has given up its CPU.
    fn drain(&mut self) {
        if !self.domain.offer.provider.contains("rxm") || self.peers.is_empty() {
            return;
        }
        let deadline = Instant::now() + DRAIN_TIME;
        let mut is_last = false;
        while !is_last {
            std::thread::yield_now();
            is_last = Instant::now() >= deadline;
            while let Ok(Some(_)) = self.completions.poll() {}
        }
    }

    /// Providers offer `FI_HMEM` also where libfabric was built without CUDA.
    fn try_gpu(&mut self) -> Result<()> {
        let Some(gpu) = self.gpu.clone() else { return Ok(()) };
        self.register_gpu(&mut GpuBuffer::new(&gpu, 1)?).map_err(|error| {
            let (provider, gpu) = (&self.domain.offer.provider, gpu.info());
            let cause = format!(
                "libfabric's {provider} cannot register the memory of GPU {gpu}: {}",
                error.cause()
            );
            Error::new(ErrorKind::Unavailable, cause).advise(WITH_CUDA)
        })
    }

    /// A registered buffer may be on the GPU. Any other must be where the CPU can copy it.
    #[inline]
    fn reach(&self, buffer: &Lent) -> usize {
        if self.needs_registration() { buffer.len() } else { buffer.host_len() }
    }

    fn needs_registration(&self) -> bool {
        self.rules.mr_mode & FI_MR_LOCAL != 0
    }

    /// What the provider needs beside the address of `len` bytes in `buffer`.
    #[inline]
    fn descriptor(&self, buffer: &Lent, len: usize) -> Result<*mut c_void> {
        match buffer.keys().ofi {
            _ if len > self.rules.max_message => Err(self.too_long(len)),
            _ if !self.needs_registration() => Ok(null_mut()),
            Some((domain, descriptor)) if domain == self.domain.identity() => Ok(descriptor),
            _ => Err(Error::new(ErrorKind::InvalidInput, "the buffer is not registered here")),
        }
    }

    #[cold]
    fn too_long(&self, len: usize) -> Error {
        let cause = format!("provider {} cannot carry {len} bytes", self.domain.offer.provider);
        Error::new(ErrorKind::Unsupported, cause)
            .advise(format_args!("Use sizes up to {}", self.rules.max_message))
    }
}

// SAFETY: every report is the library's own, or follows an inject, which has copied the bytes.
unsafe impl MatchedQueue for Endpoint {
    type Config = Config;
    type Address = Address;

    fn discover(
        config: &Config,
        mailbox: &mut dyn crate::Mailbox,
        peers: &[usize],
    ) -> Result<Option<Config>> {
        if config.one_host || config.refuse_sockets {
            return Ok(None);
        }
        // libfabric prefers the interface that claims the highest speed, often a container bridge.
        let found = crate::tcp::find_interface(&socket_interfaces(config)?, mailbox, peers)?;
        Ok(found.map(|name| Config { domain: Some(name), ..config.clone() }))
    }

    fn open(config: &Config, links: usize, _: Duration) -> Result<Self> {
        let gpu = config.gpu.map(Gpu::open).transpose()?;
        let offer = choose(config)?;
        let selection = std::env::var(quirks::OPX_SELECT).ok();
        let device =
            quirks::device(offer.core(), &offer.domain, config.domain.as_deref(), selection)?;
        let domain = Domain::open(offer)?;
        let (library, mut rules, raw) =
            (domain.offer.library(), domain.offer.rules(), domain.object.raw());
        if gpu.is_some() {
            // Only a descriptor tells the provider where a buffer is, and an inject has none.
            (rules.inject_size, rules.mr_mode) = (0, rules.mr_mode | FI_MR_LOCAL);
        }
        let capacity = rules.queue_size.min(CAPACITY).max(links).max(1);
        let completions = Completions::open(&domain, 2 * capacity)?;
        let mut vector =
            fi_av_attr { type_: rules.av_type, count: links + 1, ..Default::default() };
        // SAFETY: the domain is open, and was opened from the same offer.
        let (av, ep) = unsafe {
            let av = Object::open(library, "fi_av_open", |out| {
                call!((*raw).ops, av_open(raw, &mut vector, out, null_mut()))
            })?;
            let ep = Object::open(library, "fi_endpoint", |out| {
                call!((*raw).ops, endpoint(raw, domain.offer.raw(), out, null_mut()))
            })?;
            (av, ep)
        };
        let (name, peers) = Default::default();
        let mut this =
            Self { ep, av, completions, domain, device, rules, capacity, name, peers, gpu };
        this.start().and_then(|()| this.try_gpu()).map(|()| this)
    }

    fn address(&self) -> Address {
        let provider = self.domain.offer.provider.clone();
        Address { provider, format: self.rules.address_format, name: self.name.clone() }
    }

    fn connect(&mut self, addresses: &[Address], _: Duration) -> Result<Vec<Peer>> {
        addresses.iter().map(|address| self.insert(address)).collect()
    }

    fn remove_shm_file(&mut self) {
        let name = CStr::from_bytes_until_nul(&self.name).ok().and_then(|name| name.to_str().ok());
        if let Some(file) = name.and_then(|name| name.strip_prefix("fi_shm://")) {
            let _ = std::fs::remove_file(format!("/dev/shm/{file}"));
        }
    }

    fn describe(&self) -> Description {
        let (offer, rules) = (&self.domain.offer, self.rules);
        let manual = rules.progress == fi_progress::FI_PROGRESS_MANUAL;
        let mut settings = environment::recorded(&["FI_", "PSM2_", "PSM3_"]);
        let chosen = [
            ("libfabric", offer.library().version()),
            ("libfabric_api", dotted(offer.library().api_version())),
            ("provider", offer.provider.clone()),
            ("provider_version", dotted(rules.provider_version)),
            ("inline", rules.inject_size.to_string()),
            ("progress", if manual { "manual" } else { "auto" }.into()),
            ("mode", format!("{:#x}", rules.mode)),
            ("mr_mode", format!("{:#x}", rules.mr_mode)),
        ];
        settings.extend(chosen.map(|(name, value)| (name.into(), value)));
        let sockets = format!("libfabric's {} provider uses sockets, not RDMA.", offer.core());
        let (firmware, mtu) = offer.adapter();
        let mut description = Description {
            device: Some(format!("{}/{}", offer.core(), self.device)),
            firmware,
            line_rate: offer.line_rate(),
            mtu,
            max_message: rules.max_message,
            settings,
            notes: offer.uses_sockets().then_some(sockets).into_iter().collect(),
            ..Description::default()
        };
        self.gpu.iter().for_each(|gpu| gpu.describe(&"FI_HMEM", &mut description));
        description
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        if self.needs_registration() {
            self.domain.register(buffer.owned(), &self.ep)
        } else {
            Ok(())
        }
    }

    fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    fn register_gpu(&mut self, buffer: &mut GpuBuffer) -> Result<()> {
        self.gpu.as_ref().ok_or_else(crate::transport::no_gpu_memory)?;
        self.domain.register(buffer.owned(), &self.ep)
    }

    fn check_message(&self, buffer: &Lent, len: usize) -> Result<()> {
        self.descriptor(buffer, len).map(drop)
    }

    #[inline(always)]
    fn send(&mut self, to: Peer, message: Message<'_>) -> Result<Posted> {
        let (ep, peer, tag) = (self.ep.raw(), self.peers[to.0], message.tag.into());
        let (bytes, len) =
            (message.address_within(self.reach(message.buffer))?.cast(), message.len);
        let descriptor = self.descriptor(message.buffer, len)?;
        if len <= self.rules.inject_size {
            // SAFETY: the bytes are in bounds, and are not read after the call.
            let code = unsafe { call!((*ep).tagged, inject(ep, bytes, len, peer, tag)) };
            return self.completions.outcome("fi_tinject", code, Posted::Complete);
        }
        // SAFETY: the bytes are in bounds, and held until the post completes or the endpoint closes.
        self.completions.start("fi_tsend", &message, false, |context| unsafe {
            call!((*ep).tagged, send(ep, bytes, len, descriptor, peer, tag, context))
        })
    }

    #[inline(always)]
    fn recv(&mut self, message: Message<'_>) -> Result<Posted> {
        let (ep, tag) = (self.ep.raw(), message.tag.into());
        let (bytes, len) =
            (message.address_within(self.reach(message.buffer))?.cast(), message.len);
        let descriptor = self.descriptor(message.buffer, len)?;
        // SAFETY: the bytes are in bounds, and held until the post completes or the endpoint closes.
        self.completions.start("fi_trecv", &message, true, |context| unsafe {
            call!((*ep).tagged, recv(ep, bytes, len, descriptor, FI_ADDR_UNSPEC, tag, 0, context))
        })
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<u64>> {
        self.completions.poll()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.drain();
        // SAFETY: only the drops of the fields follow. Closing discards whatever is pending.
        if !unsafe { self.ep.close() } {
            self.completions.leak();
        }
    }
}
