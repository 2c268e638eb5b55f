//! The same test under fabbench's, OSU's and IMB's names.

use crate::SampleKind::{self, HalfRoundTrip, Operation, RoundTrip, Window};

/// One test. A tool that lacks it has empty names.
#[derive(Debug)]
pub(crate) struct Test {
    pub name: &'static str,
    pub sample: SampleKind,
    pub osu: &'static str,
    /// The words between `OSU MPI` and `Test` in OSU's title.
    pub osu_title: &'static str,
    pub imb: &'static str,
}

const fn test(
    name: &'static str,
    sample: SampleKind,
    osu: &'static str,
    osu_title: &'static str,
    imb: &'static str,
) -> Test {
    Test { name, sample, osu, osu_title, imb }
}

#[rustfmt::skip]
pub(crate) const TESTS: &[Test] = &[
    test("latency", HalfRoundTrip, "osu_latency", "Latency", "PingPong"),
    test("bw", Window, "osu_bw", "Bandwidth", ""),
    test("bibw", Window, "osu_bibw", "Bi-Directional Bandwidth", ""),
    test("multi-latency", HalfRoundTrip, "osu_multi_lat", "Multi Latency", "Multi-PingPong"),
    test("multi-bw", Window, "osu_mbw_mr", "Multiple Bandwidth / Message Rate", "Uniband"),
    test("multi-bibw", Window, "", "", "Biband"),
    test("incast", Window, "", "", ""),
    test("loaded-latency", HalfRoundTrip, "", "", ""),
    test("paced-latency", RoundTrip, "", "", ""),
    test("pingping", RoundTrip, "", "", "PingPing"),
    test("sendrecv", Operation, "", "", "Sendrecv"),
    test("exchange", Operation, "", "", "Exchange"),
    test("unirandom", Operation, "", "", "Unirandom"),
    test("birandom", Operation, "", "", "Birandom"),
    test("corandom", Operation, "", "", "Corandom"),
    test("stencil2d", Operation, "", "", "Stencil2D"),
    test("stencil3d", Operation, "", "", "Stencil3D"),
    test("sendrecv-replace", Operation, "", "", "SendRecv_Replace"),
    test("barrier", Operation, "osu_barrier", "Barrier Latency", "Barrier"),
    test("bcast", Operation, "osu_bcast", "Broadcast Latency", "Bcast"),
    test("reduce", Operation, "osu_reduce", "Reduce Latency", "Reduce"),
    test("allreduce", Operation, "osu_allreduce", "Allreduce Latency", "Allreduce"),
    test("gather", Operation, "osu_gather", "Gather Latency", "Gather"),
    test("gatherv", Operation, "osu_gatherv", "Gatherv Latency", "Gatherv"),
    test("scatter", Operation, "osu_scatter", "Scatter Latency", "Scatter"),
    test("scatterv", Operation, "osu_scatterv", "Scatterv Latency", "Scatterv"),
    test("allgather", Operation, "osu_allgather", "Allgather Latency", "Allgather"),
    test("allgatherv", Operation, "osu_allgatherv", "Allgatherv Latency", "Allgatherv"),
    test("reduce-scatter", Operation, "osu_reduce_scatter", "Reduce_scatter Latency", "Reduce_scatter"),
    test("alltoall", Operation, "osu_alltoall", "All-to-All Personalized Exchange Latency", "Alltoall"),
    test("alltoallv", Operation, "osu_alltoallv", "All-to-Allv Personalized Exchange Latency", "Alltoallv"),
    test("ibarrier", Operation, "osu_ibarrier", "Non-blocking Barrier Latency", "Ibarrier"),
    test("ibcast", Operation, "osu_ibcast", "Non-blocking Broadcast Latency", "Ibcast"),
    test("ireduce", Operation, "osu_ireduce", "Non-blocking Reduce Latency", "Ireduce"),
    test("iallreduce", Operation, "osu_iallreduce", "Non-blocking Allreduce Latency", "Iallreduce"),
    test("igather", Operation, "osu_igather", "Non-blocking Gather Latency", "Igather"),
    test("igatherv", Operation, "osu_igatherv", "Non-blocking Gatherv Latency", "Igatherv"),
    test("iscatter", Operation, "osu_iscatter", "Non-blocking Scatter Latency", "Iscatter"),
    test("iscatterv", Operation, "osu_iscatterv", "Non-blocking Scatterv Latency", "Iscatterv"),
    test("iallgather", Operation, "osu_iallgather", "Non-blocking Allgather Latency", "Iallgather"),
    test("iallgatherv", Operation, "osu_iallgatherv", "Non-blocking Allgatherv Latency", "Iallgatherv"),
    test("ireduce-scatter", Operation, "osu_ireduce_scatter", "Non-blocking Reduce_scatter Latency", "Ireduce_scatter"),
    test("ialltoall", Operation, "osu_ialltoall", "Non-blocking All-to-All Latency", "Ialltoall"),
    test("ialltoallv", Operation, "osu_ialltoallv", "Non-blocking All-to-Allv Personalized Exchange Latency", "Ialltoallv"),
];

/// OSU's one-sided tests: the words of the title, the program, and the operation.
pub(crate) const OSU_ONE_SIDED: &[(&str, &str, &str)] = &[
    ("MPI_Put Latency", "osu_put_latency", "write"),
    ("MPI_Put Bandwidth", "osu_put_bw", "write"),
    ("MPI_Put Bi-directional Bandwidth", "osu_put_bibw", "write"),
    ("MPI_Get latency", "osu_get_latency", "read"),
    ("MPI_Get Bandwidth", "osu_get_bw", "read"),
    ("MPI_Accumulate latency", "osu_acc_latency", "accumulate"),
    ("MPI_Get_accumulate latency", "osu_get_acc_latency", "get-accumulate"),
    ("MPI_Fetch_and_op latency", "osu_fop_latency", "fetch-add"),
    ("MPI_Compare_and_swap latency", "osu_cas_latency", "cmp-swap"),
];

/// The programs of nccl-tests, each with fabbench's name for its collective.
pub const NCCL_TESTS: [(&str, &str); 8] = [
    ("all_reduce_perf", "allreduce"),
    ("all_gather_perf", "allgather"),
    ("reduce_scatter_perf", "reduce-scatter"),
    ("broadcast_perf", "bcast"),
    ("reduce_perf", "reduce"),
    ("alltoall_perf", "alltoall"),
    ("gather_perf", "gather"),
    ("scatter_perf", "scatter"),
];

pub(crate) fn is_nccl_name(name: &str) -> bool {
    NCCL_TESTS.iter().any(|(program, _)| *program == name)
}

pub(crate) fn is_non_blocking(name: &str) -> bool {
    find(name).is_some_and(|test| test.osu_title.starts_with("Non-blocking"))
}

/// Looks a test up under any tool's name, in any letter case.
pub(crate) fn find(name: &str) -> Option<&'static Test> {
    let perftest = name.strip_prefix("ib_").and_then(|rest| rest.rsplit_once('_'));
    let name = match perftest {
        Some((_, "lat")) => "latency",
        Some((_, "bw")) => "bw",
        Some((_, "bibw")) => "bibw",
        _ => name,
    };
    let is = |known: &str| !known.is_empty() && known.eq_ignore_ascii_case(name);
    TESTS.iter().find(|test| is(test.name) || is(test.osu) || is(test.imb))
}

/// fabbench's name for a test, also for one of nccl-tests. Those count sizes differently, so
/// [`find`] does not take them for the same.
pub(crate) fn collective_of(name: &str) -> Option<&'static str> {
    let of_nccl = NCCL_TESTS.iter().find(|(program, _)| *program == name);
    of_nccl.map(|(_, own)| *own).or_else(|| Some(find(name)?.name))
}
