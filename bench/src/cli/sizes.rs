//! Message sizes as users type them.

use fabbench_results::text;
use std::str::FromStr;

const LARGEST: usize = 64 << 30;
const MOST: usize = 4096;

/// Distinct sizes in bytes, smallest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

impl Sizes {
    /// `first`, doubling up to `last`. After 0 comes 1.
    pub fn doubling(first: usize, last: usize) -> Self {
        Self(
            std::iter::successors(Some(first), |size| Some((size * 2).max(1)))
                .take_while(|&size| size <= last)
                .collect(),
        )
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut sizes = Vec::new();
        for item in list.split(',') {
            let (first, last) = item.split_once(':').unwrap_or((item, item));
            let range = Self::doubling(parse_size(first)?, parse_size(last)?);
            if range.0.is_empty() {
                return Err(format!("the range {item} runs backwards"));
            }
            sizes.extend(range.0);
        }
        sizes.sort_unstable();
        sizes.dedup();
        if sizes.len() > MOST {
            Err(format!("at most {MOST} sizes can be measured in one run"))
        } else {
            Ok(Self(sizes))
        }
    }
}

/// Parses `8`, `4K`, `64KB` or `1MiB`. All the units are powers of 1024.
pub fn parse_size(size: &str) -> Result<usize, String> {
    let size = size.trim();
    let (digits, unit) =
        size.split_at(size.find(|c: char| !c.is_ascii_digit()).unwrap_or(size.len()));
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        _ if digits.is_empty() => None,
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let shift =
        shift.ok_or_else(|| format!("'{size}' is not a size; write it like 8, 4K, 1M or 1:4M"))?;
    (digits.parse::<usize>().ok())
        .filter(|&number| number <= LARGEST >> shift)
        .map(|number| number << shift)
        .ok_or_else(|| format!("{size} is above the limit of {}", text::size(LARGEST as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(list: &str) -> Result<Vec<usize>, String> {
        list.parse::<Sizes>().map(|sizes| sizes.0)
    }

    #[test]
    fn ranges_double_and_lists_are_sorted() {
        assert_eq!(sizes("0:4").unwrap(), [0, 1, 2, 4]);
        assert_eq!(sizes("3:20").unwrap(), [3, 6, 12]);
        assert_eq!(sizes("4k, 8,1MiB,4096B,5G").unwrap(), [8, 4096, 1 << 20, 5 << 30]);
        assert_eq!(sizes("1:4M").unwrap().len(), 23);
    }

    #[test]
    fn mistakes_are_named() {
        assert!(sizes("4M:1").unwrap_err().contains("backwards"));
        assert!(sizes("65G").unwrap_err().contains("limit of 64G"));
        assert!(sizes("99999999999999999999999").unwrap_err().contains("limit"));
        for bad in ["", "8,", "K", "-1", "1.5K", "4T", "1:2:4", "é"] {
            assert!(sizes(bad).unwrap_err().contains("is not a size"), "{bad}");
        }
    }
}
