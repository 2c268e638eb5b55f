//! Line charts as inline SVG. Users' text goes into the HTML around a chart, never into it.

use std::error::Error;

use fabbench_results::text::{figure, size};
use maud::{Markup, PreEscaped, html};
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub(super) const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];
const PIXELS: (u32, u32) = (580, 300);
const MOST_TICKS: usize = 8;

/// How values are placed along an axis.
pub(super) enum Scale {
    Linear,
    /// Linear, and including zero.
    FromZero,
    Logarithmic,
    /// Message sizes: logarithmic, with zero one step below one.
    Bytes,
    /// Percentiles: a step for each further nine.
    Nines,
    /// Positions in a list of dates.
    Dates(Vec<String>),
}

pub(super) type Points = Vec<(f64, f64)>;

#[derive(Default)]
pub(super) struct Line {
    pub name: String,
    pub points: Points,
    /// Each is filled from the line out to these points.
    pub bands: Vec<Points>,
}

pub(super) struct Chart {
    pub title: String,
    pub caption: String,
    pub x: (Scale, &'static str),
    pub y: (Scale, &'static str),
    pub lines: Vec<Line>,
    /// Where to draw vertical rules.
    pub marks: Vec<f64>,
}

impl Chart {
    pub fn is_empty(&self) -> bool {
        self.lines.iter().all(|line| self.place(&line.points).is_empty())
    }

    pub fn draw(&self) -> Markup {
        let drawn = self.lines.iter().zip(COLOURS).filter(|(line, _)| !line.points.is_empty());
        html! {
            figure {
                figcaption { b { (self.title) } span.quiet { (self.caption) } }
                @match self.svg() {
                    Ok(svg) => (PreEscaped(svg)),
                    Err(cause) => p { "The chart could not be drawn: " (cause) },
                }
                ul.legend { @for (line, RGBColor(r, g, b)) in drawn {
                    li { i style=(format!("background:rgb({r},{g},{b})")) {} (line.name) }
                } }
            }
        }
    }

    fn place(&self, points: &Points) -> Points {
        let placed = points.iter().map(|(x, y)| (self.x.0.place(*x), self.y.0.place(*y)));
        placed.filter(|(x, y)| x.abs() < 1e30 && y.abs() < 1e30).collect()
    }

    fn axes(&self) -> (Axis<'_>, Axis<'_>) {
        let all = self.lines.iter().flat_map(|line| line.bands.iter().chain([&line.points]));
        let (xs, ys): (Vec<f64>, Vec<f64>) = all.flat_map(|points| self.place(points)).unzip();
        (Axis::over(&self.x.0, &xs), Axis::over(&self.y.0, &ys))
    }

    fn svg(&self) -> Result<String, Box<dyn Error>> {
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
        let (x, y) = self.axes();
        let height = y.range();
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(36)
            .x_label_area_size(40)
            .y_label_area_size(66)
            .build_cartesian_2d(x, y)?;
        (chart.configure_mesh())
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .axis_style(BLACK.mix(0.4))
            .label_style(("sans-serif", 15))
            .x_desc(self.x.1)
            .y_desc(self.y.1)
            .draw()?;
        let rule =
            |x: &f64| PathElement::new([(*x, height.start), (*x, height.end)], BLACK.mix(0.5));
        chart.draw_series(self.marks.iter().map(rule))?;
        for (line, colour) in self.lines.iter().zip(COLOURS) {
            let points = self.place(&line.points);
            let bands = line.bands.iter().filter_map(|band| outline(&points, self.place(band)));
            chart.draw_series(bands.map(|band| Polygon::new(band, colour.mix(0.13))))?;
            let sparse = points.len() <= 100;
            let dots = points.iter().filter(|_| sparse && !matches!(self.x.0, Scale::Nines));
            chart.draw_series(dots.map(|point| Circle::new(*point, 2, colour.filled())))?;
            chart.draw_series([PathElement::new(
                points,
                colour.stroke_width(1 + u32::from(sparse)),
            )])?;
        }
        area.present()?;
        drop(chart);
        drop(area);
        Ok(svg)
    }
}

/// Out along the band's edge, and back along the part of the line that is under it.
fn outline(line: &Points, mut edge: Points) -> Option<Points> {
    let span = edge.first()?.0..=edge.last()?.0;
    edge.extend(line.iter().rev().filter(|(x, _)| span.contains(x)));
    Some(edge)
}

impl Scale {
    fn place(&self, value: f64) -> f64 {
        match self {
            Self::Linear | Self::FromZero | Self::Dates(_) => value,
            Self::Logarithmic => value.log10(),
            Self::Bytes => value.max(0.5).log2(),
            Self::Nines => 2.0 - (100.0 - value).log10(),
        }
    }

    fn label(&self, place: f64) -> String {
        let short = |value: f64| figure(value).parse::<f64>().unwrap_or(value).to_string();
        match self {
            Self::Linear | Self::FromZero => short(place),
            Self::Logarithmic => short(10f64.powf(place)),
            Self::Bytes => size(place.exp2() as u64),
            Self::Nines => {
                format!("{:.*}%", (place - 2.0).max(0.0) as usize, 100.0 - 10f64.powf(2.0 - place))
            }
            Self::Dates(dates) => dates.get(place as usize).cloned().unwrap_or_default(),
        }
    }
}

/// A scale over the range of its data, with ticks at round values.
struct Axis<'a> {
    scale: &'a Scale,
    linear: RangedCoordf64,
}

impl<'a> Axis<'a> {
    fn over(scale: &'a Scale, places: &[f64]) -> Self {
        let low = places.iter().copied().fold(f64::INFINITY, f64::min);
        let high = places.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let pad = ((high - low) * 0.05).max(high.abs() * 0.01).max(1e-6);
        let range = match scale {
            Scale::FromZero => 0.0..high + pad,
            Scale::Linear => low - pad..high + pad,
            Scale::Logarithmic => low - pad.max(0.02)..high + pad.max(0.02),
            Scale::Bytes | Scale::Dates(_) => low - 0.3..high + 0.3,
            Scale::Nines => 0.0..high.max(1.0),
        };
        Self { scale, linear: range.into() }
    }

    fn whole_steps(&self, most: usize) -> Vec<f64> {
        let (low, high) = (self.range().start.ceil() as i64, self.range().end.floor() as i64);
        let step = ((high - low).max(0) as usize / most) + 1;
        (low..=high).step_by(step).map(|place| place as f64).collect()
    }

    fn logarithmic_ticks(&self) -> Vec<f64> {
        let std::ops::Range { start, end } = self.range();
        let values = match end - start {
            3.0.. => return self.whole_steps(MOST_TICKS),
            1.0.. => (start.floor() as i32..=end as i32)
                .flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
                .collect(),
            _ => RangedCoordf64::from(10f64.powf(start)..10f64.powf(end)).key_points(MOST_TICKS),
        };
        values.into_iter().map(f64::log10).filter(|place| (start..=end).contains(place)).collect()
    }
}

impl Ranged for Axis<'_> {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.linear.map(value, limit)
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        match self.scale {
            Scale::Linear | Scale::FromZero => self.linear.key_points(MOST_TICKS),
            Scale::Logarithmic => self.logarithmic_ticks(),
            Scale::Bytes => self.whole_steps(12),
            Scale::Nines => self.whole_steps(MOST_TICKS),
            Scale::Dates(_) => self.whole_steps(5),
        }
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.linear.range()
    }
}

impl ValueFormatter<f64> for Axis<'_> {
    fn format_ext(&self, place: &f64) -> String {
        self.scale.label(*place)
    }
}
