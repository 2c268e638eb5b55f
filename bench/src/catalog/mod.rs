//! The point-to-point tests, under their own names and those of OSU, IMB and perftest.

pub mod collective;
mod effort;
pub mod route;

pub use effort::Effort;

use crate::protocol::pair::{Op, Pattern};
use route::Route;
use serde::Serialize;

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
    Everyone(Route),
}

/// Whose window, counts and default sizes a test uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    Own,
    Osu,
    Imb,
    Perftest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Test {
    pub name: &'static str,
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

const fn everyone(name: &'static str, route: Route, about: &'static str) -> Test {
    Test {
        op: Some(Op::Send),
        ..test(name, Pattern::PingPing, Shape::Everyone(route), Style::Imb, about)
    }
}

#[rustfmt::skip]
pub const TESTS: &[Test] = {
    use {Pattern::*, Shape::*, Style::*};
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
        test("PingPong", PingPong, Pair, Imb, "latency with IMB's counts and its MB/s"),
        test("PingPing", PingPing, Pair, Imb, "Both ranks send at once; the whole time"),
        test("Uniband", Stream, AllPairs, Imb, "multi-bw with IMB's counts, one window of 256 at a time"),
        test("Biband", TwoWay, AllPairs, Imb, "multi-bibw likewise"),
        everyone("Sendrecv", Route::Sendrecv, "A ring of all ranks, each sending to the next"),
        everyone("Exchange", Route::Exchange, "A ring of all ranks, each sending to both neighbours"),
        everyone("SendRecv_Replace", Route::Replace, "Sendrecv in one buffer; from here to Stencil3D, buffers are touched"),
        everyone("Unirandom", Route::Unirandom, "One-way messages between random pairs"),
        everyone("Birandom", Route::Birandom, "Two-way messages between random pairs"),
        everyone("Corandom", Route::Corandom, "A ring that is shuffled for each iteration"),
        everyone("Stencil2D", Route::Stencil2d, "Four neighbours in a grid; from 4 ranks"),
        everyone("Stencil3D", Route::Stencil3d, "Six neighbours in a grid; from 8 ranks"),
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

impl Test {
    /// Looks a test up in any letter case, with `-` and `_` alike.
    pub fn find(name: &str) -> Result<Self, String> {
        let plain = |name: &str| name.trim().to_ascii_lowercase().replace('_', "-");
        let found = TESTS.iter().find(|test| plain(test.name) == plain(name));
        found
            .copied()
            .ok_or_else(|| "no such test; `fabbench p2p --list` shows them all".to_owned())
    }

    /// Who talks to whom, in a test that is not made of pairs.
    pub fn route(&self) -> Option<Route> {
        match self.shape {
            Shape::Everyone(route) => Some(route),
            _ => None,
        }
    }

    pub fn least_ranks(&self) -> usize {
        match self.shape {
            Shape::Loaded => 4,
            Shape::Everyone(route) => route.least_ranks(),
            _ => 2,
        }
    }

    /// The first and last of the default sizes.
    pub fn size_range(&self) -> (usize, usize) {
        match self.style {
            Style::Perftest if self.pattern.is_stream() => (64 << 10, 64 << 10),
            Style::Perftest => (2, 2),
            Style::Imb => (0, 4 << 20),
            Style::Own | Style::Osu => (1, 4 << 20),
        }
    }

    /// Messages in a window.
    pub fn window(&self, size: usize) -> u64 {
        match self.style {
            _ if !self.pattern.is_stream() => 1,
            Style::Own if size <= TINY_BYTES => TINY_WINDOW,
            Style::Own => (WINDOW_BYTES / size.max(1)).clamp(1, WINDOW) as u64,
            Style::Osu | Style::Perftest => 64,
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
            Style::Osu if self.pattern.is_stream() => Some(Effort::osu(size, (100, 10), (20, 2))),
            Style::Osu => Some(Effort::osu(size, (10_000, 100), (1000, 10))),
            Style::Imb if self.route().is_some_and(Route::counts_whole_job) => {
                Some(Effort::imb(size, 100_000, 800 << 20))
            }
            Style::Imb => Some(Effort::imb(size, 1000, 40 << 20)),
            Style::Perftest => {
                let messages: u64 =
                    if self.pattern.is_stream() && op == Op::Write { 5000 } else { 1000 };
                Some(Effort::Samples { count: messages.div_ceil(window), warm_up: None })
            }
        }
    }
}
