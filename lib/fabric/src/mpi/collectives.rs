//! Hands a collective to the library.

use super::Mpi;
use super::queue::int;
use super::world::World;
use crate::collective::{
    Call, Collective, Datatype, Executor, InProgress, Operator, Schedule, Wait,
};
use crate::{Burst, Error, ErrorKind, Lent, Result};
use fabbench_sys::mpi::Handle;
use std::ffi::c_int;

/// The lengths of each rank's block, and where each starts.
#[derive(Default)]
struct Blocks {
    counts: Vec<c_int>,
    starts: Vec<c_int>,
}

impl Blocks {
    fn new(call: &Call, count: impl Fn(usize) -> usize) -> Result<Self> {
        let (mut blocks, mut start) = (Self::default(), 0);
        for count in (0..call.ranks).map(count) {
            blocks.counts.push(int(count)?);
            blocks.starts.push(int(start)?);
            start += count;
        }
        Ok(blocks)
    }
}

/// One collective of `MPI_COMM_WORLD`, carried out by the library's own call. Its waits block.
pub struct Collectives {
    world: &'static World,
    call: Call,
    /// Offsets in the buffer, and the bytes that it must have.
    input: usize,
    output: usize,
    footprint: usize,
    /// The numbers in a reduction's vector, or the bytes in this rank's block.
    count: c_int,
    datatype: Handle,
    operator: Handle,
    /// For the calls that take them.
    outgoing: Blocks,
    incoming: Blocks,
    /// A non-blocking call that has yet to complete, with its buffer.
    pending: Option<(Handle, Lent)>,
}

impl Collectives {
    /// Makes the non-blocking call if there is a place for its `request`.
    #[inline]
    fn call(&self, buffer: &mut Lent, request: Option<&mut Handle>) -> Result<()> {
        self.world.ensure_open()?;
        Burst::of(self.footprint).check(buffer.borrow_back()?.len())?;
        let Self { world, count, datatype, operator, outgoing, incoming, .. } = self;
        let (count, datatype, operator, root) =
            (*count, *datatype, *operator, self.call.root as c_int);
        let [input, output] =
            [self.input, self.output].map(|at| buffer.address().wrapping_add(at).cast());
        let [out_counts, out_starts] = [outgoing.counts.as_ptr(), outgoing.starts.as_ptr()];
        let [in_counts, in_starts] = [incoming.counts.as_ptr(), incoming.starts.as_ptr()];
        let all = world.constants.comm_world;
        macro_rules! either {
            ($blocking:ident | $started:ident: $($argument:expr),*) => {
                // SAFETY: the input and the output are as the schedule laid them out for this call, in
                // a buffer that no post uses. `start` holds it and the blocks until the call completes.
                unsafe {
                    match request {
                        None => world.check(stringify!($blocking), (world.functions.$blocking)($($argument,)* all)),
                        Some(request) => world.check(
                            stringify!($started),
                            (world.functions.$started)($($argument,)* all, std::ptr::from_mut(request).cast()),
                        ),
                    }
                }
            };
        }
        match self.call.collective {
            Collective::Barrier => either!(MPI_Barrier | MPI_Ibarrier:),
            Collective::Bcast => {
                let data = if world.rank == self.call.root { input } else { output };
                either!(MPI_Bcast | MPI_Ibcast: data, count, datatype, root)
            }
            Collective::Reduce => {
                either!(MPI_Reduce | MPI_Ireduce: input, output, count, datatype, operator, root)
            }
            Collective::Allreduce => {
                either!(MPI_Allreduce | MPI_Iallreduce: input, output, count, datatype, operator)
            }
            Collective::ReduceScatter => either!(MPI_Reduce_scatter | MPI_Ireduce_scatter:
                input, output, in_counts, datatype, operator),
            Collective::Gather => either!(MPI_Gather | MPI_Igather:
                input, count, datatype, output, count, datatype, root),
            Collective::Gatherv => either!(MPI_Gatherv | MPI_Igatherv:
                input, count, datatype, output, in_counts, in_starts, datatype, root),
            Collective::Scatter => either!(MPI_Scatter | MPI_Iscatter:
                input, count, datatype, output, count, datatype, root),
            Collective::Scatterv => either!(MPI_Scatterv | MPI_Iscatterv:
                input, in_counts, in_starts, datatype, output, count, datatype, root),
            Collective::Allgather => either!(MPI_Allgather | MPI_Iallgather:
                input, count, datatype, output, count, datatype),
            Collective::Allgatherv => either!(MPI_Allgatherv | MPI_Iallgatherv:
                input, count, datatype, output, in_counts, in_starts, datatype),
            Collective::Alltoall => either!(MPI_Alltoall | MPI_Ialltoall:
                input, count, datatype, output, count, datatype),
            Collective::Alltoallv => either!(MPI_Alltoallv | MPI_Ialltoallv:
                input, out_counts, out_starts, datatype, output, in_counts, in_starts, datatype),
        }
    }

    /// Returns whether nothing is pending any more.
    #[inline]
    fn complete(&mut self, wait: bool) -> Result<bool> {
        let (world, mut flag) = (self.world, c_int::from(wait));
        let Some((request, _)) = &mut self.pending else { return Ok(true) };
        world.ensure_open()?;
        let request = std::ptr::from_mut(request).cast();
        // SAFETY: the request is pending.
        let code = unsafe {
            match wait {
                true => (world.functions.MPI_Wait)(request, world.no_status()),
                false => (world.functions.MPI_Test)(request, &mut flag, world.no_status()),
            }
        };
        world.check("a non-blocking collective", code)?;
        self.pending.take_if(|_| flag != 0);
        Ok(flag != 0)
    }
}

impl Executor<Mpi> for Collectives {
    fn prepare(transport: &mut Mpi, schedule: &Schedule, _: &[usize]) -> Result<Self> {
        let (world, call, rank) = (transport.world, *schedule.call(), schedule.rank());
        if (rank, call.ranks) != (world.rank, world.size) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a collective needs all of MPI's ranks",
            ));
        }
        let (constants, unit) = (&world.constants, call.unit());
        let share = |rank| (call.cut(rank + 1, call.ranks) - call.cut(rank, call.ranks)) / unit;
        let (outgoing, incoming) = match call.collective {
            Collective::ReduceScatter => (Blocks::default(), Blocks::new(&call, share)?),
            Collective::Alltoallv => (
                Blocks::new(&call, |to| call.block_between(rank, to))?,
                Blocks::new(&call, |from| call.block_between(from, rank))?,
            ),
            vector if vector.is_vector() => {
                (Blocks::default(), Blocks::new(&call, |rank| call.block(rank))?)
            }
            _ => Default::default(),
        };
        Ok(Self {
            world,
            call,
            input: schedule.input().start,
            output: schedule.output().start,
            footprint: schedule.footprint(),
            count: int(call.block(rank) / unit)?,
            datatype: match call.reduction.datatype {
                _ if !call.collective.reduces() => constants.byte,
                Datatype::I32 => constants.int,
                Datatype::I64 => constants.int64,
                Datatype::F32 => constants.float,
                Datatype::F64 => constants.double,
            },
            operator: match call.reduction.operator {
                Operator::Sum => constants.sum,
                Operator::Min => constants.min,
                Operator::Max => constants.max,
            },
            outgoing,
            incoming,
            pending: None,
        })
    }

    #[inline]
    fn start<'a>(
        &'a mut self,
        _: &'a mut Mpi,
        buffer: &'a mut Lent,
    ) -> Result<impl InProgress + 'a> {
        self.complete(true)?;
        let mut request = 0;
        self.call(buffer, Some(&mut request))?;
        self.pending = Some((request, buffer.hold()));
        Ok(self)
    }

    #[inline]
    fn execute(&mut self, _: &mut Mpi, buffer: &mut Lent, _: &impl Wait) -> Result<()> {
        self.call(buffer, None)
    }

    #[inline]
    fn barrier(transport: &mut Mpi) -> Option<Result<()>> {
        let world = transport.world;
        // SAFETY: the communicator is the library's own.
        let barrier = || unsafe { (world.functions.MPI_Barrier)(world.constants.comm_world) };
        Some(world.ensure_open().and_then(|()| world.check("MPI_Barrier", barrier())))
    }
}

impl InProgress for &mut Collectives {
    #[inline]
    fn test(&mut self) -> Result<bool> {
        self.complete(false)
    }

    #[inline]
    fn wait(self, _: &impl Wait) -> Result<()> {
        self.complete(true).map(drop)
    }
}

impl Drop for Collectives {
    /// A collective cannot be cancelled, so the library keeps what a pending one uses.
    fn drop(&mut self) {
        if let Some(pending) = self.pending.take() {
            let blocks = [&mut self.outgoing, &mut self.incoming].map(std::mem::take);
            std::mem::forget((pending, blocks));
        }
    }
}
