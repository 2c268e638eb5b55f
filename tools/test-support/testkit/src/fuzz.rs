//! A seeded mutation fuzzer, which needs neither a nightly compiler nor an instrumented build.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const MOST_KEPT: usize = 200;
const NUMBERS: &str = "0 -1 255 65536 999999999 4294967295 4294967296 9223372036854775807 \
                       18446744073709551615 18446744073709551616 1e308 1e-320 NaN inf 0.0";
const MARKS: &str = "\n\r\0\t ,;:.-+*=#@\"'[]{}()/\\%é€\u{feff}\u{a0}\u{1b}";

/// Gives `accepts` the seeds, and then `cases` mutations of them and of the mutations that it took.
///
/// # Panics
/// If `accepts` does, with the input; or if it refuses a seed, whose mutations would prove little.
pub fn fuzz(seeds: &[impl AsRef<[u8]>], cases: usize, mut accepts: impl FnMut(&[u8]) -> bool) {
    let mut attempt = |input: &[u8]| {
        catch_unwind(AssertUnwindSafe(|| accepts(input)))
            .unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
    };
    let mut kept = Vec::from_iter(seeds.iter().map(|seed| seed.as_ref().to_vec()));
    for seed in &kept {
        assert!(attempt(seed), "a seed was refused: {}", seed.escape_ascii());
    }
    let mut random = Rng::with_seed(1);
    for _ in 0..cases {
        let mut input = kept[random.usize(..kept.len())].clone();
        (0..random.u8(1..4)).for_each(|_| mutate(&mut input, &mut random));
        if attempt(&input) {
            kept.push(input);
            if kept.len() > seeds.len() + MOST_KEPT {
                kept.swap_remove(random.usize(seeds.len()..kept.len()));
            }
        }
    }
}

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(..=input.len());
    let up_to = |length: usize| at..input.len().min(at + length);
    let (place, new) = match random.u8(..8) {
        0 => (up_to(1), vec![random.u8(..)]),
        1 => (up_to(random.usize(1..5)), vec![0xff; random.usize(1..5)]),
        2 => (up_to(1 << random.u8(..10)), Vec::new()),
        3 => (at..at, input[up_to(1 << random.u8(..8))].repeat(random.usize(1..4))),
        4 => {
            let mark = random.choice(Vec::from_iter(MARKS.chars())).unwrap_or_default();
            (up_to(random.usize(..2)), mark.to_string().into())
        }
        _ => {
            let start = (at..input.len()).find(|&at| input[at].is_ascii_digit()).unwrap_or(at);
            let digits = input[start..].iter().take_while(|byte| b"0123456789.".contains(byte));
            let number = random.choice(Vec::from_iter(NUMBERS.split(' '))).unwrap_or_default();
            (start..start + digits.count(), number.into())
        }
    };
    input.splice(place, new);
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "the input was")]
    fn an_unguarded_sum_is_found() {
        super::fuzz(&["width 12"], 1000, |input| {
            let text = String::from_utf8_lossy(input);
            let width = text.strip_prefix("width ").and_then(|rest| rest.parse::<u32>().ok());
            width.map(|width| width.checked_add(1).unwrap()).is_some()
        });
    }
}
