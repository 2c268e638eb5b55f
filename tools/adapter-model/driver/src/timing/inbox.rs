//! The messages on their way to one queue pair: a ring in a mapped file, which needs no lock.

use std::cell::UnsafeCell;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::MapFlags;

use super::clock::Ticks;
use crate::process::process;
use crate::rings::Opcode;
use crate::shared::Mapping;

const SLOTS: u64 = 1 << 16;
/// More than a send queue holds. The other slots are for senders that pass this test at the same time.
const MOST_WAITING: u64 = SLOTS - 1024;

#[derive(Clone, Copy)]
pub struct Message {
    pub arrives_at: Ticks,
    pub length: u32,
    pub immediate: u32,
    pub from: u32,
    pub opcode: Opcode,
}

#[repr(C)]
struct Slot {
    /// The message's number, counting from 1. It is written last.
    number: AtomicU64,
    message: UnsafeCell<Message>,
}

#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C)]
struct Ring {
    sent: Counter,
    received: Counter,
    slots: [Slot; SLOTS as usize],
}

struct MappedRing(Mapping);

impl MappedRing {
    fn open(qp_num: u32, create: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(create).open(path(qp_num))?;
        file.set_len(size_of::<Ring>() as u64)?;
        // Page faults would be counted as the link's time.
        Ok(Self(Mapping::of(&file, MapFlags::POPULATE)?))
    }

    #[inline]
    fn get(&self) -> &Ring {
        // SAFETY: the file has the size of a ring, for which zeros are valid.
        unsafe { self.0.start.cast().as_ref() }
    }
}

fn path(qp_num: u32) -> PathBuf {
    process().folder.join(format!("Inbox-{qp_num}"))
}

/// The receiver's end.
pub struct Inbox {
    qp_num: u32,
    ring: MappedRing,
    received: u64,
}

impl Inbox {
    pub fn create(qp_num: u32) -> io::Result<Self> {
        Ok(Self { qp_num, ring: MappedRing::open(qp_num, true)?, received: 0 })
    }

    /// The oldest message, if it has arrived by now.
    #[inline]
    pub fn arrived(&self, now: Ticks) -> Option<Message> {
        let slot = &self.ring.get().slots[(self.received % SLOTS) as usize];
        // SAFETY: the sender has finished with a slot once it has written the number.
        let message = (slot.number.load(Acquire) == self.received + 1)
            .then(|| unsafe { *slot.message.get() });
        message.filter(|message| message.arrives_at <= now)
    }

    #[inline]
    pub fn pass(&mut self) {
        self.received += 1;
    }

    /// Tells the senders which messages have been passed.
    #[inline]
    pub fn acknowledge(&self) {
        self.ring.get().received.0.store(self.received, Release);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // The fabric's folder may have been removed already.
        let _ = fs::remove_file(path(self.qp_num));
    }
}

/// A sender's end.
pub struct Sender {
    pub qp_num: u32,
    ring: MappedRing,
    /// What the receiver last said. Asking again moves a cache line between CPUs.
    received: u64,
}

impl Sender {
    pub fn open(qp_num: u32) -> io::Result<Self> {
        Ok(Self { qp_num, ring: MappedRing::open(qp_num, false)?, received: 0 })
    }

    #[inline]
    pub fn has_received(&mut self, count: u64) -> bool {
        if self.received < count {
            self.received = self.ring.get().received.0.load(Acquire);
        }
        self.received >= count
    }

    /// Adds a message and gives its number, unless the ring is full.
    #[inline]
    pub fn send(&mut self, message: Message, is_only_sender: bool) -> Option<u64> {
        if !self.has_received(self.ring.get().sent.0.load(Relaxed).saturating_sub(MOST_WAITING)) {
            return None;
        }
        let ring = self.ring.get();
        // An atomic addition waits for the previous message's cache line, so RC does without.
        let before = if is_only_sender {
            let before = ring.sent.0.load(Relaxed);
            ring.sent.0.store(before + 1, Relaxed);
            before
        } else {
            ring.sent.0.fetch_add(1, Relaxed)
        };
        let slot = &ring.slots[(before % SLOTS) as usize];
        // SAFETY: no other sender has this slot, and the receiver has passed its last message.
        unsafe { *slot.message.get() = message };
        slot.number.store(before + 1, Release);
        Some(before + 1)
    }
}
