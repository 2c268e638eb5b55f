//! A PSM2 endpoint, with its connections and its matched queue.

use super::{Config, Devices, Library, hardware, shared_memory_prefix};
use crate::tagged::{MatchedQueue, Message, Peer, Posted, Slots, environment};
use crate::{Buffer, Description, Error, ErrorKind, Lent, Result};
use fabbench_inventory::{Device, Inventory};
use fabbench_sys::psm2::*;
use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::time::Duration;

/// Up to this many bytes, the blocking send never waits for a receive, and needs no request.
const COPIED_BYTES: usize = 64;
/// The library sets no limit on requests. This one bounds the lists that it searches.
const CAPACITY: usize = 4096;
/// Long enough for live peers to acknowledge, and the least that the library accepts.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// An open endpoint. Dropping it takes a second or two if a peer has died.
pub struct Endpoint {
    library: Library,
    ep: psm2_ep_t,
    mq: psm2_mq_t,
    id: psm2_epid_t,
    peers: Vec<psm2_epaddr_t>,
    slots: Slots,
    /// The last completed request. The next poll frees it, so that a reply need not wait for that.
    completed: psm2_mq_req_t,
    capacity: usize,
    config: Config,
}

/// What the matched queue has counted since it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statistics {
    /// Messages that found a receive posted.
    pub expected: u64,
    /// Messages that came before their receive, which costs small ones an extra copy.
    pub unexpected: u64,
    /// Sends that left without waiting for the receiver.
    pub eager: u64,
    /// Sends that waited for the receiver.
    pub rendezvous: u64,
    /// Sends, of either kind, that went through shared memory.
    pub shared_memory: u64,
}

impl Endpoint {
    /// Like [`open`](MatchedQueue::open), on a library that the caller has initialised.
    pub fn open_in(
        library: Library,
        config: &Config,
        links: usize,
        timeout: Duration,
    ) -> Result<Self> {
        config.check_environment(|name| std::env::var(name).ok())?;
        let (calls, options) = (library.calls, options(&library, config, timeout)?);
        let (mut ep, mut id) = (null_mut(), 0);
        // SAFETY: `Library` allows no other endpoint, and the key has 16 bytes.
        let code =
            unsafe { (calls.psm2_ep_open)(config.job_key.as_ptr(), &options, &mut ep, &mut id) };
        library.check("psm2_ep_open", code)?;
        let capacity = CAPACITY.max(links);
        let (slots, config) = (Slots::new(2 * capacity), config.clone());
        let (mq, completed, peers) = (null_mut(), null_mut(), Vec::new());
        let mut this = Self { library, ep, mq, id, peers, slots, completed, capacity, config };
        // SAFETY: the endpoint is open. The mask asks for order across all of a tag's bits.
        let code = unsafe { (calls.psm2_mq_init)(ep, u64::MAX, null(), 0, &mut this.mq) };
        this.library.check("psm2_mq_init", code)?;
        Ok(this)
    }

    /// The matched queue's counters.
    pub fn statistics(&self) -> Statistics {
        let raw = self.counters();
        Statistics {
            expected: raw.rx_user_num,
            unexpected: raw.rx_sys_num,
            eager: raw.tx_eager_num,
            rendezvous: raw.tx_rndv_num,
            shared_memory: raw.tx_shm_num,
        }
    }

    fn counters(&self) -> psm2_mq_stats {
        let mut raw = psm2_mq_stats::default();
        // SAFETY: the queue is open.
        unsafe { (self.library.calls.psm2_mq_get_stats)(self.mq, &mut raw) };
        raw
    }

    fn threshold(&self, option: u32) -> Option<String> {
        let mut bytes = [0u32; 2];
        // SAFETY: the queue is open, and no threshold is wider than 64 bits.
        let code = unsafe {
            (self.library.calls.psm2_mq_getopt)(self.mq, option as c_int, bytes.as_mut_ptr().cast())
        };
        (code == psm2_error::PSM2_OK).then(|| bytes[0].to_string())
    }

    /// Holds the message's buffer and makes `call`, which gets the context to post with.
    #[inline(always)]
    fn start(
        &mut self,
        name: &str,
        message: &Message<'_>,
        is_receive: bool,
        call: impl FnOnce(*mut c_void, &mut psm2_mq_req_t) -> psm2_error,
    ) -> Result<Posted> {
        let Some(slot) = self.slots.claim(message, is_receive) else { return Ok(Posted::Refused) };
        // After a failure the slot stays claimed, since the library may have queued the request.
        self.library.check(name, call(without_provenance_mut(slot), &mut null_mut()))?;
        Ok(Posted::Pending)
    }
}

fn nanoseconds(time: Duration) -> i64 {
    // Zero would mean for ever.
    time.as_nanos().clamp(1, i64::MAX as u128) as i64
}

fn options(library: &Library, config: &Config, timeout: Duration) -> Result<psm2_ep_open_opts> {
    let mut options = psm2_ep_open_opts::default();
    // SAFETY: the library is initialised, and the structure is that of its header.
    let code = unsafe { (library.calls.psm2_ep_open_opts_get_defaults)(&mut options) };
    library.check("psm2_ep_open_opts_get_defaults", code)?;
    options.timeout = nanoseconds(timeout);
    options.affinity = PSM2_EP_OPEN_AFFINITY_SKIP as c_int;
    options.unit = config.unit.map_or(options.unit, c_int::from);
    options.port = config.port.map_or(options.port, c_int::from);
    Ok(options)
}

// SAFETY: every report is the library's own.
unsafe impl MatchedQueue for Endpoint {
    type Config = Config;
    type Address = u64;

    fn open(config: &Config, links: usize, timeout: Duration) -> Result<Self> {
        Self::open_in(Library::init()?, config, links, timeout)
    }

    fn address(&self) -> u64 {
        self.id
    }

    fn connect(&mut self, ids: &[u64], timeout: Duration) -> Result<Vec<Peer>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut errors = vec![psm2_error::PSM2_OK; ids.len()];
        let mut peers = vec![null_mut(); ids.len()];
        // SAFETY: the endpoint is open, and the three arrays are of the length given.
        let code = unsafe {
            (self.library.calls.psm2_ep_connect)(
                self.ep,
                ids.len() as c_int,
                ids.as_ptr(),
                null(),
                errors.as_mut_ptr(),
                peers.as_mut_ptr(),
                nanoseconds(timeout),
            )
        };
        self.library.check("psm2_ep_connect", code)?;
        let first = self.peers.len();
        self.peers.extend(peers);
        Ok((first..self.peers.len()).map(Peer).collect())
    }

    fn remove_shm_file(&mut self) {
        // The last digit counts names that other users had taken.
        let _ = std::fs::remove_file(shared_memory_prefix(self.id) + "0");
    }

    fn describe(&self) -> Description {
        let mut settings = environment::recorded(&["PSM2_", "HFI_"]);
        let (major, minor) = self.library.version();
        settings.insert("psm2_api".into(), format!("{major}.{minor}"));
        settings.insert("inline".into(), COPIED_BYTES.to_string());
        for (name, option) in [
            ("rendezvous_shm", PSM2_MQ_OPT_RNDV_SHM_SZ),
            ("rendezvous_hfi", PSM2_MQ_OPT_RNDV_IB_SZ),
        ] {
            settings.extend(self.threshold(option).map(|bytes| (name.into(), bytes)));
        }
        let mut description =
            Description { max_message: u32::MAX as usize, settings, ..Description::default() };
        if uses_only_shared_memory(&self.counters(), self.config.devices) {
            description.device = Some("shm".into());
            description.notes.push("PSM2 uses shared memory; no adapter is involved.".into());
        } else {
            name_adapter(&Inventory::read(Path::new("/")), &self.config, &mut description);
        }
        description
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn check_message(&self, _: &Lent, len: usize) -> Result<()> {
        u32::try_from(len).map(drop).map_err(|_| too_long(len))
    }

    #[inline(always)]
    fn send(&mut self, to: Peer, message: Message<'_>) -> Result<Posted> {
        self.check_message(message.buffer, message.len)?;
        let (calls, mq, peer) = (self.library.calls, self.mq, self.peers[to.0]);
        let (bytes, len, tag) = (message.address()?.cast(), message.len as u32, message.tag.into());
        if message.len <= COPIED_BYTES {
            // SAFETY: the bytes are in bounds, and are not read after the call.
            let code = unsafe { (calls.psm2_mq_send)(mq, peer, 0, tag, bytes, len) };
            return self.library.check("psm2_mq_send", code).map(|()| Posted::Complete);
        }
        // SAFETY: the bytes are in bounds, and held until the request completes or the endpoint closes.
        self.start("psm2_mq_isend", &message, false, |context, request| unsafe {
            (calls.psm2_mq_isend)(mq, peer, 0, tag, bytes, len, context, request)
        })
    }

    #[inline(always)]
    fn recv(&mut self, message: Message<'_>) -> Result<Posted> {
        self.check_message(message.buffer, message.len)?;
        let (calls, mq) = (self.library.calls, self.mq);
        let (bytes, len, tag) = (message.address()?.cast(), message.len as u32, message.tag.into());
        // SAFETY: the bytes are in bounds, and held until the request completes or the endpoint closes.
        self.start("psm2_mq_irecv", &message, true, |context, request| unsafe {
            (calls.psm2_mq_irecv)(mq, tag, u64::MAX, 0, bytes, len, context, request)
        })
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<u64>> {
        let calls = self.library.calls;
        if !self.completed.is_null() {
            // SAFETY: the request was peeked, so it is complete; this frees it and clears the handle.
            let code = unsafe { (calls.psm2_mq_test)(&mut self.completed, null_mut()) };
            self.library.check("psm2_mq_test", code)?;
        }
        let (mut request, mut status) = (null_mut(), psm2_mq_status::default());
        // SAFETY: the queue is open. With nothing complete, this call makes progress.
        match unsafe { (calls.psm2_mq_ipeek)(self.mq, &mut request, &mut status) } {
            psm2_error::PSM2_MQ_NO_COMPLETIONS => return Ok(None),
            code => self.library.check("psm2_mq_ipeek", code)?,
        }
        self.completed = request;
        let id = self.slots.complete(status.context.addr(), status.msg_length as usize)?;
        self.library.check("a PSM2 transfer", status.error_code).map(|()| Some(id))
    }
}

#[cold]
fn too_long(len: usize) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("PSM2 cannot carry {len} bytes in a message"))
        .advise("Use sizes below 4 GiB")
}

/// Judges by what has been sent, if anything has: the user's own `PSM2_DEVICES` overrides `devices`,
/// and where it allows both ways, PSM2 takes shared memory within a host.
fn uses_only_shared_memory(counters: &psm2_mq_stats, devices: Devices) -> bool {
    // A rendezvous is counted a second time when it completes.
    match counters.tx_num.saturating_sub(counters.tx_rndv_num) {
        0 => devices == Devices::SharedMemory,
        sent => sent <= counters.tx_shm_num,
    }
}

/// PSM2 does not say which adapter it chose, so one is named only where there was no choice.
fn name_adapter(host: &Inventory, config: &Config, description: &mut Description) {
    let may_be_chosen = |unit: &Device| match config.unit {
        Some(number) => unit.native_node == Some(format!("/dev/hfi1_{number}")),
        None => hardware::is_active(unit),
    };
    let units: Vec<_> = hardware::units(host).filter(|(_, unit)| may_be_chosen(unit)).collect();
    if let [(name, unit)] = units[..] {
        description.device = Some(name.clone());
        description.port = Some(config.port.unwrap_or(1));
        description.firmware.clone_from(&unit.firmware);
    } else {
        description.notes.push("PSM2 chose among the adapters; name one with --device.".into());
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let calls = self.library.calls;
        // SAFETY: both handles are open and not used again, and the buffers are still held.
        let code = unsafe {
            if !self.mq.is_null() {
                (calls.psm2_mq_finalize)(self.mq);
            }
            (calls.psm2_ep_close)(
                self.ep,
                PSM2_EP_CLOSE_GRACEFUL as c_int,
                nanoseconds(CLOSE_TIMEOUT),
            )
        };
        // In this mode a peer writes straight into our memory, open endpoint or not.
        let peers_write = std::env::var("PSM2_KASSIST_MODE")
            .is_ok_and(|mode| mode.eq_ignore_ascii_case("cma-put"));
        if code != psm2_error::PSM2_OK || peers_write {
            self.slots.leak();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_mockhost::{Card, MockHost};

    #[test]
    fn the_way_that_messages_took_counts_for_more_than_the_one_asked_for() {
        let sent = |tx_num, tx_shm_num| psm2_mq_stats { tx_num, tx_shm_num, ..Default::default() };
        assert!(uses_only_shared_memory(&sent(2, 2), Devices::Adapter));
        assert!(!uses_only_shared_memory(&sent(2, 1), Devices::Both));
        assert!(!uses_only_shared_memory(&sent(2, 0), Devices::SharedMemory));
        assert!(uses_only_shared_memory(&sent(0, 0), Devices::SharedMemory));
    }

    #[test]
    fn an_adapter_is_named_only_where_there_was_no_choice() {
        let named = |host: &MockHost, unit| {
            let config = Config { unit, ..Config::new(Devices::Both).unwrap() };
            let mut description = Description::default();
            name_adapter(&Inventory::read(host.root()), &config, &mut description);
            description.device
        };
        let host = MockHost::omni_path(1);
        assert_eq!(named(&host, None).unwrap(), "hfi1_0");
        let host = host.with("hfi1_1", &Card::OMNI_PATH);
        assert_eq!((named(&host, None), named(&host, Some(1))), (None, Some("hfi1_1".into())));
    }
}
