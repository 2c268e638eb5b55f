//! The host-by-host heat map: a table while that fits a page, and an image beyond.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use fabbench_results::text;
use maud::{Markup, html};

use crate::evidence::Time;
use crate::matrix::State;
use crate::thresholds::Thresholds;
use crate::{Evidence, Link, Metric, Plan};

const MOST_HOSTS_IN_A_TABLE: usize = 40;
const MOST_HOSTS_WITH_FIGURES: usize = 16;
const MOST_LABELS: usize = 32;
const LEAST_PIXELS: usize = 768;

/// Each shade's colour and meaning. Failures are dark and passes light, whatever one's colour vision.
const SHADES: [([u8; 3], &str); 7] = [
    ([0xff, 0xff, 0xff], "not tested"),
    ([0xcf, 0xe6, 0xf2], "passes"),
    ([0x9c, 0xc6, 0xdf], "passes, over 5% behind good links"),
    ([0xf6, 0xcf, 0x65], "passes only on a retest"),
    ([0xc8, 0x3a, 0x2b], "fails"),
    ([0x7d, 0x14, 0x1d], "fails, at under half of good links"),
    ([0x1c, 0x24, 0x30], "broken or corrupt"),
];
const FIRST_DARK_SHADE: u8 = 4;

/// One metric on one rail.
pub(crate) struct HeatMap<'a> {
    pub plan: &'a Plan,
    pub evidence: &'a Evidence,
    pub thresholds: &'a Thresholds<'a>,
}

impl HeatMap<'_> {
    pub fn draw(&self) -> io::Result<Markup> {
        let (metric, hosts) = (self.thresholds.metric, self.plan.layout.hosts.len());
        let title =
            text::join([metric.name(), &self.plan.layout.rail_name(self.thresholds.rail)], ", ");
        let rows = if metric == Metric::OneWay { "Rows send and columns receive. " } else { "" };
        Ok(html! {
            figure.heat {
                figcaption { b { (title) } (rows) "Each link's best figure"
                    @if hosts <= MOST_HOSTS_IN_A_TABLE { ", in " (metric.unit()) } "."
                }
                ul.legend { @for (shade, (_, meaning)) in (0..).zip(SHADES) {
                    li { i style=(paint(shade)) {} (meaning) }
                } }
                @if hosts <= MOST_HOSTS_IN_A_TABLE { (self.table()) } @else { (self.image()?) }
            }
        })
    }

    fn look(&self, from: usize, to: usize) -> (u8, Option<(f64, Time)>) {
        let (link, metric) =
            (Link { rail: self.thresholds.rail, from, to }, self.thresholds.metric);
        let link = link.for_metric(metric);
        let cell = self.evidence.cell(metric, link);
        let best = f64::from(cell.best);
        let share = self.thresholds.share_of_typical(link, best);
        let shade = match cell.state {
            State::Untested => 0,
            State::Broken | State::Corrupt => 6,
            State::Measured if self.thresholds.fails(link, cell) => 4 + u8::from(share < 0.5),
            State::Measured if cell.first == 0.0 || !self.thresholds.passes(link, cell.first) => 3,
            State::Measured => 1 + u8::from(share < 0.95),
        };
        (shade, (cell.state == State::Measured).then_some((best, cell.time)))
    }

    fn table(&self) -> Markup {
        let hosts = &self.plan.layout.hosts;
        html! { table {
            thead { tr { td {} @for host in hosts { th { (host) } } } }
            tbody { @for (from, source) in hosts.iter().enumerate() { tr {
                th { (source) }
                @for (to, target) in hosts.iter().enumerate() {
                    @let (shade, figure) = self.look(from, to);
                    @let time = figure.map(|(_, time)| format!(" at {time}")).unwrap_or_default();
                    @let figure = figure.map(|(figure, _)| text::figure(figure)).unwrap_or_default();
                    td style=(paint(shade)) title={ (source) " to " (target) ": " (figure) (time) } {
                        @if hosts.len() <= MOST_HOSTS_WITH_FIGURES { (figure) }
                    }
                }
            } } }
        } }
    }

    /// At least a pixel for each link, so that no bad one is scaled away.
    fn image(&self) -> io::Result<Markup> {
        let hosts = &self.plan.layout.hosts;
        let count = hosts.len();
        let pixels =
            Vec::from_iter((0..count * count).map(|at| self.look(at / count, at % count).0));
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, count as u32, count as u32);
        encoder.set_color(png::ColorType::Indexed);
        encoder.set_palette(SHADES.map(|(colour, _)| colour).concat());
        encoder.write_header()?.write_image_data(&pixels)?;
        let side = count * LEAST_PIXELS.div_ceil(count);
        let labels = html! { @for block in hosts.chunks(count.div_ceil(MOST_LABELS)) {
            span style={ "flex:" (block.len()) " 1 0" } { (block[0]) }
        } };
        Ok(html! { div.map {
            div.axis.across style={ "width:" (side) "px" } { (labels) }
            div.axis.down style={ "height:" (side) "px" } { (labels) }
            img width=(side) height=(side) alt="heat map"
                src={ "data:image/png;base64," (BASE64_STANDARD.encode(file)) };
        } })
    }
}

fn paint(shade: u8) -> String {
    let [red, green, blue] = SHADES[usize::from(shade)].0;
    let ink = if shade >= FIRST_DARK_SHADE { ";color:#fff" } else { "" };
    format!("background:#{red:02x}{green:02x}{blue:02x}{ink}")
}
