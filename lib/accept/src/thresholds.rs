//! What a link must reach: by its line rate, by the other links, and by the spec.

use std::collections::BTreeMap;

use statrs::statistics::{Data, Median, OrderStatistics};

use crate::line_rate::LEAST_PERCENT;
use crate::matrix::{Cell, Matrix, State};
use crate::{Evidence, Link, Metric, Plan, Reading, Wiring};

/// A link may trail its peers by this many median absolute deviations...
const DEVIATIONS: f64 = 6.0;
/// ...within these bounds. A noisy first pass then causes retests, and hides nothing.
const MARGIN: (f64, f64) = (0.07, 0.12);
/// Reference links, measured alone, set the standard if they beat loaded links by this factor.
const REFERENCE_LEAD: f64 = 1.05;
const LATENCY_FACTOR: f64 = 2.1;
/// Each further switch may add at most this share of the shortest links' latency to the standard,
/// so that links which are all slow cannot set their own.
const MOST_LATENCY_PER_SWITCH: f64 = 0.5;

/// The limits for one metric on one rail.
#[derive(Debug)]
pub(crate) struct Thresholds<'a> {
    pub rail: usize,
    pub metric: Metric,
    wiring: Option<&'a Wiring>,
    /// By host, in this metric's unit.
    expected: Option<Vec<f64>>,
    /// The share of the expected rate that a link must reach.
    least_share: Option<f64>,
    /// The figure of a good link, over its expected rate if that is known.
    typical: Option<f64>,
    /// The latency of a good link, by the number of switches that it crosses.
    typical_by_switches: BTreeMap<u16, f64>,
    /// The limit, over the figure of a good link.
    tolerance: f64,
    spec_limit: Option<f64>,
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(Vec::from_iter(values)).median()
}

impl<'a> Thresholds<'a> {
    pub fn new(plan: &'a Plan, evidence: &Evidence, rail: usize, metric: Metric) -> Self {
        let mut thresholds = Self {
            rail,
            metric,
            wiring: plan.wiring.as_ref(),
            expected: None,
            least_share: None,
            typical: None,
            typical_by_switches: BTreeMap::new(),
            tolerance: 1.0,
            spec_limit: None,
        };
        let (matrix, terms) = (evidence.matrices.get(&(rail, metric)), plan.terms(rail));
        match metric {
            Metric::OneWay | Metric::TwoWay => thresholds.set_bandwidth(plan, evidence, matrix),
            Metric::Latency if !plan.oversubscribed => {
                (thresholds.tolerance, thresholds.spec_limit) =
                    (LATENCY_FACTOR, terms.max_median_us);
                matrix.into_iter().for_each(|matrix| thresholds.set_latency(matrix));
            }
            Metric::Tail if !plan.oversubscribed => thresholds.spec_limit = terms.max_p99_us,
            _ => {}
        }
        thresholds
    }

    fn set_latency(&mut self, matrix: &Matrix) {
        self.typical = self.first_figures(matrix).map(|mut figures| figures.lower_quartile());
        let Some(wiring) = self.wiring else { return };
        let mut by_switches = BTreeMap::<u16, Vec<f64>>::new();
        for (link, cell) in matrix.measured().filter(|(_, cell)| cell.first > 0.0) {
            if let Some(switches) = wiring.switches_between(link) {
                by_switches.entry(switches).or_default().push(cell.first.into());
            }
        }
        let mut shortest = None;
        for (switches, figures) in by_switches.into_iter().filter(|(_, figures)| figures.len() > 1)
        {
            let own = Data::new(figures).lower_quartile();
            let (fewest, least) = *shortest.get_or_insert((switches, own));
            let most = least * (1.0 + MOST_LATENCY_PER_SWITCH * f64::from(switches - fewest));
            self.typical_by_switches.insert(switches, own.min(most));
        }
    }

    fn set_bandwidth(&mut self, plan: &Plan, evidence: &Evidence, matrix: Option<&Matrix>) {
        let (rail, terms) = (self.rail, plan.terms(self.rail));
        let (ways, spec_limit) = match self.metric {
            Metric::OneWay => (1.0, terms.min_bandwidth_gbps),
            _ => (2.0, terms.min_two_way_gbps),
        };
        self.spec_limit = spec_limit.filter(|_| rail != plan.layout.all_rails());
        self.expected = plan.layout.expected_gbps(rail);
        self.expected.iter_mut().flatten().for_each(|gbps| *gbps *= ways);
        let percent = terms.min_percent_of_expected.unwrap_or(LEAST_PERCENT);
        self.least_share = self.expected.as_ref().map(|_| self.metric.least_share(percent));

        let Some(mut figures) = matrix.and_then(|matrix| self.first_figures(matrix)) else {
            return;
        };
        // The upper quartile is still a good link's figure when most links touch a bad host.
        let (good, middle) = (figures.upper_quartile(), figures.median());
        let deviation = median(figures.iter().map(|figure| (figure - middle).abs())) / middle;
        let margin = (DEVIATIONS * deviation).clamp(MARGIN.0, MARGIN.1);
        let below = terms.max_percent_below_peers.unwrap_or(margin * 100.0);
        self.tolerance = self.metric.least_share(100.0 - below);
        let references = evidence.references.iter().filter(|(link, _)| link.rail == rail);
        let alone = median(references.map(|&(link, gbps)| gbps / self.scale(link)));
        let leads = self.metric == Metric::OneWay && alone > good * REFERENCE_LEAD;
        self.typical = Some(if leads { alone } else { good });
    }

    fn first_figures(&self, matrix: &Matrix) -> Option<Data<Vec<f64>>> {
        let firsts = matrix.measured().filter(|(_, cell)| cell.first > 0.0);
        let figures =
            Vec::from_iter(firsts.map(|(link, cell)| f64::from(cell.first) / self.scale(link)));
        (figures.len() > 1).then(|| Data::new(figures))
    }

    pub fn expected(&self, link: Link) -> Option<f64> {
        self.expected.as_ref().map(|by_host| by_host[link.from].min(by_host[link.to]))
    }

    /// Makes links of different rates comparable.
    pub fn scale(&self, link: Link) -> f64 {
        self.expected(link).filter(|&gbps| gbps > 0.0).unwrap_or(1.0)
    }

    /// What a good link reaches in this one's place.
    pub fn typical(&self, link: Link) -> Option<f64> {
        let wiring = self.wiring.filter(|_| !self.typical_by_switches.is_empty());
        let switches = wiring.and_then(|wiring| wiring.switches_between(link));
        let latency = switches.and_then(|switches| self.typical_by_switches.get(&switches));
        latency.copied().or(self.typical.map(|typical| typical * self.scale(link)))
    }

    /// A figure over that of a good link, turned so that less is worse.
    pub fn share_of_typical(&self, link: Link, figure: f64) -> f64 {
        let ratio = self.typical(link).map_or(1.0, |typical| figure / typical);
        if self.metric.is_latency() { ratio.recip() } else { ratio }
    }

    /// The limits by the line rate, by the other links and by the spec.
    pub fn limits(&self, link: Link) -> [Option<f64>; 3] {
        let least_share =
            self.expected(link).zip(self.least_share).map(|(gbps, share)| gbps * share);
        [least_share, self.typical(link).map(|typical| typical * self.tolerance), self.spec_limit]
    }

    fn misses(&self, figure: f64, limit: f64) -> bool {
        if self.metric.is_latency() { figure > limit } else { figure < limit }
    }

    pub fn passes(&self, link: Link, figure: f32) -> bool {
        !self.limits(link).into_iter().flatten().any(|limit| self.misses(figure.into(), limit))
    }

    /// Corrupted data is judged apart, since it proves that a link carries something.
    pub fn accepts(&self, link: Link, reading: &Reading) -> bool {
        let figure = reading.figure(self.metric);
        !reading.is_broken() && figure.is_none_or(|figure| self.passes(link, figure as f32))
    }

    pub fn fails(&self, link: Link, cell: Cell) -> bool {
        cell.state == State::Broken
            || cell.state == State::Measured && !self.passes(link, cell.best)
    }

    /// Whether a link passes, and is nearer to good links than to their limit.
    pub fn is_sound(&self, link: Link, cell: Cell) -> bool {
        let halfway = self.typical(link).map(|typical| typical * (1.0 + self.tolerance) / 2.0);
        cell.state == State::Measured
            && self.passes(link, cell.best)
            && !halfway.is_some_and(|limit| self.misses(cell.best.into(), limit))
    }

    /// The limits that a figure misses, in words.
    pub fn missed(&self, link: Link, figure: f64) -> Vec<String> {
        let against = |standard: Option<f64>, whose: &str| {
            let standard = standard.unwrap_or(figure);
            format!(
                "{:.0}% of the {} {whose}",
                figure / standard * 100.0,
                self.metric.show(standard)
            )
        };
        let words = [
            against(self.expected(link), "that the hardware allows"),
            against(self.typical(link), "of good links"),
            against(self.spec_limit, "in the spec"),
        ];
        let missed = |limit: &Option<f64>| limit.is_some_and(|limit| self.misses(figure, limit));
        self.limits(link)
            .iter()
            .zip(words)
            .filter(|(limit, _)| missed(limit))
            .map(|(_, words)| words)
            .collect()
    }

    /// The rules behind [`limits`](Self::limits), in words.
    pub fn rules(&self, link: Link) -> [String; 3] {
        let share = |share: f64, of: Option<f64>| {
            format!(" ({:.0}% of {})", share * 100.0, self.metric.show(of.unwrap_or_default()))
        };
        let mut reasons = [
            share(self.least_share.unwrap_or_default(), self.expected(link)),
            share(self.tolerance, self.typical(link)),
            String::new(),
        ]
        .into_iter();
        self.limits(link).map(|limit| {
            let reason = reasons.next().unwrap_or_default();
            limit.map_or("not judged".to_owned(), |limit| self.metric.show(limit) + &reason)
        })
    }
}
