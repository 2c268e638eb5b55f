//! The cheapest clock that all processes share.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Sixteenths of the clock's own unit, because a small packet passes in about one CPU cycle.
pub type Ticks = u64;

#[inline]
pub fn ticks() -> Ticks {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    let count = unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    let count = crate::process::now();
    count << 4
}

pub fn from_nanos(nanos: f64) -> Ticks {
    static TICKS_PER_NANO: LazyLock<f64> = LazyLock::new(|| {
        let (start, first) = both_clocks();
        std::thread::sleep(Duration::from_millis(5));
        let (end, last) = both_clocks();
        (last - first) as f64 / (end - start).as_nanos() as f64
    });
    (nanos * *TICKS_PER_NANO) as Ticks
}

/// Of several readings of both clocks, the one that was interrupted least.
fn both_clocks() -> (Instant, Ticks) {
    let readings = [(); 8].map(|()| (ticks(), Instant::now(), ticks()));
    let best = readings.into_iter().min_by_key(|(before, _, after)| after - before);
    best.map(|(_, time, after)| (time, after)).expect("there are readings")
}
