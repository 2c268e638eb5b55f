//! One-sided operations, on a window that two ranks allocate together and lock for its whole life.

use super::Mpi;
use super::queue::{DEPTH, int};
use super::world::World;
use crate::memory::Mapping;
use crate::{
    Access, Buffer, Burst, Error, ErrorKind, Exposed, Lent, Messaging, Remote, Result, Rma, Sent,
};
use fabbench_sys::mpi::Handle;
use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

const PAGE: usize = 4096;
/// Room to start several buffers on pages of their own.
const SLACK: usize = 16 * PAGE;
const WORD: usize = size_of::<u64>();

/// It is freed with the last of its buffers, and that waits for the peer to do the same.
struct Allocated {
    world: &'static World,
    window: Handle,
    pair: Handle,
    /// The peer's rank in `pair`.
    peer: c_int,
}

impl Drop for Allocated {
    fn drop(&mut self) {
        if self.world.ensure_open().is_err() {
            return;
        }
        let calls = &self.world.functions;
        // SAFETY: MPI is running, the window is locked, and nothing refers to its memory any more.
        unsafe {
            (calls.MPI_Win_unlock)(self.peer, self.window);
            (calls.MPI_Win_free)(&mut self.window);
            (calls.MPI_Comm_free)(&mut self.pair);
        }
    }
}

pub(super) struct Window {
    allocated: Rc<Allocated>,
    memory: Rc<Mapping>,
    /// The bytes that have been exposed. They are never used again.
    used: usize,
    /// The local buffers of the operations since the last flush.
    held: Vec<Lent>,
    /// Their atomics' operands, which must not move.
    operands: Vec<[u64; 2]>,
}

impl Window {
    /// Both ranks must call this. The library allocates the memory, which lets it use its fastest path.
    pub(super) fn new(world: &'static World, peers: &[usize], bytes: usize) -> Result<Self> {
        let Some(&peer) = peers.first().filter(|&first| peers.iter().all(|peer| peer == first))
        else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "one-sided tests on mpi take one pair of ranks",
            ));
        };
        let (calls, constants) = (&world.functions, &world.constants);
        // With an odd size, MPICH 4.0 puts data beside the memory that it returns.
        let len = bytes.saturating_add(SLACK) / PAGE * PAGE;
        let members = [world.rank.min(peer), world.rank.max(peer)].map(|rank| rank as c_int);
        let (peer, mut start) = (c_int::from(peer > world.rank), null_mut::<c_void>());
        let [mut all, mut group, mut pair, mut window] = [0; 4];
        // SAFETY: each handle comes from the call before, and each result has a place.
        unsafe {
            world
                .check("MPI_Comm_group", (calls.MPI_Comm_group)(constants.comm_world, &mut all))?;
            world.check(
                "MPI_Group_incl",
                (calls.MPI_Group_incl)(all, 2, members.as_ptr(), &mut group),
            )?;
            let made = (calls.MPI_Comm_create_group)(constants.comm_world, group, 0, &mut pair);
            world.check("MPI_Comm_create_group", made)?;
            (calls.MPI_Group_free)(&mut all);
            (calls.MPI_Group_free)(&mut group);
            (calls.MPI_Comm_set_errhandler)(pair, constants.errors_return);
            let made = (calls.MPI_Win_allocate)(
                len as isize,
                1,
                constants.info_null,
                pair,
                &mut start,
                &mut window,
            );
            world.check("MPI_Win_allocate", made)?;
            (calls.MPI_Win_set_errhandler)(window, constants.errors_return);
            world.check(
                "MPI_Win_lock",
                (calls.MPI_Win_lock)(constants.lock_shared, peer, 0, window),
            )?;
            // The peer's lock may need this rank to be inside the library.
            world.check("MPI_Barrier", (calls.MPI_Barrier)(pair))?;
        }
        let allocated = Rc::new(Allocated { world, window, pair, peer });
        // SAFETY: the window has these bytes until `allocated` is dropped.
        let memory = Rc::new(unsafe { Mapping::borrowed(start.cast(), len, allocated.clone()) });
        let (held, operands) = (Vec::with_capacity(16), Vec::with_capacity(DEPTH));
        Ok(Self { allocated, memory, used: 0, held, operands })
    }

    /// The bytes are not zeroed.
    fn expose(&mut self, len: usize) -> Result<Exposed> {
        let start = self.memory.address() as usize;
        let offset = (start + self.used).next_multiple_of(PAGE) - start;
        self.used =
            offset.checked_add(len).filter(|&end| end <= self.memory.len()).ok_or_else(|| {
                Error::new(ErrorKind::Exhausted, "the MPI window is full")
                    .advise("Raise `window_bytes`")
            })?;
        // SAFETY: the range lies in the window, and no other buffer has had it.
        let buffer = unsafe { Buffer::within(self.memory.clone(), offset, len) };
        Ok(Exposed::in_window(buffer, offset as u64))
    }

    /// Completes every operation, at both ends.
    #[inline]
    pub(super) fn flush(&mut self) -> Result<()> {
        let Allocated { world, window, peer, .. } = *self.allocated;
        // SAFETY: the window is locked.
        world.check("MPI_Win_flush", unsafe { (world.functions.MPI_Win_flush)(peer, window) })?;
        self.held.clear();
        self.operands.clear();
        Ok(())
    }

    #[inline]
    fn post(&mut self, access: Access, buffer: &Lent, burst: Burst, remote: &Remote) -> Result<()> {
        let Allocated { world, window, peer, .. } = *self.allocated;
        let (calls, byte, word) = (&world.functions, world.constants.byte, world.constants.int64);
        let is_atomic = matches!(access, Access::FetchAdd(_) | Access::CompareSwap { .. });
        burst.check(buffer.host_len())?;
        if is_atomic && burst.len != WORD {
            return Err(Error::new(ErrorKind::InvalidInput, "an atomic operation acts on 8 bytes"));
        }
        if is_atomic { Burst::of(WORD) } else { burst }.check(remote.len)?;
        let (len, first) = (int(burst.len)?, remote.key as isize);
        for message in 0..burst.count {
            if self.operands.len() == DEPTH {
                self.flush()?;
            }
            if !self.held.last().is_some_and(|last| last.is(buffer)) {
                self.held.push(buffer.hold());
            }
            let offset = burst.offset + message as usize * burst.stride;
            let (local, far) =
                (buffer.address().wrapping_add(offset).cast(), first + offset as isize);
            let mut keep = |operands: [u64; 2]| {
                self.operands.push(operands);
                self.operands[self.operands.len() - 1].each_ref().map(|word| from_ref(word).cast())
            };
            // SAFETY: the local bytes and the operands stay in place until the next flush.
            let code = unsafe {
                match access {
                    Access::Write | Access::WriteNotify => {
                        (calls.MPI_Put)(local, len, byte, peer, far, len, byte, window)
                    }
                    Access::Read => (calls.MPI_Get)(local, len, byte, peer, far, len, byte, window),
                    Access::FetchAdd(addend) => {
                        let ([addend, _], sum) = (keep([addend, 0]), world.constants.sum);
                        (calls.MPI_Fetch_and_op)(addend, local, word, peer, first, sum, window)
                    }
                    Access::CompareSwap { expected, new } => {
                        let [new, expected] =
                            keep([new, expected].map(|it| it.wrapping_add(message)));
                        (calls.MPI_Compare_and_swap)(
                            new, expected, local, word, peer, first, window,
                        )
                    }
                }
            };
            world.check("a one-sided operation", code)?;
        }
        Ok(())
    }
}

impl Drop for Window {
    /// The library may use an unflushed operation's memory at any later time.
    fn drop(&mut self) {
        if !self.held.is_empty() {
            std::mem::forget((std::mem::take(&mut self.held), std::mem::take(&mut self.operands)));
        }
    }
}

impl Mpi {
    #[inline]
    pub(super) fn window(&mut self) -> Result<&mut Window> {
        self.window.as_mut().ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "the transport has no window")
                .advise("Set `window_bytes`")
        })
    }
}

/// A poll for an operation flushes the window, and so blocks.
impl Rma for Mpi {
    /// The bytes move into the window.
    fn expose(&mut self, buffer: Buffer) -> Result<Exposed> {
        let exposed = self.window()?.expose(buffer.len())?;
        exposed.copy_in(0, &buffer).map(|()| exposed)
    }

    #[inline]
    fn access(
        &mut self,
        link: usize,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Sent> {
        // A link counts what is complete in order, so earlier sends must end first.
        let queue = self.queue(2 * link)?;
        let (earlier, has_sends) = (queue.posted(), queue.unflushed == 0);
        while has_sends && !self.reached(2 * link, earlier)? {}
        self.window()?.post(access, buffer, burst, remote)?;
        if access == Access::WriteNotify {
            self.window()?.flush()?;
            return self.send(link, buffer, Burst::of(0).times(burst.count));
        }
        Ok(Sent { link, count: self.queues[2 * link].count_one_sided(burst.count) })
    }

    fn complete_writes_have_arrived(&self) -> bool {
        true
    }

    fn target_must_poll(&self) -> bool {
        true
    }

    fn longest_polled_write(&self, _: usize) -> usize {
        0
    }
}
