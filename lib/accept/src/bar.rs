//! What a link must reach: by physics, by the other links, and by the contract.

use statrs::statistics::{Data, Median, OrderStatistics};

use crate::evidence::{Cell, Grid, State};
use crate::physics::LEAST_PERCENT;
use crate::{Evidence, Link, Plan, Test};

/// A link may trail its peers by this many median absolute deviations...
const DEVIATIONS: f64 = 6.0;
/// ...within these bounds. A noisy first pass then causes retests, and hides nothing.
const MARGIN: (f64, f64) = (0.07, 0.12);
/// Links alone must beat links in company by this factor to set the standard.
const CONTROL_LEAD: f64 = 1.05;
const LATENCY_FACTOR: f64 = 2.1;

/// The criteria for one test on one rail.
#[derive(Debug)]
pub(crate) struct Bar {
    pub test: Test,
    /// By host, in this test's terms.
    expected: Option<Vec<f64>>,
    /// The share of the expected rate that a link must reach.
    physics: Option<f64>,
    /// The figure of a good link, over its expected rate if that is known.
    typical: Option<f64>,
    /// The limit, over the figure of a good link.
    tolerance: f64,
    contract: Option<f64>,
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(Vec::from_iter(values)).median()
}

impl Bar {
    pub fn new(plan: &Plan, evidence: &Evidence, rail: usize, test: Test) -> Self {
        let mut bar = Self {
            test,
            expected: None,
            physics: None,
            typical: None,
            tolerance: 1.0,
            contract: None,
        };
        let Some(grid) = evidence.grids.get(&(rail, test)) else { return bar };
        match test {
            Test::OneWay | Test::TwoWay => bar.set_bandwidth(plan, evidence, rail, grid),
            Test::Latency if !plan.crowded => {
                bar.typical = bar.first_figures(grid).map(|mut figures| figures.lower_quartile());
                (bar.tolerance, bar.contract) = (LATENCY_FACTOR, plan.spec.max_median_us);
            }
            Test::Tail if !plan.crowded => bar.contract = plan.spec.max_p99_us,
            _ => {}
        }
        bar
    }

    /// Acknowledgements and PCIe's own traffic cost a two-way stream more, so its margins double.
    fn set_bandwidth(&mut self, plan: &Plan, evidence: &Evidence, rail: usize, grid: &Grid) {
        let (ways, contract) = match self.test {
            Test::OneWay => (1.0, plan.spec.min_bandwidth_gbps),
            _ => (2.0, plan.spec.min_two_way_gbps),
        };
        let within = |margin: f64| (1.0 - ways * margin).max(0.0);
        self.contract = contract.filter(|_| rail != plan.layout.all_rails());
        self.expected = plan.layout.expected_gbps(rail);
        self.expected.iter_mut().flatten().for_each(|gbps| *gbps *= ways);
        let percent = plan.spec.min_percent_of_expected.unwrap_or(LEAST_PERCENT);
        self.physics = self.expected.as_ref().map(|_| within(1.0 - percent / 100.0));

        let Some(mut figures) = self.first_figures(grid) else { return };
        // The upper quartile is still a good link's figure when most links touch a bad host.
        let (good, middle) = (figures.upper_quartile(), figures.median());
        let deviation = median(figures.iter().map(|figure| (figure - middle).abs())) / middle;
        let margin = (DEVIATIONS * deviation).clamp(MARGIN.0, MARGIN.1);
        self.tolerance = within(plan.spec.max_percent_below_peers.map_or(margin, |by| by / 100.0));
        let controls = evidence.controls.iter().filter(|(link, _)| link.rail == rail);
        let alone = median(controls.map(|&(link, gbps)| gbps / self.scale(link)));
        let leads = self.test == Test::OneWay && alone > good * CONTROL_LEAD;
        self.typical = Some(if leads { alone } else { good });
    }

    fn first_figures(&self, grid: &Grid) -> Option<Data<Vec<f64>>> {
        let firsts = grid.measured().filter(|(_, cell)| cell.first > 0.0);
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
        self.typical.map(|typical| typical * self.scale(link))
    }

    /// The limits by physics, by the other links and by the contract.
    pub fn limits(&self, link: Link) -> [Option<f64>; 3] {
        let physics = self.expected(link).zip(self.physics).map(|(gbps, share)| gbps * share);
        [physics, self.typical(link).map(|typical| typical * self.tolerance), self.contract]
    }

    fn misses(&self, figure: f64, limit: f64) -> bool {
        if self.test.is_latency() { figure > limit } else { figure < limit }
    }

    pub fn passes(&self, link: Link, figure: f32) -> bool {
        !self.limits(link).into_iter().flatten().any(|limit| self.misses(figure.into(), limit))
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
            format!("{:.0}% of the {} {whose}", figure / standard * 100.0, self.test.show(standard))
        };
        let words = [
            against(self.expected(link), "that the hardware allows"),
            against(self.typical(link), "of good links"),
            against(self.contract, "in the spec"),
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
            format!(" ({:.0}% of {})", share * 100.0, self.test.show(of.unwrap_or_default()))
        };
        let mut reasons = [
            share(self.physics.unwrap_or_default(), self.expected(link)),
            share(self.tolerance, self.typical(link)),
            String::new(),
        ]
        .into_iter();
        self.limits(link).map(|limit| {
            let reason = reasons.next().unwrap_or_default();
            limit.map_or("not judged".to_owned(), |limit| self.test.show(limit) + &reason)
        })
    }
}
