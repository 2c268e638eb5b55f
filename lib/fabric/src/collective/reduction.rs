//! Combining vectors, with the widest instructions that the CPU has.

use serde::{Deserialize, Serialize};

/// The kind of number in a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Datatype {
    /// Signed 32-bit integers, whose sums wrap.
    I32,
    /// Signed 64-bit integers, whose sums wrap.
    I64,
    /// 32-bit floats.
    #[default]
    F32,
    /// 64-bit floats.
    F64,
}

impl Datatype {
    /// Every datatype.
    pub const ALL: [Self; 4] = [Self::I32, Self::I64, Self::F32, Self::F64];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }

    /// The size of one number.
    pub fn bytes(self) -> usize {
        match self {
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

/// How two numbers become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operator {
    /// Their sum.
    #[default]
    Sum,
    /// The lesser. With a NaN it may be either.
    Min,
    /// The greater. With a NaN it may be either.
    Max,
}

impl Operator {
    /// Every operator.
    pub const ALL: [Self; 3] = [Self::Sum, Self::Min, Self::Max];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Min => "min",
            Self::Max => "max",
        }
    }
}

/// An operator on a datatype.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduction {
    /// How numbers are combined.
    pub operator: Operator,
    /// What they are.
    pub datatype: Datatype,
}

/// Combines the first vector into the second. They are aligned for their numbers, equally long and
/// a whole number of them.
pub(super) type Kernel = unsafe fn(&[u8], &mut [u8]);

impl Reduction {
    pub(super) fn kernel(self) -> Kernel {
        self.kernel_for(Width::supported().next().unwrap_or(Width::Baseline))
    }

    fn kernel_for(self, width: Width) -> Kernel {
        match self.datatype {
            Datatype::I32 => self.operator.kernel::<i32>(width),
            Datatype::I64 => self.operator.kernel::<i64>(width),
            Datatype::F32 => self.operator.kernel::<f32>(width),
            Datatype::F64 => self.operator.kernel::<f64>(width),
        }
    }
}

impl Operator {
    fn kernel<N: Number>(self, width: Width) -> Kernel {
        match self {
            Self::Sum => width.kernel::<N, { Self::Sum as u8 }>(),
            Self::Min => width.kernel::<N, { Self::Min as u8 }>(),
            Self::Max => width.kernel::<N, { Self::Max as u8 }>(),
        }
    }
}

/// The name of the instructions that reductions use on this CPU.
pub fn vector_instructions() -> &'static str {
    match Width::supported().next() {
        #[cfg(target_arch = "x86_64")]
        Some(Width::Avx512) => "avx512",
        #[cfg(target_arch = "x86_64")]
        Some(Width::Avx2) => "avx2",
        _ if cfg!(target_arch = "x86_64") => "sse2",
        _ if cfg!(target_arch = "aarch64") => "neon",
        _ => "baseline",
    }
}

#[derive(Clone, Copy, Debug)]
enum Width {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Baseline,
}

impl Width {
    /// Widest first.
    fn supported() -> impl Iterator<Item = Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f").then_some(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2").then_some(Self::Avx2),
            Some(Self::Baseline),
        ];
        all.into_iter().flatten()
    }

    fn kernel<N: Number, const OPERATOR: u8>(self) -> Kernel {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => combine_avx512::<N, OPERATOR>,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => combine_avx2::<N, OPERATOR>,
            Self::Baseline => combine::<N, OPERATOR>,
        }
    }
}

/// A type for which any bytes are a value.
trait Number: Copy + PartialOrd {
    const PLUS: fn(Self, Self) -> Self;
}

impl Number for i32 {
    const PLUS: fn(Self, Self) -> Self = Self::wrapping_add;
}

impl Number for i64 {
    const PLUS: fn(Self, Self) -> Self = Self::wrapping_add;
}

impl Number for f32 {
    const PLUS: fn(Self, Self) -> Self = |a, b| a + b;
}

impl Number for f64 {
    const PLUS: fn(Self, Self) -> Self = |a, b| a + b;
}

/// The compiler vectorises this loop for each function that it is inlined into.
///
/// # Safety
/// As [`Kernel`] says.
#[inline(always)]
unsafe fn combine<N: Number, const OPERATOR: u8>(from: &[u8], into: &mut [u8]) {
    let count = into.len() / size_of::<N>();
    // SAFETY: the caller vouches for length and alignment, and any bytes are a `Number`.
    let (from, into) = unsafe {
        (
            std::slice::from_raw_parts(from.as_ptr().cast::<N>(), count),
            std::slice::from_raw_parts_mut(into.as_mut_ptr().cast::<N>(), count),
        )
    };
    for (into, &from) in into.iter_mut().zip(from) {
        *into = if OPERATOR == Operator::Sum as u8 {
            N::PLUS(*into, from)
        } else if OPERATOR == Operator::Min as u8 {
            if from < *into { from } else { *into }
        } else if from > *into {
            from
        } else {
            *into
        };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn combine_avx512<N: Number, const OPERATOR: u8>(from: &[u8], into: &mut [u8]) {
    // SAFETY: the caller's promise is the same.
    unsafe { combine::<N, OPERATOR>(from, into) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn combine_avx2<N: Number, const OPERATOR: u8>(from: &[u8], into: &mut [u8]) {
    // SAFETY: the caller's promise is the same.
    unsafe { combine::<N, OPERATOR>(from, into) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;
    use crate::collective::check::encode;

    fn vector(datatype: Datatype, numbers: impl Iterator<Item = i64>) -> Buffer {
        let bytes: Vec<u8> =
            numbers.flat_map(|n| encode(datatype, n).into_iter().take(datatype.bytes())).collect();
        let mut buffer = Buffer::new(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        buffer
    }

    #[test]
    fn every_width_that_this_cpu_has_gives_the_same_answers() {
        let (left, right) = (|at: i64| at * 7 % 23 - 11, |at: i64| at * 5 % 19 - 9);
        let answers = [|a, b| a + b, i64::min, i64::max];
        for (operator, answer) in Operator::ALL.into_iter().zip(answers) {
            for (datatype, count) in Datatype::ALL.into_iter().flat_map(|d| [(d, 1), (d, 211)]) {
                let expected = vector(datatype, (0..count).map(|at| answer(left(at), right(at))));
                for width in Width::supported() {
                    let from = vector(datatype, (0..count).map(left));
                    let mut into = vector(datatype, (0..count).map(right));
                    // SAFETY: the CPU has this width, and buffers are page-aligned.
                    unsafe { Reduction { operator, datatype }.kernel_for(width)(&from, &mut into) };
                    assert!(*into == *expected, "{operator:?} of {datatype:?} with {width:?}");
                }
            }
        }
    }
}
