//! One value of `results.csv`, to text and back.

use crate::{Conditions, Memory, SampleKind};

/// How a file writes its numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Notation {
    pub decimal: char,
}

impl Default for Notation {
    fn default() -> Self {
        Self { decimal: '.' }
    }
}

/// What a comma in a number means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Comma {
    Absent,
    Decimal,
    /// As in `1,234`.
    Ambiguous,
}

impl Notation {
    pub fn comma_in(number: &str) -> Comma {
        let digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        match number.trim().split_once(',') {
            Some((whole, rest)) if digits(whole) && digits(rest) => {
                let could_group = rest.len() == 3 && whole.len() <= 3 && whole != "0";
                if could_group { Comma::Ambiguous } else { Comma::Decimal }
            }
            _ => Comma::Absent,
        }
    }
}

pub(crate) trait Cell: Sized {
    fn to_cell(&self) -> String;
    fn from_cell(text: &str, notation: Notation) -> Result<Self, &'static str>;
}

/// Whether a spreadsheet would run this text, were its leading apostrophes removed.
fn looks_like_formula(text: &str) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.starts_with(['\t', '\r']) || bare.trim_start().starts_with(['=', '+', '-', '@'])
}

/// Text as a CSV cell that a spreadsheet will not run.
pub fn inert(text: &str) -> String {
    if looks_like_formula(text) { format!("'{text}") } else { text.to_owned() }
}

impl Cell for String {
    fn to_cell(&self) -> String {
        inert(self)
    }

    fn from_cell(text: &str, _: Notation) -> Result<Self, &'static str> {
        let text = text.trim();
        let original = text.strip_prefix('\'').filter(|rest| looks_like_formula(rest));
        Ok(original.unwrap_or(text).to_owned())
    }
}

impl Cell for f64 {
    fn to_cell(&self) -> String {
        self.to_string()
    }

    fn from_cell(text: &str, notation: Notation) -> Result<Self, &'static str> {
        let text = text.trim();
        let number = match notation.decimal {
            '.' => text.parse::<f64>().ok(),
            mark if !text.contains('.') => text.replace(mark, ".").parse().ok(),
            _ => None,
        };
        number
            .filter(|number| number.is_finite() && *number >= 0.0)
            .ok_or("a plain number, zero or more, without units or thousands separators")
    }
}

impl Cell for u64 {
    fn to_cell(&self) -> String {
        self.to_string()
    }

    fn from_cell(text: &str, notation: Notation) -> Result<Self, &'static str> {
        let text = text.trim();
        // A spreadsheet may add decimals, but three of them could be a thousands group.
        let whole = match text.split_once(notation.decimal) {
            Some((whole, "0" | "00")) => whole,
            _ => text,
        };
        whole.parse().or(Err("a whole number in plain digits"))
    }
}

impl Cell for SampleKind {
    fn to_cell(&self) -> String {
        self.to_string()
    }

    fn from_cell(text: &str, _: Notation) -> Result<Self, &'static str> {
        text.trim().parse().or(Err("half-round-trip, round-trip, window or operation"))
    }
}

impl Cell for Conditions {
    fn to_cell(&self) -> String {
        inert(&self.to_string())
    }

    fn from_cell(text: &str, notation: Notation) -> Result<Self, &'static str> {
        String::from_cell(text, notation).map(Self::from)
    }
}

impl Cell for Memory {
    fn to_cell(&self) -> String {
        self.to_string()
    }

    fn from_cell(text: &str, _: Notation) -> Result<Self, &'static str> {
        match text.trim() {
            "" => Ok(Self::default()),
            text => text.parse().or(Err("host, gpu or managed, or two of them as in host-to-gpu")),
        }
    }
}

impl<T: Cell> Cell for Option<T> {
    fn to_cell(&self) -> String {
        self.as_ref().map(T::to_cell).unwrap_or_default()
    }

    fn from_cell(text: &str, notation: Notation) -> Result<Self, &'static str> {
        if text.trim().is_empty() { Ok(None) } else { T::from_cell(text, notation).map(Some) }
    }
}
