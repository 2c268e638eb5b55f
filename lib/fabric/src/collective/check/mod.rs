//! Inputs, and the results that they must give, worked out from each collective's definition.
//!
//! Nothing here uses a schedule's steps or a reduction kernel, and a check takes time in proportion
//! to the rank's own data. Numbers are small integers, so float sums are exact in any order.

mod gpu;

use super::{Call, Collective, Datatype, Operator, Schedule};
use crate::{Error, ErrorKind, Result};
use std::ops::Range;

/// The unit in which bytes are left out of a check.
const WINDOW: usize = 64 << 10;

/// One rank's input and expected output, for one seed.
pub struct Check {
    call: Call,
    rank: usize,
    seed: u64,
    input: Range<usize>,
    output: Range<usize>,
    /// Above 1, most of the bytes are left out.
    one_window_in: usize,
}

/// A stretch of an input or output.
enum Piece {
    /// Bytes that one rank gives to another, or to all if there is none.
    Block { from: usize, to: Option<usize>, len: usize },
    /// This rank's numbers.
    Operands,
    /// The combined numbers at these bytes of the vector.
    Results(Range<usize>),
}

impl Check {
    /// All ranks use the same seed. A new one for each check keeps stale data from passing.
    pub fn new(schedule: &Schedule, seed: u64) -> Self {
        let (input, output) = (schedule.input(), schedule.output());
        Self { call: schedule.call, rank: schedule.rank, seed, input, output, one_window_in: 1 }
    }

    /// Writes the input, and makes every byte of the output wrong.
    ///
    /// # Panics
    /// If `buffer` is shorter than the schedule's footprint.
    pub fn prepare(&self, buffer: &mut [u8]) {
        let (input, output) = self.pieces();
        self.generate(&input, self.input.start, |at, _, bytes| {
            buffer[at..at + bytes.len()].copy_from_slice(bytes);
        });
        self.generate(&output, self.output.start, |at, _, bytes| {
            buffer[at..at + bytes.len()].copy_from_slice(bytes);
        });
        buffer[self.output.clone()].iter_mut().for_each(|byte| *byte = !*byte);
    }

    /// Fails unless the output is right and the input is as it was.
    ///
    /// # Panics
    /// If `buffer` is shorter than the schedule's footprint.
    pub fn verify(&self, buffer: &[u8]) -> Result<()> {
        let (input, output) = self.pieces();
        self.compare(&output, "result", self.output.start, buffer)?;
        self.compare(&input, "input", self.input.start, buffer)
    }

    fn compare(&self, pieces: &[Piece], what: &str, start: usize, buffer: &[u8]) -> Result<()> {
        let mut first = None;
        self.generate(pieces, start, |at, piece, expected| {
            let found = &buffer[at..at + expected.len()];
            if found != expected && first.is_none() {
                first = Some(self.mismatch(what, piece, at - start, found, expected));
            }
        });
        first.map_or(Ok(()), Err)
    }

    #[cold]
    fn mismatch(
        &self,
        what: &str,
        piece: &Piece,
        at: usize,
        found: &[u8],
        expected: &[u8],
    ) -> Error {
        let (rank, collective) = (self.rank, self.call.collective);
        let origin = match piece {
            Piece::Block { from, .. } => format!(", in the block from rank {from}"),
            _ => String::new(),
        };
        let place = format!("at byte {at}{origin}: {found:02x?} for {expected:02x?}");
        Error::new(
            ErrorKind::Transfer,
            format_args!("rank {rank}'s {what} of {collective} is wrong {place}"),
        )
    }

    /// Which bytes of its block, or of the reduced vector, a piece holds.
    fn bytes_of(&self, piece: &Piece) -> Range<usize> {
        match piece {
            Piece::Block { len, .. } => 0..*len,
            Piece::Operands => 0..self.call.size,
            Piece::Results(bytes) => bytes.clone(),
        }
    }

    /// The parts of those that are checked. All ranks choose the same.
    fn windows(&self, Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let step = WINDOW * self.one_window_in;
        (start / step * step..end).step_by(step).map(move |at| at.max(start)..end.min(at + WINDOW))
    }

    /// What the input and the output are made of.
    fn pieces(&self) -> (Vec<Piece>, Vec<Piece>) {
        use Collective::*;
        let Self { call, rank, .. } = *self;
        let all = 0..call.ranks;
        let gathered = |from| Piece::Block { from, to: None, len: call.block(from) };
        let scattered = |to| Piece::Block { from: call.root, to: Some(to), len: call.block(to) };
        let swapped =
            |from, to| Piece::Block { from, to: Some(to), len: call.block_between(from, to) };
        let (mut input, mut output) = match call.collective {
            Barrier => (vec![], vec![]),
            Bcast => (vec![gathered(call.root)], vec![gathered(call.root)]),
            Reduce | Allreduce => (vec![Piece::Operands], vec![Piece::Results(0..call.size)]),
            ReduceScatter => {
                let share = call.cut(rank, call.ranks)..call.cut(rank + 1, call.ranks);
                (vec![Piece::Operands], vec![Piece::Results(share)])
            }
            Gather | Gatherv | Allgather | Allgatherv => {
                (vec![gathered(rank)], all.map(gathered).collect())
            }
            Scatter | Scatterv => (all.map(scattered).collect(), vec![scattered(rank)]),
            Alltoall | Alltoallv => (
                all.clone().map(|to| swapped(rank, to)).collect(),
                all.map(|from| swapped(from, rank)).collect(),
            ),
        };
        match (call.collective, rank == call.root) {
            (Bcast | Scatter | Scatterv, false) => input.clear(),
            (Bcast, true) | (Reduce | Gather | Gatherv, false) => output.clear(),
            _ => {}
        }
        (input, output)
    }

    /// Shows `sink` the pieces' bytes, a word at a time, with their places from `at` on.
    fn generate(
        &self,
        pieces: &[Piece],
        mut at: usize,
        mut sink: impl FnMut(usize, &Piece, &[u8]),
    ) {
        let (unit, datatype) = (self.call.unit(), self.call.reduction.datatype);
        let (bases, increments) = self.result_terms();
        for piece in pieces {
            let bytes = self.bytes_of(piece);
            // Fixed lengths let the copies and comparisons be single instructions.
            let mut emit = |place: usize, word: [u8; 8], len: usize| match len {
                8 => sink(at + place - bytes.start, piece, &word),
                4 => sink(at + place - bytes.start, piece, &word[..4]),
                _ => sink(at + place - bytes.start, piece, &word[..len]),
            };
            for window in self.windows(bytes.clone()) {
                let indices = window.start / unit..window.end / unit;
                match *piece {
                    Piece::Block { from, to, len } => {
                        let key = mix(mix(self.seed, from), to.map_or(0, |to| to + 1));
                        for start in window.step_by(8) {
                            emit(start, mix(key, start).to_le_bytes(), (len - start).min(8));
                        }
                    }
                    Piece::Operands => indices.for_each(|index| {
                        emit(index * unit, encode(datatype, self.operand(index)), unit)
                    }),
                    Piece::Results(_) => indices.for_each(|index| {
                        emit(
                            index * unit,
                            encode(datatype, bases * self.column(index).0 + increments),
                            unit,
                        );
                    }),
                }
            }
            at += bytes.len();
        }
    }

    /// At each index the ranks hold one base plus each of the increments, in some rotation. Returns the
    /// base and the rotation. No number is zero, so a missing one changes a sum.
    fn column(&self, index: usize) -> (i64, usize) {
        let random = mix(self.seed, index);
        let magnitude = (random >> 1 & 63) as i64 + 1;
        let base = if random & 1 == 0 { magnitude } else { -magnitude - MAX_INCREMENT };
        (base, (((random >> 32) * self.call.ranks as u64) >> 32) as usize)
    }

    fn operand(&self, index: usize) -> i64 {
        let (base, rotation) = self.column(index);
        base + self.increment((self.rank + rotation) % self.call.ranks)
    }

    /// The least and the greatest increment occur once, so that one rank decides a minimum or maximum.
    fn increment(&self, place: usize) -> i64 {
        match place {
            0 => 0,
            1 => MAX_INCREMENT,
            _ => 1 + place as i64 % (MAX_INCREMENT - 1),
        }
    }

    /// A result is the first number times its base, plus the second.
    fn result_terms(&self) -> (i64, i64) {
        let increments = (0..self.call.ranks).map(|place| self.increment(place));
        match self.call.reduction.operator {
            Operator::Sum => (self.call.ranks as i64, increments.sum()),
            Operator::Min => (1, 0),
            Operator::Max => (1, increments.max().unwrap_or(0)),
        }
    }
}

/// Keeps numbers within 256, so that sums over the most ranks fit the 24 bits of an `f32`.
const MAX_INCREMENT: i64 = 128;

/// A number's bytes, at the start of a word. Wide types are scaled so that both halves matter.
pub(super) fn encode(datatype: Datatype, number: i64) -> [u8; 8] {
    let narrow = |[a, b, c, d]: [u8; 4]| [a, b, c, d, 0, 0, 0, 0];
    match datatype {
        Datatype::I32 => narrow((number as i32).to_ne_bytes()),
        Datatype::F32 => narrow((number as f32).to_ne_bytes()),
        Datatype::I64 => (number * ((1 << 32) + 1)).to_ne_bytes(),
        Datatype::F64 => ((number * ((1 << 28) + 1)) as f64).to_ne_bytes(),
    }
}

/// Bits that look random, and change with both arguments.
fn mix(key: u64, value: usize) -> u64 {
    let spread = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = spread(spread(key.wrapping_add(1)).wrapping_add(value as u64));
    spread(bits) ^ bits >> 32
}
