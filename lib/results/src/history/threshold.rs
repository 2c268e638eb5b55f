//! The smallest change that matters, which a history takes from the commands that fill it.

use std::collections::HashMap;

use super::History;

/// In percent.
pub const DEFAULT_THRESHOLD_PCT: f64 = 5.0;

/// Reads a percentage such as `5%` or `5`.
pub fn parse_threshold(text: &str) -> Result<f64, String> {
    let (number, has_sign) = text.strip_suffix('%').map_or((text, false), |rest| (rest, true));
    match number.trim().parse::<f64>() {
        Ok(value) if value > 0.0 && value < 1.0 && !has_sign => Err(format!(
            "that could be a fraction or a percentage; write {value}% or {}%",
            (value * 1e8).round() / 1e6
        )),
        Ok(value) if value > 0.0 && value < 100.0 => Ok(value),
        _ => Err("write a percentage above 0 and below 100, such as 5%".into()),
    }
}

pub(super) fn given_in(command: &[String]) -> Option<f64> {
    let mut words = command.iter().flat_map(|word| word.splitn(2, '='));
    words.find(|word| *word == "--threshold")?;
    parse_threshold(words.next()?).ok()
}

impl History {
    /// The smallest threshold among the last runs of `p2p` and `coll`, so that a verdict on the
    /// whole history never passes what one of them called a regression.
    pub fn threshold_pct(&self) -> f64 {
        let counted = self.runs.iter().filter(|run| !self.is_excluded(run));
        let last: HashMap<_, _> = counted.map(|run| (&run.subcommand, run.threshold_pct)).collect();
        let given = last.into_values().map(|given| given.unwrap_or(DEFAULT_THRESHOLD_PCT));
        given.reduce(f64::min).unwrap_or(DEFAULT_THRESHOLD_PCT)
    }
}
