//! The file that perftest writes with `--out_json`.
//!
//! Older versions leave out the quotes and add commas, so that it is not JSON. Both forms are read
//! as a flat list of names and values.

use std::collections::HashMap;

use super::columns::Column;
use super::{Log, MEBIBYTE_IN_MB, perftest};
use crate::formulas::MB_S_PER_GBIT_S;

type Results<'a> = HashMap<&'a str, &'a str>;

pub(super) fn is_json(text: &str) -> bool {
    let start = text.trim_start().strip_prefix('{');
    start.is_some_and(|rest| rest.trim_start().trim_start_matches('"').starts_with("test_info"))
}

pub(super) fn read(log: &mut Log, text: &str) -> Result<(), String> {
    let mut results = Results::new();
    let mut line = 1;
    for part in text.split_inclusive([',', '\n', '{', '}']) {
        if let Some((name, value)) = part.split_once(':') {
            let [name, value] = [name, value].map(|text| text.trim_matches(is_syntax));
            let words = |text: &str| text.replace('_', " ");
            if name == "test" {
                perftest::begin(log, &words(value));
            } else if name == "results" || !results.is_empty() {
                results.insert(name, value);
            } else {
                perftest::read_fact(log, &words(name), value);
            }
        }
        if part.ends_with('}') && !results.is_empty() {
            add_row(log, &std::mem::take(&mut results), line)?;
        }
        line += usize::from(part.ends_with('\n'));
    }
    Ok(())
}

fn is_syntax(c: char) -> bool {
    c.is_whitespace() || matches!(c, '"' | ',' | '{' | '}')
}

fn add_row(log: &mut Log, results: &Results, line: usize) -> Result<(), String> {
    if !results.contains_key("MsgSize") {
        return Err("the results name no message size; run perftest without --output".into());
    }
    let mut known = vec![
        ("MsgSize", Column::Size),
        ("n_iterations", Column::Samples),
        ("t_min", Column::Min),
        ("t_max", Column::Max),
        ("t_typical", Column::Median),
        ("t_avg", Column::Mean),
        ("percentile_99", Column::P99),
        ("percentile_99.9", Column::P999),
        ("MsgRate", Column::Rate(1e6)),
    ];
    if results.contains_key("BW_average") {
        let unit = bandwidth_unit(results).ok_or(
            "BW_average does not fit MsgSize and MsgRate, so its unit is unknown; use what \
             perftest printed instead",
        )?;
        known.push(("BW_average", Column::Bandwidth(unit)));
    }
    let present =
        known.into_iter().filter_map(|(name, column)| Some((*results.get(name)?, column)));
    let (cells, columns): (Vec<_>, _) = present.unzip();
    if let Some(block) = log.block() {
        (block.columns, block.unfinished) = (columns, false);
    }
    log.row(&cells.join(" "), line).map(drop)
}

/// The file does not say whether `--report_gbits` was given. The message rate tells, since the
/// two units differ by a factor of 119.
fn bandwidth_unit(results: &Results) -> Option<f64> {
    let number = |name| results.get(name)?.parse::<f64>().ok();
    let (printed, mb_s) = (number("BW_average")?, number("MsgRate")? * number("MsgSize")?);
    let fits = |unit: &f64| printed == 0.0 || (0.2..5.0).contains(&(printed * unit / mb_s));
    [MEBIBYTE_IN_MB, MB_S_PER_GBIT_S].into_iter().find(fits)
}
