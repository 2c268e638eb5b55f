//! Completion queues.

use super::domain::refused;
use super::handle::{AnyHandle, Handle, readable, unsupported};
use super::names::explain;
use super::slots::{QueueState, Role, Slots};
use super::{Device, Event, QueueOptions};
use crate::{Error, ErrorKind, Result};
use fabbench_sys::verbs::*;
use libc::c_int;
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::Duration;

const POLL_BATCH: usize = 64;
/// Looking for events is a system call, so it waits for a silence that no healthy exchange has.
const QUIET_POLLS: u32 = 1 << 14;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// A request that has succeeded.
#[derive(Clone, Copy)]
pub struct Completion<'a> {
    queue: &'a QueueState,
    entry: &'a ibv_wc,
}

/// What a receive took in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The bytes put in the receive's buffer. A datagram's include the 40 before its payload.
    pub len: usize,
    /// The immediate data, if any.
    pub immediate: Option<u32>,
    /// The number of the queue pair that sent a datagram.
    pub source: u32,
}

impl Completion<'_> {
    /// The [`tag`](super::QueueOptions::tag) of its queue.
    #[inline]
    pub fn tag(&self) -> usize {
        self.queue.tag
    }

    /// What arrived, if the request was a receive.
    #[inline]
    pub fn receipt(&self) -> Option<Receipt> {
        let entry = self.entry;
        let has_immediate = entry.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
        (self.queue.role != Role::Send).then(|| Receipt {
            len: placed(entry),
            // SAFETY: both members of the union are plain words.
            immediate: has_immediate
                .then(|| u32::from_be(unsafe { entry.__bindgen_anon_1.imm_data })),
            source: entry.src_qp,
        })
    }
}

#[inline]
fn placed(entry: &ibv_wc) -> usize {
    let elsewhere = entry.opcode == ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
    if elsewhere { 0 } else { entry.byte_len as usize }
}

/// An empty message may travel as one byte: see [`QueueOptions::exact_lengths`].
#[inline]
fn fills_its_receive(entry: &ibv_wc) -> bool {
    let (arrived, expected) = (placed(entry) as u64, entry.wr_id >> 32);
    arrived == expected || (arrived, expected) == (1, 0)
}

/// What a sleeping poll needs.
struct EventChannel {
    channel: Rc<Handle<ibv_comp_channel>>,
    arm: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    armed: bool,
}

/// Where requests finish. It takes no more queues than it has room for, so it cannot overrun.
pub struct CompletionQueue {
    pub(super) device: Device,
    pub(super) handle: Rc<Handle<ibv_cq>>,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    entries: Box<[ibv_wc; POLL_BATCH]>,
    queues: Vec<Rc<QueueState>>,
    room: usize,
    events: Option<EventChannel>,
    quiet_polls: u32,
    port: Option<u8>,
    failure: Option<(String, String)>,
}

impl CompletionQueue {
    /// A queue for work queues whose depths add up to `capacity`. Polling it never blocks.
    pub fn new(device: &Device, capacity: usize) -> Result<Self> {
        Self::create(device, capacity, None)
    }

    /// The same, but a poll that finds nothing sleeps until an event, for at most a millisecond.
    pub fn with_events(device: &Device, capacity: usize) -> Result<Self> {
        let verbs = device.verbs();
        let arm = device.operation("completion events", |ops| ops.req_notify_cq)?;
        // SAFETY: the context is open, and the channel keeps it so.
        let channel = unsafe {
            let raw = (verbs.ibv_create_comp_channel)(device.raw());
            Handle::new(raw, verbs.ibv_destroy_comp_channel, device.clone())
        };
        let channel = channel.map_err(|error| {
            refused(device, "ibv_create_comp_channel for completion events", error)
        })?;
        Self::create(
            device,
            capacity,
            Some(EventChannel { channel: Rc::new(channel), arm, armed: false }),
        )
    }

    fn create(device: &Device, capacity: usize, events: Option<EventChannel>) -> Result<Self> {
        let (verbs, most) = (device.verbs(), device.attributes().max_cqe);
        let entries = c_int::try_from(capacity.max(1)).ok().filter(|entries| *entries <= most);
        let entries = entries.ok_or_else(|| {
            let name = device.name();
            unsupported(format_args!(
                "{capacity} completions are more than {name}'s limit of {most}"
            ))
            .advise("Use fewer queue pairs, or smaller send and receive depths")
        })?;
        let channel = events.as_ref().map(|events| Rc::clone(&events.channel));
        let raw_channel = channel.as_ref().map_or(null_mut(), |channel| channel.raw());
        // SAFETY: the context and the channel are live, and the queue keeps them so.
        let handle = unsafe {
            let raw = (verbs.ibv_create_cq)(device.raw(), entries, null_mut(), raw_channel, 0);
            Handle::new(raw, verbs.ibv_destroy_cq, (channel, device.clone()))
        };
        let handle = handle
            .map_err(|error| refused(device, format_args!("ibv_create_cq of {entries}"), error))?;
        Ok(Self {
            device: device.clone(),
            handle: Rc::new(handle),
            poll_cq: device.operation("ibv_poll_cq", |ops| ops.poll_cq)?,
            entries: Box::new([ibv_wc::default(); POLL_BATCH]),
            queues: Vec::new(),
            room: capacity,
            events,
            quiet_polls: 0,
            port: None,
            failure: None,
        })
    }

    /// Fails polls for the loss of this port alone. By default any of the adapter's ports counts.
    pub fn watch_port(&mut self, port: u8) {
        self.port = Some(port);
    }

    /// Makes room for a work queue of `owner`.
    pub(super) fn attach(
        &mut self,
        owner: Rc<dyn AnyHandle>,
        role: Role,
        options: &QueueOptions,
    ) -> Result<Slots> {
        let index = u16::try_from(self.queues.len()).ok();
        let (index, room) =
            index.zip(self.room.checked_sub(options.depth(role))).ok_or_else(|| {
                Error::new(
                    ErrorKind::Exhausted,
                    "the completion queue has no room for another queue",
                )
            })?;
        let slots = Slots::new(owner, role, index, options);
        self.room = room;
        self.queues.push(Rc::clone(&slots.state));
        Ok(slots)
    }

    /// Counts what has finished, and shows `sink` each receive and each signalled send.
    ///
    /// The first failure ends the queue, and every later poll repeats it. Buffers that were in
    /// flight come free when their queue pair is dropped.
    #[inline]
    pub fn poll(&mut self, mut sink: impl FnMut(Completion<'_>)) -> Result<()> {
        if self.failure.is_some() {
            return Err(self.failed());
        }
        let mut count = self.fetch();
        if count <= 0 {
            self.quiet_polls += 1;
            if count == 0 && self.events.is_none() && self.quiet_polls < QUIET_POLLS {
                return Ok(());
            }
            count = self.after_silence(count)?;
        }
        self.quiet_polls = 0;
        for (index, entry) in self.entries.iter().take(count as usize).enumerate() {
            let Some(queue) = self.accept(entry) else { return Err(self.fail_at(index, count)) };
            queue.record(entry.wr_id as u16);
            sink(Completion { queue, entry });
        }
        Ok(())
    }

    #[inline]
    fn fetch(&mut self) -> c_int {
        // SAFETY: the queue is live, and `entries` has room for the batch.
        unsafe { (self.poll_cq)(self.handle.raw(), POLL_BATCH as c_int, self.entries.as_mut_ptr()) }
    }

    #[inline]
    fn queue_of(&self, entry: &ibv_wc) -> Option<&QueueState> {
        self.queues.get(usize::from((entry.wr_id >> 16) as u16)).map(|state| &**state)
    }

    #[inline]
    fn accept(&self, entry: &ibv_wc) -> Option<&QueueState> {
        self.queue_of(entry).filter(|queue| {
            entry.status == ibv_wc_status::IBV_WC_SUCCESS
                && (!queue.exact.get() || fills_its_receive(entry))
        })
    }

    /// Sleeps if asked to, and looks for a reason why nothing comes.
    #[inline(never)]
    fn after_silence(&mut self, mut count: c_int) -> Result<c_int> {
        if count == 0 && self.events.is_some() {
            count = self.sleep();
        }
        if count < 0 {
            let cause = format!("polling a completion queue of {} failed", self.device.name());
            return Err(self.fail((cause, "Look for the driver's messages in `dmesg`")));
        }
        if count == 0 {
            self.failure = self.fatal_event();
        }
        if self.failure.is_some() { Err(self.failed()) } else { Ok(count) }
    }

    /// Waits for a completion event, and returns what a poll then finds.
    fn sleep(&mut self) -> c_int {
        let (verbs, queue) = (self.device.verbs(), self.handle.raw());
        let Some(events) = &mut self.events else { return 0 };
        // SAFETY: the queue and its channel are live, and each event is acknowledged at once.
        unsafe {
            if !events.armed {
                if (events.arm)(queue, 0) != 0 {
                    return -1;
                }
                // What finished before the arming raises no event, so this round only polls.
                events.armed = true;
            } else if readable((*events.channel.raw()).fd, LONGEST_SLEEP) {
                let (mut source, mut context) = (null_mut(), null_mut());
                if (verbs.ibv_get_cq_event)(events.channel.raw(), &mut source, &mut context) != 0 {
                    return -1;
                }
                (verbs.ibv_ack_cq_events)(queue, 1);
                events.armed = false;
            }
        }
        self.fetch()
    }

    fn fatal_event(&self) -> Option<(String, String)> {
        let concerns =
            |event: &Event| event.port.zip(self.port).is_none_or(|(its, own)| its == own);
        std::iter::from_fn(|| self.device.next_event()).filter(concerns).find_map(|event| {
            let (meaning, remedy) = event.failure()?;
            Some((format!("{meaning}: {} reported {event}", self.device.name()), remedy.to_owned()))
        })
    }

    /// Fails for the entry at `index`, or for a later one if that is the cause of its flush.
    #[cold]
    fn fail_at(&mut self, index: usize, count: c_int) -> Error {
        let effects = [ibv_wc_status::IBV_WC_SUCCESS, ibv_wc_status::IBV_WC_WR_FLUSH_ERR];
        let mut entry = self.entries[index];
        let mut rest = index..count as usize;
        while entry.status == effects[1] && !rest.is_empty() {
            let cause = self.entries[rest].iter().find(|other| !effects.contains(&other.status));
            entry = cause.copied().unwrap_or(entry);
            rest = 0..self.fetch().max(0) as usize;
        }
        let (what, label) = match self.queue_of(&entry) {
            Some(queue) if queue.role == Role::Send => ("a request", &*queue.label),
            Some(queue) => ("a receive", &*queue.label),
            None => ("a request", "an unknown queue"),
        };
        let (cause, remedy) = if entry.status == effects[0] {
            let mismatch = Error::length_mismatch((entry.wr_id >> 32) as usize, placed(&entry));
            (format!("{mismatch} on {label}"), "Give each receive its message's length")
        } else {
            let ((status, remedy), vendor) = (explain(entry.status), entry.vendor_err);
            (format!("{what} on {label} failed with {status}, vendor error {vendor:#x}"), remedy)
        };
        self.fail((cause, self.device.provider().known_fault(entry.status).unwrap_or(remedy)))
    }

    /// An event that explains a failure comes before it.
    #[cold]
    fn fail(&mut self, (cause, remedy): (String, &str)) -> Error {
        self.failure = Some(match self.fatal_event() {
            Some((event, remedy)) => (format!("{event}; then {cause}"), remedy),
            None => (cause, remedy.to_owned()),
        });
        self.failed()
    }

    #[cold]
    fn failed(&self) -> Error {
        let (cause, remedy) = self.failure.clone().unwrap_or_default();
        Error::new(ErrorKind::Transfer, cause).advise(remedy)
    }
}
