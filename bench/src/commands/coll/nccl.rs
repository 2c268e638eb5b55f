//! What `coll` does differently on NCCL.

use super::Args;
use super::plan::Choice;
use crate::catalog::{Style, nccl_tests};
use crate::cli::{JobArgs, Memory, PerHost};
use crate::control::{Launcher, OnFault};
use crate::exit::{Failure, refuse_if};
use crate::job::list_gpus;
use crate::measure::payload::Verify;
use crate::transport::TransportName;
use fabbench_fabric::collective::{Algorithm, Call, Collective};
use fabbench_fabric::gpu::Api;
use fabbench_launch::{DefaultRanks, Placement, Where};

/// nccl-tests keeps each rank's block a multiple of this many bytes.
const BLOCK_ALIGNMENT: usize = 16;

/// Lets nccl-tests' names imply NCCL, and NCCL imply its all-reduce. Refuses what does not go with it.
pub fn settle(args: &mut Args) -> Result<(), Failure> {
    let named =
        args.test.iter().flatten().find(|test| test.style == Style::Nccl).map(|test| test.name);
    if named.is_some() && args.job.settled_transport() == TransportName::Auto {
        args.job.transport = TransportName::Nccl;
    }
    if !args.job.transport.capabilities().gpu_collectives {
        let what = named.or(args.job.names_gpu().then_some("GPU memory"));
        return what.map_or(Ok(()), |what| {
            Err(Failure::bad_input(format_args!("in coll, {what} needs --transport nccl")))
        });
    }
    if args.test.is_empty() {
        args.test.push(nccl_tests().take(1).collect());
    }
    let is_queued = args.test.iter().flatten().any(|test| test.style == Style::Nccl);
    [
        (
            PerHost::values(&args.job.memory).any(|memory| *memory == Memory::Host),
            "nccl takes only GPU memory; leave out --memory host",
        ),
        (
            ![Choice::Auto, Choice::Only(Algorithm::Library)].contains(&args.algorithm),
            "nccl has only its own algorithms; leave out --algorithm, and set NCCL_ALGO",
        ),
        (
            is_queued && args.measure.verify == Verify::All,
            "nccl-tests' calls are queued, so none can be verified alone; leave out --verify all",
        ),
    ]
    .into_iter()
    .try_for_each(|(wrong, why)| refuse_if(wrong, why))
}

/// A rank for each GPU, unless the user or a launcher has chosen the ranks.
pub fn place(args: &JobArgs, on_fault: OnFault) -> Result<Placement, Failure> {
    let one_each = args.hosts.resolve(DefaultRanks::OnePerHost)?;
    let names_one_gpu = PerHost::values(&args.memory).any(Memory::names_one_gpu);
    if one_each.is_joined() || args.hosts.ranks.or(args.hosts.ppn).is_some() || names_one_gpu {
        return Ok(one_each);
    }
    args.check(&one_each)?;
    let mut launcher = Launcher::start(&one_each, "coll", args.timeout, on_fault)?;
    let ranks = (0..launcher.ranks().len()).map(|rank| (rank, Api::Cuda));
    let lists = list_gpus(&mut launcher, ranks, on_fault)?.into_iter();
    let mut counts = Vec::from_iter(
        lists.filter_map(|(rank, gpus)| Some((gpus.ok()?.len(), &launcher.ranks()[rank].host))),
    );
    counts.sort();
    if let [(fewest, one), .., (most, other)] = counts[..]
        && fewest < most
    {
        return Err(Failure::incomplete(format_args!(
            "{one} shows {fewest} of the {most} GPUs that {other} has. Check `nvidia-smi` there, or give --ppn {fewest}"
        )));
    }
    let ppn = counts.first().map(|(count, _)| *count);
    Ok(Where { ppn, ..args.hosts.clone() }.resolve(DefaultRanks::OnePerHost)?)
}

/// A call's size for one that nccl-tests would be given, which counts all ranks' blocks together.
pub fn call_size(call: &Call, total: usize) -> usize {
    let block = total / call.ranks / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
    match call.collective {
        Collective::Allreduce | Collective::Reduce | Collective::Bcast => {
            total / call.unit() * call.unit()
        }
        Collective::ReduceScatter => block * call.ranks,
        _ => block,
    }
}
