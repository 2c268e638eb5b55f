//! The entries of a queue pair's own receive queue, or of a shared one.

use fabbench_sys::verbs::ibv_sge;

use super::Memory;

/// Ends a scatter list that does not fill its entry.
const NO_KEY: u32 = 0x100;

pub struct ReceiveRing {
    entries: Memory,
    doorbell: Memory,
    count: u32,
    segments_each: usize,
    /// A shared queue is a linked list: the first segment of an entry names the next entry.
    shared: bool,
    next: u16,
    taken: u16,
}

impl ReceiveRing {
    pub fn new(
        entries: Memory,
        doorbell: Memory,
        count: u32,
        bytes_each: usize,
        shared: bool,
    ) -> Self {
        Self { entries, doorbell, count, segments_each: bytes_each / 16, shared, next: 0, taken: 0 }
    }

    pub fn reset(&mut self) {
        (self.next, self.taken) = (0, 0);
    }

    /// The index of the oldest entry that has been posted and not yet taken.
    #[inline]
    pub fn take(&mut self) -> Option<u16> {
        if self.doorbell.counter(0) as u16 == self.taken {
            return None;
        }
        let index = self.next;
        self.taken = self.taken.wrapping_add(1);
        self.next = if self.shared {
            u16::from_be_bytes(self.entries.segment(self.first_segment(index)).bytes(2))
        } else {
            self.taken
        };
        Some(index)
    }

    pub fn list(&self, index: u16) -> impl Iterator<Item = ibv_sge> {
        let first = self.first_segment(index);
        (usize::from(self.shared)..self.segments_each)
            .map(move |number| self.entries.segment(first + number).scatter_entry())
            .take_while(|entry| entry.lkey != NO_KEY)
    }

    fn first_segment(&self, index: u16) -> usize {
        (u32::from(index) & (self.count - 1)) as usize * self.segments_each
    }
}
