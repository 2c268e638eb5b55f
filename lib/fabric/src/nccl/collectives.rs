//! Hands a collective to NCCL.

use super::Nccl;
use super::communicator::Communicator;
use crate::collective::{
    Call, Collective, Datatype, Executor, InProgress, Operator, Schedule, Wait,
};
use crate::{Burst, Error, ErrorKind, Lent, Result};
use fabbench_sys::nccl::*;
use std::ffi::{c_int, c_void};

/// One collective of all ranks, on a buffer of the transport's GPU.
pub struct Collectives {
    call: Call,
    /// Offsets in the buffer, and the bytes that it must have.
    input: usize,
    output: usize,
    footprint: usize,
    /// Where NCCL has no call of its own: the messages to and from each rank.
    sends: Vec<Block>,
    receives: Vec<Block>,
}

struct Block {
    peer: c_int,
    offset: usize,
    len: usize,
}

/// One block for each of `peers`, side by side from `offset`.
fn blocks(
    mut offset: usize,
    peers: impl Iterator<Item = usize>,
    len: impl Fn(usize) -> usize,
) -> Vec<Block> {
    let block = |peer| {
        offset += len(peer);
        Block { peer: peer as c_int, offset: offset - len(peer), len: len(peer) }
    };
    peers.map(block).collect()
}

impl Collectives {
    /// Queues the collective once, behind whatever the stream holds.
    fn enqueue(&self, communicator: &Communicator, buffer: &Lent) -> Result<()> {
        let Communicator { library, raw, rank, .. } = *communicator;
        let Call { collective, size, root, reduction, ranks, .. } = self.call;
        let at = |offset: usize| buffer.address().wrapping_add(offset).cast::<c_void>();
        let (input, output, stream) = (at(self.input), at(self.output), communicator.stream.raw());
        let numbers = size / self.call.unit();
        let datatype = match reduction.datatype {
            Datatype::I32 => ncclInt32,
            Datatype::I64 => ncclInt64,
            Datatype::F32 => ncclFloat32,
            Datatype::F64 => ncclFloat64,
        };
        let operator = match reduction.operator {
            Operator::Sum => ncclSum,
            Operator::Min => ncclMin,
            Operator::Max => ncclMax,
        };
        macro_rules! call {
            ($function:ident($($argument:expr),*)) => {
                // SAFETY: the ranges are as the schedule laid them out, in a buffer of the GPU that
                // the communicator holds until the stream has passed this call.
                library.check(stringify!($function), unsafe { (library.0.$function)($($argument),*) })
            };
        }
        communicator.enter(|| match collective {
            // NCCL has no barrier, and programs reduce one number in its place.
            Collective::Barrier => {
                call!(ncclAllReduce(input, input, 1, ncclInt8, ncclSum, raw, stream))
            }
            Collective::Allreduce => {
                call!(ncclAllReduce(input, output, numbers, datatype, operator, raw, stream))
            }
            Collective::Reduce => {
                call!(ncclReduce(
                    input,
                    output,
                    numbers,
                    datatype,
                    operator,
                    root as c_int,
                    raw,
                    stream
                ))
            }
            Collective::ReduceScatter => {
                call!(ncclReduceScatter(
                    input,
                    output,
                    numbers / ranks,
                    datatype,
                    operator,
                    raw,
                    stream
                ))
            }
            Collective::Allgather => {
                call!(ncclAllGather(input, output, size, ncclInt8, raw, stream))
            }
            Collective::Bcast => {
                let data = if rank == root { input } else { output };
                call!(ncclBroadcast(data, data, size, ncclInt8, root as c_int, raw, stream))
            }
            _ => {
                call!(ncclGroupStart())?;
                let sent = self.sends.iter().try_for_each(|to| {
                    call!(ncclSend(at(to.offset), to.len, ncclInt8, to.peer, raw, stream))
                });
                let received = self.receives.iter().try_for_each(|from| {
                    call!(ncclRecv(at(from.offset), from.len, ncclInt8, from.peer, raw, stream))
                });
                sent.and(received).and(call!(ncclGroupEnd()))
            }
        })
    }

    /// Queues the collective `count` times, each with a mark behind it.
    fn enqueue_all(
        &self,
        communicator: &mut Communicator,
        buffer: &Lent,
        count: usize,
    ) -> Result<()> {
        let is_own =
            buffer.extent().gpu.is_some_and(|gpu| gpu.info() == communicator.stream.gpu().info());
        if !is_own || !communicator.is_idle()? {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "NCCL needs an idle buffer on its GPU",
            ));
        }
        Burst::of(self.footprint).check(buffer.len())?;
        communicator.stream.reserve(count)?;
        communicator.in_use = Some((buffer.hold(), None));
        (0..count).try_for_each(|mark| {
            self.enqueue(communicator, buffer)?;
            communicator.stream.mark(mark)
        })?;
        communicator.in_use = Some((buffer.hold(), count.checked_sub(1)));
        Ok(())
    }
}

impl Executor<Nccl> for Collectives {
    fn prepare(transport: &mut Nccl, schedule: &Schedule, _: &[usize]) -> Result<Self> {
        let (call, rank) = (*schedule.call(), schedule.rank());
        if (rank, call.ranks) != (transport.communicator.rank, transport.communicator.ranks) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a collective needs all of NCCL's ranks",
            ));
        }
        if call.collective == Collective::ReduceScatter
            && !call.size.is_multiple_of(call.ranks * call.unit())
        {
            let cause =
                format!("NCCL cannot cut {} bytes into {} equal parts", call.size, call.ranks);
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let (input, output) = (schedule.input().start, schedule.output().start);
        let with_root = |offset| blocks(offset, std::iter::once(call.root), |_| call.block(rank));
        let at_root = |offset| {
            blocks(offset, (0..call.ranks).filter(|_| rank == call.root), |peer| call.block(peer))
        };
        let (sends, receives) = match call.collective {
            Collective::Gather | Collective::Gatherv => (with_root(input), at_root(output)),
            Collective::Scatter | Collective::Scatterv => (at_root(input), with_root(output)),
            Collective::Allgatherv => (
                (0..call.ranks)
                    .flat_map(|to| blocks(input, to..=to, |_| call.block(rank)))
                    .collect(),
                blocks(output, 0..call.ranks, |from| call.block(from)),
            ),
            Collective::Alltoall | Collective::Alltoallv => (
                blocks(input, 0..call.ranks, |to| call.block_between(rank, to)),
                blocks(output, 0..call.ranks, |from| call.block_between(from, rank)),
            ),
            _ => Default::default(),
        };
        Ok(Self { call, input, output, footprint: schedule.footprint().max(1), sends, receives })
    }

    fn start<'a>(
        &'a mut self,
        transport: &'a mut Nccl,
        buffer: &'a mut Lent,
    ) -> Result<impl InProgress + 'a> {
        self.enqueue_all(&mut transport.communicator, buffer, 1)?;
        Ok(Queued { communicator: &mut transport.communicator, mark: 0, last: 0 })
    }

    /// One more call comes first, which brings the ranks' GPUs into step.
    fn execute_queued(
        &mut self,
        transport: &mut Nccl,
        buffer: &mut Lent,
        wait: &impl Wait,
        count: usize,
        mut each: impl FnMut(u64),
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let communicator = &mut transport.communicator;
        self.enqueue_all(communicator, buffer, count + 1)?;
        (1..=count).try_for_each(|mark| {
            Queued { communicator, mark, last: count }.wait(wait)?;
            communicator.stream.nanos_before(mark).map(&mut each)
        })
    }
}

/// The collective before a mark of the stream.
struct Queued<'a> {
    communicator: &'a mut Communicator,
    mark: usize,
    last: usize,
}

impl InProgress for Queued<'_> {
    fn test(&mut self) -> Result<bool> {
        let done = self.communicator.has_reached(self.mark)?;
        self.communicator.in_use.take_if(|_| done && self.mark == self.last);
        Ok(done)
    }
}
