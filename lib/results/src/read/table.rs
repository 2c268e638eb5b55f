//! `results.csv`, as fabbench writes it or a spreadsheet saves it again.

use csv::StringRecord;

use crate::cell::{Comma, Notation};
use crate::row::Setter;
use crate::text::count;
use crate::{Row, SampleKind, catalog};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header may be, below titles and blank rows.
const HEADER_SEARCH_LINES: usize = 50;

pub(super) struct Table {
    pub rows: Vec<Row>,
    /// Whether the text ends in the middle of a row.
    pub cut_off: bool,
    /// Whether it has the column `conditions`.
    pub has_conditions: bool,
}

/// Reads the rows. If `interrupted`, a last line without its line end is not whole.
pub(super) fn parse(text: &str, interrupted: bool) -> Result<Table, String> {
    let (offset, separator) = find_header(text)
        .ok_or("no header with the columns test and size_bytes: this is not a results.csv")?;
    let lines_above = text[..offset].matches('\n').count() as u64;
    let all_records = || records(&text[offset..], separator);
    let header = all_records().next().unwrap_or_default();
    let setters = setters(&header)?;
    let data = || all_records().filter(|record| holds_data(record, &header));
    // Between commas, a decimal comma needs quotes.
    let may_have_commas = separator != b',' || text.contains('"');
    let notation =
        if may_have_commas { notation(data(), &header, separator) } else { Notation::default() };

    let open_ended = !text.ends_with(['\n', '\r']);
    let (mut records, mut rows, mut cut_off) = (data().peekable(), Vec::new(), false);
    while let Some(record) = records.next() {
        if open_ended && records.peek().is_none() && (interrupted || record.len() < header.len()) {
            cut_off = true;
            break;
        }
        let line = lines_above + record.position().map_or(0, csv::Position::line);
        let row = read_row(&record, &header, &setters, notation);
        rows.push(row.map_err(|why| format!("line {line}: {why}"))?);
    }
    let has_conditions = header.iter().any(|heading| column_name(heading) == "conditions");
    Ok(Table { rows, cut_off, has_conditions })
}

/// The header's offset and separator.
pub(super) fn find_header(text: &str) -> Option<(usize, u8)> {
    let mut offset = 0;
    for line in text.split_inclusive(['\n', '\r']).take(HEADER_SEARCH_LINES) {
        let has_names = |separator: &u8| {
            let names: Vec<_> = line.split(char::from(*separator)).map(column_name).collect();
            ["test", "size_bytes"].iter().all(|name| names.iter().any(|found| found == name))
        };
        if let Some(separator) = SEPARATORS.into_iter().find(has_names) {
            return Some((offset, separator));
        }
        offset += line.len();
    }
    None
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    // Valid text in memory, of any row length, cannot fail to parse.
    builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok)
}

fn column_name(heading: &str) -> String {
    heading.trim().trim_matches('"').trim().to_lowercase().replace([' ', '-'], "_")
}

fn setters(header: &StringRecord) -> Result<Vec<Option<Setter>>, String> {
    let mut seen = vec![false; Row::COLUMNS.len()];
    let setter = |name: String| match Row::COLUMNS.iter().position(|column| *column == name) {
        Some(index) if std::mem::replace(&mut seen[index], true) => {
            Err(format!("the column {name} appears twice; remove one"))
        }
        index => Ok(index.map(|index| Row::SETTERS[index])),
    };
    header.iter().map(column_name).map(setter).collect()
}

/// False for blank rows, a spreadsheet's totals, and the header of a second file pasted below.
fn holds_data(record: &StringRecord, header: &StringRecord) -> bool {
    let is_total = |cell: &str| {
        ["total", "grand total", "sum", "average"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(cell))
    };
    let first = record.iter().map(str::trim).find(|cell| !cell.is_empty());
    first.is_some_and(|cell| !is_total(cell)) && record != header
}

/// A file has decimal commas if its figures hold commas, unless those could group thousands.
fn notation(
    mut records: impl Iterator<Item = StringRecord>,
    header: &StringRecord,
    separator: u8,
) -> Notation {
    let is_figure = |name: String| ["_us", "_s", "_pct"].iter().any(|unit| name.ends_with(unit));
    let columns: Vec<bool> = header.iter().map(column_name).map(is_figure).collect();
    let decimal_comma = |cell: &str| match Notation::comma_in(cell) {
        Comma::Decimal => true,
        Comma::Ambiguous => separator == b';',
        Comma::Absent => false,
    };
    let commas = records.any(|record| {
        record.iter().zip(&columns).any(|(cell, is_figure)| *is_figure && decimal_comma(cell))
    });
    Notation { decimal: if commas { ',' } else { '.' } }
}

fn read_row(
    record: &StringRecord,
    header: &StringRecord,
    setters: &[Option<Setter>],
    notation: Notation,
) -> Result<Row, String> {
    let surplus = record.iter().skip(header.len()).any(|cell| !cell.trim().is_empty());
    let named = || header.iter().filter(|name| !name.trim().is_empty()).count();
    if surplus || (record.len() < header.len() && record.len() < named()) {
        let (found, wanted) = (count(record.len(), "cell"), header.len());
        return Err(format!("{found} under {wanted} headings; mend or remove the line"));
    }
    let mut row = Row::default();
    for ((cell, name), setter) in record.iter().zip(header).zip(setters) {
        if let Some(set) = setter {
            set(&mut row, cell, notation)
                .map_err(|wanted| format!("{} is \"{cell:.40}\"; write {wanted}", name.trim()))?;
        }
    }
    if row.test.is_empty() {
        return Err("the test's name is empty; fill it in or remove the line".into());
    }
    row.sample = row.sample.or_else(|| implied_sample(&row));
    Ok(row)
}

/// What a sample is, in a file that has only the basic columns.
fn implied_sample(row: &Row) -> Option<SampleKind> {
    if row.window.is_some() {
        return Some(SampleKind::Window);
    }
    match (catalog::find(&row.test)?.sample, row.op.to_lowercase().as_str()) {
        (SampleKind::HalfRoundTrip, "read" | "fetch-add" | "cmp-swap") => {
            Some(SampleKind::RoundTrip)
        }
        (kind, _) => Some(kind),
    }
}
