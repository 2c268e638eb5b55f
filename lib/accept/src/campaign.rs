//! The course of a run: counters, every round, the retests, the soak, and counters again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabbench_inventory::Counters;

use crate::bar::Bar;
use crate::causes::Cause;
use crate::evidence::State;
use crate::inquiry::{ATTEMPTS, Inquiry, agenda, is_proven, is_settled, witnesses};
use crate::plan::{Round, tournament};
use crate::{Entry, Evidence, Link, Outcome, Plan, Setting, Test};

const CONTROLS: usize = 3;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// Each pass uses up a chance of some link, so this many are never needed.
const MOST_PASSES: u8 = 64;

/// One measurement of several links at once. No port is in two of them.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    /// What to measure.
    pub test: Test,
    /// Why.
    pub setting: Setting,
    /// Whether to turn relaxed ordering on.
    pub relaxed: bool,
    /// Whether the links load several rails of each host together.
    pub all_rails: bool,
    /// For about how long.
    pub time: Duration,
}

/// What measures: real ranks, or a simulation.
pub trait Rig {
    /// What ends the whole run.
    type Error;

    /// Each link's outcome, in order; `None` only where a host has died.
    fn measure(
        &mut self,
        order: Order,
        links: &[Link],
    ) -> Result<Vec<Option<Outcome>>, Self::Error>;

    /// The counters of each living port, by host and rail.
    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, Self::Error>;

    /// The hosts that are gone, and how.
    fn dead(&self) -> Vec<(usize, String)>;

    /// Saves what was just learnt.
    fn keep(&mut self, entries: &[Entry]) -> Result<(), Self::Error>;

    /// Shows that `done` of a stage's `total` steps are over.
    fn progress(&mut self, stage: &str, done: u64, total: u64);
}

/// Measures whatever the evidence still lacks. After an error, it holds all that was finished.
pub fn conduct<R: Rig>(plan: &Plan, evidence: &mut Evidence, rig: &mut R) -> Result<(), R::Error> {
    let mut campaign = Campaign { plan, evidence, rig, keep_relaxed: false };
    let before = campaign.rig.counters()?.into_iter();
    campaign
        .learn(before.map(|((host, rail), read)| Entry::Baseline(host, rail, read)).collect())?;
    let rounds = plan.rounds();
    for (done, round) in rounds.iter().enumerate() {
        campaign.rig.progress("rounds", done as u64, rounds.len() as u64);
        campaign.first_pass(round)?;
    }
    campaign.retest()?;
    campaign.soak()?;
    campaign.evidence.final_counters = campaign.rig.counters()?;
    campaign.learn(Vec::new())
}

struct Campaign<'a, R> {
    plan: &'a Plan,
    evidence: &'a mut Evidence,
    rig: &'a mut R,
    /// Once relaxed ordering has saved a link, every retest starts with it.
    keep_relaxed: bool,
}

impl<R: Rig> Campaign<'_, R> {
    fn learn(&mut self, mut entries: Vec<Entry>) -> Result<(), R::Error> {
        let news =
            self.rig.dead().into_iter().filter(|(host, _)| !self.evidence.dead.contains_key(host));
        entries.extend(news.map(|(host, why)| Entry::Died(host, why)));
        entries.iter().for_each(|entry| self.evidence.add(entry));
        self.rig.keep(&entries)
    }

    fn order(&self, test: Test, setting: Setting) -> Order {
        Order { test, setting, relaxed: false, all_rails: false, time: self.plan.time_of(test) }
    }

    /// Measures and records links, and returns those that broke.
    fn measure(
        &mut self,
        order: Order,
        mut links: Vec<Link>,
    ) -> Result<Vec<(Link, Outcome)>, R::Error> {
        links.retain(|&link| self.evidence.is_alive(link));
        let outcomes = match links.first() {
            None => return Ok(Vec::new()),
            Some(link) if link.rail == self.plan.layout.all_rails() => {
                let rails = self.plan.layout.main_rails();
                let strands = links
                    .iter()
                    .flat_map(|&link| rails.iter().map(move |&rail| Link { rail, ..link }));
                let order = Order { all_rails: rails.len() > 1, ..order };
                self.rig
                    .measure(order, &Vec::from_iter(strands))?
                    .chunks(rails.len())
                    .map(total)
                    .collect()
            }
            Some(_) => self.rig.measure(order, &links)?,
        };
        let mut ended = Vec::from_iter(
            links.into_iter().zip(outcomes).filter_map(|(link, end)| Some((link, end?))),
        );
        self.learn(ended.iter().map(|(link, outcome)| entry(order, *link, outcome)).collect())?;
        ended.retain(|(_, outcome)| matches!(outcome, Outcome::Broken(_)));
        Ok(ended)
    }

    /// A pair that breaks sits out the rest of its round, since each try may cost a time-out.
    fn first_pass(&mut self, round: &Round) -> Result<(), R::Error> {
        let mut broken = BTreeMap::new();
        for (test, mut links) in round.steps() {
            let order = self.order(test, Setting::Company);
            let untested = |&link: &Link| self.evidence.cell(test, link).state == State::Untested;
            // The bisection's rates are added up, so a resumed run takes them all again or none.
            if test != Test::Bisection || !links.iter().any(untested) {
                links.retain(untested);
            }
            let out = links
                .iter()
                .filter_map(|&link| Some(entry(order, link, broken.get(&link.unordered())?)));
            self.learn(out.collect())?;
            links.retain(|link| !broken.contains_key(&link.unordered()));
            broken.extend(
                self.measure(order, links)?.into_iter().map(|(link, why)| (link.unordered(), why)),
            );
        }
        Ok(())
    }

    fn retest(&mut self) -> Result<(), R::Error> {
        let mut inquiry = Inquiry::new(self.plan);
        for (rail, test) in agenda(self.plan) {
            if test == Test::OneWay {
                self.measure_controls(rail)?;
            }
            let bar = Bar::new(self.plan, self.evidence, rail, test);
            for pass in 0..MOST_PASSES {
                let mut causes = inquiry.causes(self.evidence, rail, &bar);
                if causes.iter().all(|cause| is_proven(self.evidence, test, cause)) {
                    inquiry.settle(&causes);
                    break;
                }
                causes.retain(|cause| !is_proven(self.evidence, test, cause));
                self.retest_causes(&bar, &causes, pass >= ATTEMPTS)?;
            }
        }
        Ok(())
    }

    /// Where company slows nearly every link, only links alone can show what is good.
    fn measure_controls(&mut self, rail: usize) -> Result<(), R::Error> {
        let Some(grid) = self.evidence.grids.get(&(rail, Test::OneWay)) else { return Ok(()) };
        let has_them = self.evidence.controls.iter().any(|(link, _)| link.rail == rail);
        let mut links =
            Vec::from_iter(grid.measured().filter(|(link, _)| self.evidence.is_alive(*link)));
        if has_them || self.plan.layout.members(rail).len() < 4 || links.len() <= CONTROLS {
            return Ok(());
        }
        links.select_nth_unstable_by(CONTROLS, |one, other| other.1.first.total_cmp(&one.1.first));
        let order = self.order(Test::OneWay, Setting::Control);
        links[..CONTROLS]
            .iter()
            .try_for_each(|(link, _)| self.measure(order, vec![*link]).map(drop))
    }

    /// Retests each cause's witnesses or, once those have failed to prove it, all of its links.
    fn retest_causes(
        &mut self,
        bar: &Bar,
        causes: &[Cause],
        thorough: bool,
    ) -> Result<(), R::Error> {
        let (test, width) = (bar.test, self.plan.layout.hosts.len() / 8);
        let chosen = causes.iter().flat_map(|cause| {
            if thorough { cause.links.clone() } else { witnesses(self.evidence, test, cause) }
        });
        let cell = |link| self.evidence.cell(test, link);
        let (fresh, rest): (Vec<_>, Vec<_>) = chosen
            .filter(|&link| !is_settled(cell(link)))
            .partition(|&link| thorough && width > 1 && cell(link).retests == 0);
        let thinned = pack(fresh, width).into_iter().map(|links| (Setting::Thinned, links));
        let batches = Vec::from_iter(
            thinned.chain(rest.into_iter().map(|link| (Setting::Alone, vec![link]))),
        );
        let (total, may_relax) = (batches.len() as u64, self.plan.may_relax && !test.is_latency());
        for (done, (setting, links)) in batches.into_iter().enumerate() {
            self.rig.progress(&format!("retests of {}", test.name()), done as u64, total);
            let link = links[0];
            let last_chance = self.evidence.cell(test, link).alone + 1 == ATTEMPTS;
            let relaxed = may_relax && (last_chance || self.keep_relaxed);
            self.measure(Order { relaxed, ..self.order(test, setting) }, links)?;
            self.keep_relaxed |= relaxed && !bar.fails(link, self.evidence.cell(test, link));
        }
        Ok(())
    }

    /// Goes round the tournament on all rails at once: full load, then a check of every byte.
    fn soak(&mut self) -> Result<(), R::Error> {
        let Plan { layout, soak, duration, .. } = self.plan;
        let members = Vec::from_iter((0..layout.rails.len()).map(|rail| layout.members(rail)));
        let interval =
            (*soak / (2 * layout.hosts.len() as u32)).min(LONGEST_INTERVAL).max(*duration);
        if members.iter().all(|hosts| hosts.len() < 2) {
            return Ok(());
        }
        let mut round = 0;
        while self.evidence.soaked < *soak && self.evidence.dead.len() + 1 < layout.hosts.len() {
            self.rig.progress("seconds of soak", self.evidence.soaked.as_secs(), soak.as_secs());
            let started = Instant::now();
            let rails = members.iter().enumerate();
            let mut links =
                Vec::from_iter(rails.flat_map(|(rail, hosts)| tournament(rail, hosts, round)));
            links.retain(|&link| self.evidence.is_alive(link));
            let mut idle = true;
            for (test, time) in [(Test::TwoWay, interval), (Test::Integrity, interval / 4)] {
                let order = Order { time, ..self.order(test, Setting::Soak) };
                let broken = self.measure(order, links.clone())?;
                links.retain(|link| broken.iter().all(|(other, _)| other != link));
                idle &= links.is_empty();
            }
            // With no link at work, the journal must not fill at the speed of the errors.
            if idle {
                std::thread::sleep(*duration);
            }
            self.learn(vec![Entry::Soaked(started.elapsed())])?;
            round += 1;
        }
        Ok(())
    }
}

fn entry(Order { test, setting, relaxed, .. }: Order, link: Link, outcome: &Outcome) -> Entry {
    Entry::Measured { test, link, setting, relaxed, outcome: outcome.clone() }
}

/// The sum over a pair's rails, or the first thing that went wrong.
fn total(strands: &[Option<Outcome>]) -> Option<Outcome> {
    let mut sum = 0.0;
    for strand in strands {
        match strand {
            Some(Outcome::Bandwidth(gbps)) => sum += gbps,
            other => return other.clone(),
        }
    }
    Some(Outcome::Bandwidth(sum))
}

/// Deals links into batches of up to `width` that share no host.
fn pack(mut links: Vec<Link>, width: usize) -> Vec<Vec<Link>> {
    // Links that span the same distance seldom share a host, so few batches are open at a time.
    links.sort_by_key(|link| (link.to.wrapping_sub(link.from), link.from));
    let (mut full, mut open) = (Vec::new(), Vec::<(BTreeSet<usize>, Vec<Link>)>::new());
    for link in links {
        let free = open
            .iter()
            .position(|(busy, _)| !busy.contains(&link.from) && !busy.contains(&link.to));
        let index = free.unwrap_or(open.len());
        open.resize_with(open.len().max(index + 1), Default::default);
        open[index].0.extend([link.from, link.to]);
        open[index].1.push(link);
        if open[index].1.len() >= width {
            full.push(open.swap_remove(index).1);
        }
    }
    full.extend(open.into_iter().map(|(_, links)| links));
    full
}
