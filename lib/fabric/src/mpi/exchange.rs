//! An exchange of messages that is complete on return, so that no queue has to keep track of it.

use super::Mpi;
use super::queue::{Queue, int, same_len};
use crate::{Burst, Error, ErrorKind, ExchangeCalls, Lent, Result};
use std::ffi::{c_int, c_void};

/// The most messages in each direction.
const MOST: usize = 8;

/// One direction of an exchange. Its messages have been checked against its buffer.
struct Side<'a> {
    links: &'a [usize],
    /// The queue of link `l` is `2 * l + queue`.
    queue: usize,
    first: *mut u8,
    stride: usize,
}

impl<'a> Side<'a> {
    #[inline(always)]
    fn new(
        queues: &[Queue],
        queue: usize,
        (links, buffer): (&'a [usize], &Lent),
        places: Burst,
    ) -> Result<Self> {
        places.times(links.len() as u64).check(buffer.host_len())?;
        let is_free =
            |&link: &usize| link < queues.len() / 2 && !queues[2 * link + queue].has_earlier_work();
        if links.len() > MOST || !links.iter().all(is_free) {
            return Err(refusal("at most 8 links each way, on which no earlier message waits"));
        }
        let first = buffer.address().wrapping_add(places.offset);
        Ok(Self { links, queue, first, stride: places.stride })
    }

    /// The address, the peer and the tag of a message.
    #[inline(always)]
    fn message(&self, queues: &[Queue], index: usize) -> (*mut c_void, c_int, c_int) {
        let (peer, tag) = queues[2 * self.links[index] + self.queue].envelope();
        (self.first.wrapping_add(index * self.stride).cast(), peer, tag)
    }
}

impl Mpi {
    #[inline(always)]
    pub(super) fn exchange_with(
        &mut self,
        calls: ExchangeCalls,
        to: (&[usize], &Lent),
        from: (&[usize], &Lent),
        places: Burst,
    ) -> Result<()> {
        self.world.ensure_open()?;
        if self.backlogged {
            self.start_waiting()?;
        }
        if let Some(need) = unmet_need(calls, to, from, places) {
            return Err(refusal(need));
        }
        let sends = Side::new(&self.queues, 0, to, places)?;
        let receives = Side::new(&self.queues, 1, from, places)?;
        let len = int(places.len)?;
        match calls {
            ExchangeCalls::Sendrecv | ExchangeCalls::SendrecvReplace => {
                self.in_one_call(calls, &sends, &receives, len)
            }
            _ => self.in_several_calls(calls, &sends, &receives, len),
        }
        // After an error, even a blocking call may have left a request pending.
        .inspect_err(|_| std::mem::forget((to.1.hold(), from.1.hold())))
    }

    #[inline(always)]
    fn in_one_call(
        &mut self,
        calls: ExchangeCalls,
        sends: &Side,
        receives: &Side,
        len: c_int,
    ) -> Result<()> {
        let (world, status) = (self.world, self.statuses.as_mut_ptr());
        let (mpi, byte, all) = (&world.functions, world.constants.byte, world.constants.comm_world);
        let (out, to, tag) = sends.message(&self.queues, 0);
        let (into, from, own_tag) = receives.message(&self.queues, 0);
        // SAFETY: the message lies in both buffers, which the caller keeps for ever after an error.
        unsafe {
            if calls == ExchangeCalls::Sendrecv {
                let call = mpi.MPI_Sendrecv;
                let code =
                    call(out, len, byte, to, tag, into, len, byte, from, own_tag, all, status);
                world.check("MPI_Sendrecv", code)
            } else {
                let call = mpi.MPI_Sendrecv_replace;
                let code = call(into, len, byte, to, tag, from, own_tag, all, status);
                world.check("MPI_Sendrecv_replace", code)
            }
        }?;
        same_len(len as usize, world.abi.status(&self.statuses).bytes)
    }

    #[inline(always)]
    fn in_several_calls(
        &mut self,
        calls: ExchangeCalls,
        sends: &Side,
        receives: &Side,
        len: c_int,
    ) -> Result<()> {
        let Self { world, queues, statuses, .. } = self;
        let (mpi, byte, all) = (&world.functions, world.constants.byte, world.constants.comm_world);
        let count = |side: &Side, blocks| if blocks { 0 } else { side.links.len() };
        let (sends_block, receives_block) = (calls.sends_block(), calls.receives_block());
        let early = count(receives, receives_block);
        let pending = early + count(sends, sends_block);
        // A handle is at most as wide as a `usize`. Those of the receives come first.
        let mut handles = [0usize; 2 * MOST];
        let requests = handles.as_mut_ptr().cast::<u8>();
        let request = |index: usize| requests.wrapping_add(index * world.abi.handle_bytes());

        // SAFETY: each message lies in its buffer. Every request is complete on return, or else the
        // caller keeps the buffers for ever. There is room for `pending` requests and statuses.
        unsafe {
            for index in 0..early {
                let (data, peer, tag) = receives.message(queues, index);
                let code = (mpi.MPI_Irecv)(data, len, byte, peer, tag, all, request(index));
                world.check("MPI_Irecv", code)?;
            }
            for index in 0..sends.links.len() {
                let (data, peer, tag) = sends.message(queues, index);
                if sends_block {
                    world.check("MPI_Send", (mpi.MPI_Send)(data, len, byte, peer, tag, all))?;
                } else {
                    let request = request(early + index);
                    let code = (mpi.MPI_Isend)(data, len, byte, peer, tag, all, request);
                    world.check("MPI_Isend", code)?;
                }
            }
            for index in early..receives.links.len() {
                let (data, peer, tag) = receives.message(queues, index);
                let code = (mpi.MPI_Recv)(data, len, byte, peer, tag, all, statuses.as_mut_ptr());
                world.check("MPI_Recv", code)?;
                same_len(len as usize, world.abi.status(statuses).bytes)?;
            }
            if pending == 1 {
                world.check("MPI_Wait", (mpi.MPI_Wait)(requests, statuses.as_mut_ptr()))?;
            } else if pending > 1 {
                let code = (mpi.MPI_Waitall)(pending as c_int, requests, statuses.as_mut_ptr());
                world.check_all("MPI_Waitall", code, statuses, pending)?;
            }
        }
        let mut arrived = world.statuses(statuses).take(early);
        arrived.try_for_each(|status| same_len(len as usize, status.bytes))
    }
}

/// What MPI needs of an exchange, if this one lacks it.
#[inline(always)]
fn unmet_need(
    calls: ExchangeCalls,
    (to, outgoing): (&[usize], &Lent),
    (from, incoming): (&[usize], &Lent),
    places: Burst,
) -> Option<&'static str> {
    use ExchangeCalls::{Blocking, Sendrecv, SendrecvReplace};
    match (calls, to.len(), from.len()) {
        _ if outgoing.is(incoming) => Some("two different buffers"),
        (_, _, 2..) if places.stride < places.len => Some("receives that do not overlap"),
        (Blocking, 1.., 1..) => Some("messages in one direction only, if all its calls block"),
        (Sendrecv | SendrecvReplace, 1, 1) => None,
        (Sendrecv | SendrecvReplace, ..) => Some("one link each way for MPI_Sendrecv"),
        _ => None,
    }
}

#[cold]
fn refusal(need: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format_args!("an exchange needs {need}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;
    use ExchangeCalls::*;

    #[test]
    fn an_exchange_that_would_deadlock_or_share_bytes_is_refused() {
        let [outgoing, incoming] = [(); 2].map(|()| Buffer::new(16).unwrap().lend());
        let is_refused = |calls, to, from, stride| {
            let places = Burst::of(8).spaced(stride);
            unmet_need(calls, (&[0, 1][..to], &outgoing), (&[0, 1][..from], &incoming), places)
                .is_some()
        };
        assert!(is_refused(Blocking, 1, 1, 8) && !is_refused(Blocking, 2, 0, 8));
        assert!(is_refused(Sendrecv, 1, 0, 8) && !is_refused(Sendrecv, 1, 1, 0));
        assert!(is_refused(NonBlocking, 2, 2, 7) && !is_refused(NonBlocking, 2, 2, 8));
        let same = (&[0][..], &outgoing);
        assert!(unmet_need(NonBlocking, same, same, Burst::of(8)).is_some());
    }
}
