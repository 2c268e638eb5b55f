//! Durations: recorded quickly, stored compactly.

use base64::{Engine, engine::general_purpose::STANDARD};
use hdrhistogram::serialization::{Deserializer, Serializer, V2Serializer};
use serde::{Deserialize, Serialize, de::Error};

pub(crate) type Histogram = hdrhistogram::Histogram<u64>;

const SIGNIFICANT_FIGURES: u8 = 3;
const PICOS_PER_NANO: u64 = 1000;

/// Collects durations inside a timed loop. Holds about 360 KiB: make one and [`reset`] it.
///
/// [`reset`]: Recorder::reset
#[derive(Debug, Clone)]
pub struct Recorder {
    nanos: Histogram,
    min: u64,
    max: u64,
    sum: u128,
}

impl Recorder {
    /// An empty recorder with room for every `u64` of picoseconds, so nothing is ever clamped.
    pub fn new() -> Self {
        let nanos = Histogram::new_with_bounds(1, u64::MAX / PICOS_PER_NANO, SIGNIFICANT_FIGURES)
            .expect("the bounds are valid constants");
        let mut recorder = Self { nanos, min: 0, max: 0, sum: 0 };
        recorder.reset();
        recorder
    }

    /// Forgets all samples and writes every bucket, so that recording takes no page fault.
    pub fn reset(&mut self) {
        // Without this, the compiler may drop the writes to freshly zeroed memory.
        std::hint::black_box(&mut self.nanos).reset();
        (self.min, self.max, self.sum) = (u64::MAX, 0, 0);
    }

    /// Records one duration. Never allocates.
    #[inline]
    pub fn record_picos(&mut self, picos: u64) {
        self.nanos.saturating_record(picos.saturating_add(PICOS_PER_NANO / 2) / PICOS_PER_NANO);
        self.min = self.min.min(picos);
        self.max = self.max.max(picos);
        self.sum += u128::from(picos);
    }

    /// How many durations were recorded since the last reset.
    #[inline]
    pub fn count(&self) -> u64 {
        self.nanos.len()
    }

    /// A compact copy of what was recorded.
    pub fn samples(&self) -> Samples {
        Samples {
            count: self.count(),
            min_picos: self.min,
            max_picos: self.max,
            sum_picos: self.sum,
            nanos: Packed::of(&self.nanos),
        }
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

/// Recorded durations in a few KiB: a histogram, with the exact count, extremes and sum.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    count: u64,
    min_picos: u64,
    max_picos: u64,
    #[serde(with = "crate::wide")]
    sum_picos: u128,
    nanos: Packed,
}

impl Samples {
    /// The number of samples.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The shortest sample.
    pub fn min_picos(&self) -> Option<u64> {
        (self.count > 0).then_some(self.min_picos)
    }

    /// The longest sample.
    pub fn max_picos(&self) -> Option<u64> {
        (self.count > 0).then_some(self.max_picos)
    }

    /// The sum of all samples.
    pub fn sum_picos(&self) -> u128 {
        self.sum_picos
    }

    /// The exact mean.
    pub fn mean_picos(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum_picos as f64 / self.count as f64)
    }

    /// The standard deviation, to three figures.
    pub fn deviation_picos(&self) -> Option<f64> {
        (self.count > 0).then(|| self.histogram().stdev() * PICOS_PER_NANO as f64)
    }

    /// The sample at a percentile, to three figures and never outside the exact extremes.
    ///
    /// Above the median, gives `None` unless a whole sample lies beyond the percentile.
    pub fn percentile_picos(&self, percent: f64) -> Option<u64> {
        let nanos = percentile_nanos(&self.histogram(), percent)?;
        Some(nanos.saturating_mul(PICOS_PER_NANO).max(self.min_picos).min(self.max_picos))
    }

    /// Adds another's samples to these.
    pub fn merge(&mut self, other: &Self) {
        let mut nanos = self.histogram();
        add(&mut nanos, &other.histogram());
        self.nanos = Packed::of(&nanos);
        self.count = self.count.saturating_add(other.count);
        self.min_picos = self.min_picos.min(other.min_picos);
        self.max_picos = self.max_picos.max(other.max_picos);
        self.sum_picos = self.sum_picos.saturating_add(other.sum_picos);
    }

    pub(crate) fn histogram(&self) -> Histogram {
        self.nanos.unpack().expect("checked when it was packed or received")
    }
}

impl Default for Samples {
    fn default() -> Self {
        let nanos = Packed::of(&growing_histogram());
        Self { count: 0, min_picos: u64::MAX, max_picos: 0, sum_picos: 0, nanos }
    }
}

/// Collects durations in picoseconds.
impl FromIterator<u64> for Samples {
    fn from_iter<I: IntoIterator<Item = u64>>(picos: I) -> Self {
        let mut recorder = Recorder::new();
        picos.into_iter().for_each(|sample| recorder.record_picos(sample));
        recorder.samples()
    }
}

pub(crate) fn growing_histogram() -> Histogram {
    Histogram::new(SIGNIFICANT_FIGURES).expect("the precision is a valid constant")
}

pub(crate) fn add(total: &mut Histogram, part: &Histogram) {
    total.auto(true);
    total.add(part).expect("a growing histogram takes any value");
}

pub(crate) fn percentile_nanos(nanos: &Histogram, percent: f64) -> Option<u64> {
    let count = nanos.len() as f64;
    let beyond = count * (100.0 - percent) / 100.0;
    if nanos.is_empty() || (percent > 50.0 && beyond < 1.0 - 1e-9) {
        return None;
    }
    // HdrHistogram's C and Python readers take the nearest rank, where the crate rounds up.
    let rank = (percent * count / 100.0).round().max(1.0);
    Some(nanos.value_at_quantile((rank - 0.5) / count))
}

/// Reads HdrHistogram's uncompressed V2 encoding. The crate allocates whatever a header asks for,
/// so the header must first agree with the data and with how histograms are recorded here.
pub(crate) fn decode(mut bytes: &[u8]) -> Option<Histogram> {
    let (header, counts) = bytes.split_first_chunk::<40>()?;
    let word = |index: usize| u32::from_be_bytes(header.as_chunks().0[index]);
    let (length, figures, lowest) = (word(1), word(3), [word(4), word(5)]);
    let ours = figures == u32::from(SIGNIFICANT_FIGURES) && lowest == [0, 1];
    (ours && length as usize == counts.len()).then_some(())?;
    Deserializer::new().deserialize(&mut bytes).ok()
}

/// A histogram in HdrHistogram's V2 encoding.
#[derive(Debug, Clone, PartialEq)]
struct Packed(Box<[u8]>);

impl Packed {
    fn of(nanos: &Histogram) -> Self {
        // Only as wide as the largest sample, so that unpacking is cheap.
        let mut narrow = growing_histogram();
        add(&mut narrow, nanos);
        let mut bytes = Vec::new();
        V2Serializer::new().serialize(&narrow, &mut bytes).expect("counts stay below 2^63");
        Self(bytes.as_slice().into())
    }

    fn unpack(&self) -> Option<Histogram> {
        decode(&self.0)
    }
}

impl Serialize for Packed {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?).map_err(Error::custom)?;
        let packed = Self(bytes.into());
        packed.unpack().map(|_| packed).ok_or_else(|| Error::custom("damaged histogram"))
    }
}
