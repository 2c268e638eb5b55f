//! The collective tests, under their own names and those of OSU and IMB.

use super::Effort;
use fabbench_fabric::collective::{Algorithm, Collective, Spread};
use fabbench_results::text;
use std::str::FromStr;

/// Whose counts, default sizes and block lengths a test uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Own,
    Osu,
    Imb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub collective: Collective,
    style: Style,
}

impl Test {
    fn all(style: Style) -> impl Iterator<Item = Self> {
        Collective::ALL.into_iter().map(move |collective| Self { collective, style })
    }

    pub fn name(self) -> String {
        let own = self.collective.name();
        let joined = own.replace('-', "_");
        match self.style {
            Style::Own => own.to_owned(),
            Style::Osu => format!("osu_{joined}"),
            Style::Imb => joined[..1].to_uppercase() + &joined[1..],
        }
    }

    /// The first and last of the default sizes.
    pub fn size_range(self) -> (usize, usize) {
        if self.style == Style::Imb { (0, 4 << 20) } else { (1, 1 << 20) }
    }

    /// The counts that the name implies.
    pub fn effort(self, size: usize) -> Option<Effort> {
        match self.style {
            Style::Own => None,
            Style::Osu => Some(Effort::osu(size, (1000, 100), (100, 10))),
            Style::Imb => Some(Effort::imb(size, 1000, 40 << 20)),
        }
    }

    /// OSU and IMB give the vector forms equal blocks.
    pub fn spread(self) -> Spread {
        if self.style == Style::Own && self.collective.is_vector() {
            Spread::Uneven
        } else {
            Spread::Even
        }
    }
}

/// What one word of `--test` stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection(pub Vec<Test>);

impl FromStr for Selection {
    type Err = &'static str;

    /// IMB's names differ from ours only by a capital, so any spelling but ours means IMB's.
    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let word = word.trim();
        if word.eq_ignore_ascii_case("all") {
            return Ok(Self(Test::all(Style::Own).collect()));
        }
        let own = Test::all(Style::Own).find(|test| test.name() == word);
        let word = word.replace('-', "_");
        let mut others = Test::all(Style::Osu).chain(Test::all(Style::Imb));
        let found = own.or_else(|| others.find(|test| test.name().eq_ignore_ascii_case(&word)));
        found
            .map(|test| Self(vec![test]))
            .ok_or("no such collective; `fabbench coll --list` shows them all")
    }
}

pub fn algorithms(collective: Collective) -> String {
    text::join(Algorithm::of(collective).map(Algorithm::name), ", ")
}

pub fn listing() -> String {
    let line =
        |[own, osu, imb]: [String; 3], last: &str| format!("{own:<16}{osu:<20}{imb:<16}{last}\n");
    let test = |collective| {
        let names =
            [Style::Own, Style::Osu, Style::Imb].map(|style| Test { collective, style }.name());
        line(names, &algorithms(collective))
    };
    line(["test", "as in OSU", "as in IMB"].map(String::from), "algorithms")
        + &Collective::ALL.map(test).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(word: &str) -> Test {
        word.parse::<Selection>().unwrap().0[0]
    }

    #[test]
    fn names_are_found_in_any_case() {
        for (word, name) in [
            ("allreduce", "allreduce"),
            (" reduce-scatter", "reduce-scatter"),
            ("Allreduce", "Allreduce"),
            ("ALLREDUCE", "Allreduce"),
            ("reduce_scatter", "Reduce_scatter"),
            ("OSU-Reduce-Scatter", "osu_reduce_scatter"),
        ] {
            assert_eq!(found(word).name(), name);
        }
        assert_eq!("All".parse::<Selection>().unwrap().0.len(), Collective::ALL.len());
        assert!("osu_bw".parse::<Selection>().is_err());
    }

    #[test]
    fn a_tools_name_brings_its_counts_and_its_equal_blocks() {
        let samples = |count, warm_up| Some(Effort::Samples { count, warm_up });
        assert_eq!(found("osu_bcast").effort(8192), samples(1000, Some(100)));
        assert_eq!(found("osu_bcast").effort(8193), samples(100, Some(10)));
        assert_eq!(found("Bcast").effort(0), samples(1000, None));
        assert_eq!(found("Bcast").effort(4 << 20), samples(10, None));
        assert_eq!(found("bcast").effort(8), None);
        let spreads = ["gatherv", "osu_gatherv", "Gatherv"].map(|word| found(word).spread());
        assert_eq!(spreads, [Spread::Uneven, Spread::Even, Spread::Even]);
    }
}
