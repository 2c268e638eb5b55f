//! Every test, under our own names and those of OSU, IMB and perftest.

mod effort;
pub mod exchange;
mod pattern;

pub use effort::Effort;
pub use pattern::{Op, Pattern};

use exchange::ExchangePattern;
use fabbench_fabric::collective::{Collective, Spread};
use serde::Serialize;
use std::sync::LazyLock;

/// The default window shrinks so as to hold at most this, which still fills any link.
const WINDOW_BYTES: usize = 2 << 20;
const WINDOW: usize = 64;
/// Tiny messages need a wider one to fill a link, and to outweigh the clock read after each window.
const TINY_WINDOW: u64 = 256;
const TINY_BYTES: usize = 64;

/// Which ranks talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Pair,
    /// Rank i with rank i + n/2, all at once.
    AllPairs,
    /// Every other rank to rank 0.
    Incast,
    /// The first pair measures while the others stream.
    Loaded,
    /// All ranks, each sending and receiving at once.
    #[serde(rename = "everyone")]
    Exchange(ExchangePattern),
    /// All ranks in one collective call, which is a test of `coll`.
    Collective(Collective),
    /// The same, started without waiting for it.
    NonBlocking(Collective),
}

/// Whose window, counts and default sizes a test uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    Own,
    Osu,
    Imb,
    Perftest,
    Nccl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Test {
    pub name: &'static str,
    /// It has no meaning in a test on all ranks.
    pub pattern: Pattern,
    pub shape: Shape,
    pub style: Style,
    /// The operation that the name implies.
    pub op: Option<Op>,
    #[serde(skip)]
    pub about: &'static str,
}

const fn test(
    name: &'static str,
    pattern: Pattern,
    shape: Shape,
    style: Style,
    about: &'static str,
) -> Test {
    Test { name, pattern, shape, style, op: None, about }
}

const fn perftest(name: &'static str, pattern: Pattern, op: Op, about: &'static str) -> Test {
    Test { op: Some(op), ..test(name, pattern, Shape::Pair, Style::Perftest, about) }
}

const fn one_sided(
    name: &'static str,
    pattern: Pattern,
    op: Op,
    style: Style,
    about: &'static str,
) -> Test {
    Test { style, ..perftest(name, pattern, op, about) }
}

const fn exchange(name: &'static str, pattern: ExchangePattern, about: &'static str) -> Test {
    Test {
        op: Some(Op::Send),
        ..test(name, Pattern::PingPing, Shape::Exchange(pattern), Style::Imb, about)
    }
}

#[rustfmt::skip]
pub const P2P_TESTS: &[Test] = {
    use {Pattern::*, Shape::{AllPairs, Incast, Loaded, Pair}, Style::*};
    &[
        test("latency", PingPong, Pair, Own, "Half a round trip; a whole one for reads and atomics"),
        test("bw", Stream, Pair, Own, "One-way bandwidth and message rate, two windows in flight"),
        test("bibw", TwoWay, Pair, Own, "The sum of both directions at once"),
        test("multi-latency", PingPong, AllPairs, Own, "Latency with all pairs at once"),
        test("multi-bw", Stream, AllPairs, Own, "Total bandwidth and message rate of all pairs"),
        test("multi-bibw", TwoWay, AllPairs, Own, "The same, in both directions"),
        test("incast", Stream, Incast, Own, "Total bandwidth from all other ranks into rank 0"),
        test("loaded-latency", PingPong, Loaded, Own, "Latency while other pairs fill the link, against idle"),
        test("paced-latency", Paced, Pair, Own, "Round trips at --rate, each timed from its intended start"),
        test("osu_latency", PingPong, Pair, Osu, "latency with OSU's counts"),
        test("osu_bw", Stream, Pair, Osu, "bw with OSU's counts, one window of 64 at a time"),
        test("osu_bibw", TwoWay, Pair, Osu, "bibw likewise"),
        test("osu_multi_lat", PingPong, AllPairs, Osu, "multi-latency with OSU's counts"),
        test("osu_mbw_mr", Stream, AllPairs, Osu, "multi-bw over the senders' mean time, as OSU has it"),
        one_sided("osu_put_latency", OneAtATime, Op::Write, Osu, "A write, until it is complete"),
        one_sided("osu_get_latency", OneAtATime, Op::Read, Osu, "A read, likewise"),
        one_sided("osu_fop_latency", OneAtATime, Op::FetchAdd, Osu, "A fetch-and-add, likewise"),
        one_sided("osu_cas_latency", OneAtATime, Op::CmpSwap, Osu, "A compare-and-swap, likewise"),
        one_sided("osu_put_bw", Stream, Op::Write, Osu, "osu_bw with writes, each to its own place"),
        one_sided("osu_get_bw", Stream, Op::Read, Osu, "The same with reads"),
        one_sided("osu_put_bibw", TwoWay, Op::Write, Osu, "osu_put_bw in both directions at once"),
        test("PingPong", PingPong, Pair, Imb, "latency with IMB's counts and its MB/s"),
        test("PingPing", PingPing, Pair, Imb, "Both ranks send at once; the whole time"),
        test("Uniband", Stream, AllPairs, Imb, "multi-bw with IMB's counts, one window of 256 at a time"),
        test("Biband", TwoWay, AllPairs, Imb, "multi-bibw likewise"),
        one_sided("Unidir_put", OneAtATime, Op::Write, Imb, "osu_put_latency as IMB-RMA's non-aggregate mode"),
        one_sided("Unidir_get", OneAtATime, Op::Read, Imb, "osu_get_latency likewise"),
        one_sided("Fetch_and_op", OneAtATime, Op::FetchAdd, Imb, "osu_fop_latency likewise"),
        one_sided("Compare_and_swap", OneAtATime, Op::CmpSwap, Imb, "osu_cas_latency likewise"),
        exchange("Sendrecv", ExchangePattern::Sendrecv, "A ring of all ranks, each sending to the next"),
        exchange("Exchange", ExchangePattern::Exchange, "A ring of all ranks, each sending to both neighbours"),
        exchange("SendRecv_Replace", ExchangePattern::Replace, "Sendrecv in one buffer; from here to Stencil3D, buffers are touched"),
        exchange("Unirandom", ExchangePattern::Unirandom, "One-way messages between random pairs"),
        exchange("Birandom", ExchangePattern::Birandom, "Two-way messages between random pairs"),
        exchange("Corandom", ExchangePattern::Corandom, "A ring that is shuffled for each iteration"),
        exchange("Stencil2D", ExchangePattern::Stencil2d, "Four neighbours in a grid; from 4 ranks"),
        exchange("Stencil3D", ExchangePattern::Stencil3d, "Six neighbours in a grid; from 8 ranks"),
        perftest("ib_send_lat", PingPong, Op::Send, "latency with perftest's size and count"),
        perftest("ib_write_lat", PingPong, Op::Write, "The same with --op write"),
        perftest("ib_read_lat", PingPong, Op::Read, "The same with --op read"),
        perftest("ib_atomic_lat", PingPong, Op::FetchAdd, "The same with --op fetch-add"),
        perftest("ib_send_bw", Stream, Op::Send, "bw with perftest's size and count, 128 messages in flight"),
        perftest("ib_write_bw", Stream, Op::Write, "The same with --op write"),
        perftest("ib_read_bw", Stream, Op::Read, "The same with --op read"),
        perftest("ib_atomic_bw", Stream, Op::FetchAdd, "The same with --op fetch-add"),
    ]
};

/// The tests of `coll`: each collective under our name, OSU's and IMB's, and then its non-blocking
/// form under OSU's and IMB's.
pub static COLLECTIVES: LazyLock<Vec<[Test; 5]>> = LazyLock::new(|| {
    let named = |collective: Collective| {
        let joined = collective.name().replace('-', "_");
        let (blocking, started) = (Shape::Collective(collective), Shape::NonBlocking(collective));
        [
            (collective.name().to_owned(), blocking, Style::Own),
            (format!("osu_{joined}"), blocking, Style::Osu),
            (joined[..1].to_uppercase() + &joined[1..], blocking, Style::Imb),
            (format!("osu_i{joined}"), started, Style::Osu),
            (format!("I{joined}"), started, Style::Imb),
        ]
        .map(|(name, shape, style)| test(name.leak(), Pattern::PingPing, shape, style, ""))
    };
    Collective::ALL.map(named).into()
});

/// The programs of nccl-tests.
pub fn nccl_tests() -> impl Iterator<Item = Test> {
    fabbench_results::NCCL_TESTS.into_iter().filter_map(|(program, own)| {
        let collective = Collective::ALL.into_iter().find(|collective| collective.name() == own)?;
        Some(test(program, Pattern::PingPing, Shape::Collective(collective), Style::Nccl, ""))
    })
}

/// Names match in any letter case, with `-` and `_` alike.
fn plain(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('_', "-")
}

/// The tests that one word of `coll --test` stands for. IMB's names differ from ours only by a
/// capital, so any spelling but ours means IMB's.
pub fn find_collectives(word: &str) -> Result<Vec<Test>, &'static str> {
    let own = COLLECTIVES.iter().map(|[own, ..]| *own);
    if plain(word) == "all" {
        return Ok(own.collect());
    }
    let others = COLLECTIVES.iter().flat_map(|[_, others @ ..]| *others).chain(nccl_tests());
    let mut found = (own.filter(|test| test.name == word.trim()))
        .chain(others.filter(|test| plain(test.name) == plain(word)));
    Ok(vec![found.next().ok_or("no such collective; `fabbench coll --list` shows them all")?])
}

impl Test {
    /// Looks up a test of `p2p`.
    pub fn find(name: &str) -> Result<Self, String> {
        let found = P2P_TESTS.iter().find(|test| plain(test.name) == plain(name));
        found
            .copied()
            .ok_or_else(|| "no such test; `fabbench p2p --list` shows them all".to_owned())
    }

    /// Who talks to whom, in a test that is not made of pairs.
    pub fn pattern(&self) -> Option<ExchangePattern> {
        match self.shape {
            Shape::Exchange(pattern) => Some(pattern),
            _ => None,
        }
    }

    pub fn collective(&self) -> Option<Collective> {
        match self.shape {
            Shape::Collective(collective) | Shape::NonBlocking(collective) => Some(collective),
            _ => None,
        }
    }

    /// OSU and IMB give the vector forms of collectives equal blocks.
    pub fn spread(&self) -> Spread {
        let is_vector = self.collective().is_some_and(Collective::is_vector);
        if is_vector && self.style == Style::Own { Spread::Uneven } else { Spread::Even }
    }

    /// Whether it is one of OSU's or IMB's one-sided tests.
    pub fn is_mpi_one_sided(&self) -> bool {
        matches!(self.style, Style::Osu | Style::Imb) && self.op.is_some_and(|op| op != Op::Send)
    }

    pub fn least_ranks(&self) -> usize {
        match self.shape {
            Shape::Loaded => 4,
            Shape::Exchange(pattern) => pattern.least_ranks(),
            _ => 2,
        }
    }

    /// The first and last of the default sizes.
    pub fn size_range(&self) -> (usize, usize) {
        match self.style {
            Style::Perftest if self.pattern.is_stream() => (64 << 10, 64 << 10),
            Style::Perftest => (2, 2),
            Style::Imb => (0, 4 << 20),
            Style::Nccl => (32 << 20, 32 << 20),
            _ if self.collective().is_some() => (1, 1 << 20),
            Style::Own | Style::Osu => (1, 4 << 20),
        }
    }

    /// Messages in a window.
    pub fn window(&self, size: usize) -> u64 {
        match self.style {
            _ if !self.pattern.is_stream() => 1,
            Style::Own if size <= TINY_BYTES => TINY_WINDOW,
            Style::Own => (WINDOW_BYTES / size.max(1)).clamp(1, WINDOW) as u64,
            Style::Osu | Style::Perftest | Style::Nccl => 64,
            Style::Imb => 256,
        }
    }

    /// Windows in flight. OSU and IMB let the pipe drain after each.
    pub fn depth(&self) -> u64 {
        if self.pattern.is_stream() && matches!(self.style, Style::Own | Style::Perftest) {
            2
        } else {
            1
        }
    }

    /// The counts that the name implies.
    pub fn effort(&self, op: Op, size: usize, window: u64) -> Option<Effort> {
        match self.style {
            Style::Own => None,
            Style::Nccl => Some(Effort::Samples { count: 20, warm_up: Some(1) }),
            Style::Osu if self.collective().is_some() => {
                Some(Effort::osu(size, (1000, 100), (100, 10)))
            }
            Style::Osu if self.pattern.is_stream() => Some(Effort::osu(size, (100, 10), (20, 2))),
            Style::Osu => Some(Effort::osu(size, (10_000, 100), (1000, 10))),
            Style::Imb if self.pattern().is_some_and(ExchangePattern::counts_whole_job) => {
                Some(Effort::imb(size, 100_000, 800 << 20))
            }
            Style::Imb if self.is_mpi_one_sided() => Some(Effort::imb(size, 100, 40 << 20)),
            Style::Imb => Some(Effort::imb(size, 1000, 40 << 20)),
            Style::Perftest => {
                let count = Self { op: Some(op), ..*self }.perftest_messages().div_ceil(window);
                Some(Effort::Samples { count, warm_up: None })
            }
        }
    }

    /// What perftest sends without `-n`.
    pub fn perftest_messages(&self) -> u64 {
        if self.pattern.is_stream() && self.op == Some(Op::Write) { 5000 } else { 1000 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(word: &str) -> Test {
        find_collectives(word).unwrap()[0]
    }

    #[test]
    fn names_are_found_in_any_case() {
        for (word, name) in [
            ("allreduce", "allreduce"),
            (" reduce-scatter", "reduce-scatter"),
            ("Allreduce", "Allreduce"),
            ("ALLREDUCE", "Allreduce"),
            ("reduce_scatter", "Reduce_scatter"),
            ("OSU-Reduce-Scatter", "osu_reduce_scatter"),
            ("iallreduce", "Iallreduce"),
        ] {
            assert_eq!(found(word).name, name);
        }
        assert_eq!(find_collectives("All").unwrap().len(), Collective::ALL.len());
        assert!(find_collectives("osu_bw").is_err());
    }

    #[test]
    fn a_tools_name_brings_its_counts_and_its_equal_blocks() {
        let samples = |count, warm_up| Some(Effort::Samples { count, warm_up });
        assert_eq!(found("osu_bcast").effort(Op::Send, 8192, 1), samples(1000, Some(100)));
        assert_eq!(found("osu_bcast").effort(Op::Send, 8193, 1), samples(100, Some(10)));
        assert_eq!(found("Bcast").effort(Op::Send, 0, 1), samples(1000, None));
        assert_eq!(found("Bcast").effort(Op::Send, 4 << 20, 1), samples(10, None));
        assert_eq!(found("bcast").effort(Op::Send, 8, 1), None);
        let spreads = ["gatherv", "osu_gatherv", "Gatherv"].map(|word| found(word).spread());
        assert_eq!(spreads, [Spread::Uneven, Spread::Even, Spread::Even]);
    }
}
