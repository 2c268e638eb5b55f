//! Figures and users' text as people read them.

pub use crate::cell::inert;

/// A size as the command line writes it: `8`, `4K`, `1M`.
pub fn size(bytes: u64) -> String {
    [(30, "G"), (20, "M"), (10, "K")]
        .into_iter()
        .find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift)
        .map_or_else(|| bytes.to_string(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

/// A figure with at least four significant digits and no exponent.
pub fn figure(value: f64) -> String {
    let magnitude = if value.is_normal() { value.abs().log10().floor() } else { 3.0 };
    format!("{value:.*}", (3.0 - magnitude).clamp(0.0, 7.0) as usize)
}

/// A count with its noun: `1 run`, `2 runs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl AsRef<str>>, shown: usize) -> String {
    let mut items = items.into_iter();
    let first = join(items.by_ref().take(shown), ", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Text on one line, with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Joins the parts that are not empty.
pub fn join(parts: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> String {
    let parts: Vec<_> = parts.into_iter().collect();
    let filled: Vec<&str> = parts.iter().map(AsRef::as_ref).filter(|p| !p.is_empty()).collect();
    filled.join(separator)
}
