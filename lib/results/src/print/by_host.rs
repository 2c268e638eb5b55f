//! The summary by host that ends the table of a run with `--pairs ring` or `--pairs all`.

use std::io::{self, Write};

use indexmap::{IndexMap, IndexSet};

use crate::stats::median;
use crate::text::{count, figure, join, printable, size};
use crate::{Row, catalog};

/// In a larger job, only the hosts that stand out get a line.
const MOST_HOSTS_SHOWN: usize = 32;
/// A figure stands out if it is this many times worse than the median.
const STANDS_OUT: f64 = 1.25;

#[derive(Default)]
pub(super) struct ByHost {
    hosts: IndexSet<String>,
    tests: IndexMap<String, Test>,
}

/// A test's links, at its smallest size for a latency, and at its largest for a bandwidth.
struct Test {
    is_stream: bool,
    /// Whether its figure is that of one direction.
    has_direction: bool,
    size: u64,
    links: IndexMap<(usize, usize), f64>,
}

/// Each host's best link. A fault in a host slows all its links, and only one of each partner's.
struct Column<'a> {
    test: &'a Test,
    name: String,
    best: Vec<Option<f64>>,
    median: f64,
}

impl ByHost {
    pub fn add(&mut self, row: &Row) {
        let is_stream = row.is_stream();
        let value = if is_stream { row.bandwidth_mb_s } else { row.p50_us };
        let is_pair = row.ranks == Some(2) && !row.src.is_empty() && row.src != row.dst;
        let Some(value) = value.filter(|_| is_pair) else { return };
        let [src, dst] = [&row.src, &row.dst].map(|host| self.hosts.insert_full(host.clone()).0);
        let test = self.tests.entry(row.test.clone()).or_insert_with(|| Test {
            is_stream,
            has_direction: catalog::find(&row.test).is_some_and(|test| test.name == "bw"),
            size: row.size_bytes,
            links: IndexMap::new(),
        });
        if row.size_bytes != test.size && (row.size_bytes > test.size) == is_stream {
            test.size = row.size_bytes;
            test.links.clear();
        }
        if row.size_bytes == test.size {
            test.links.insert((src, dst), value);
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) -> io::Result<()> {
        let columns = self.columns();
        if columns.is_empty() {
            return Ok(());
        }
        let width = self.hosts.iter().map(|host| host.len()).fold("host".len(), usize::max);
        let headings = Vec::from_iter(columns.iter().map(|column| {
            format!("{} {} {}", column.name, size(column.test.size), column.test.unit())
        }));
        let mut lines = vec![String::new(), "By host: the best of its links".to_owned()];
        lines.push(format!(" {:width$}  {}", "host", headings.join("  ")));
        let mut hidden = 0;
        for (index, host) in self.hosts.iter().enumerate() {
            let remarks = join(columns.iter().filter_map(|column| column.remark(index)), ", ");
            if remarks.is_empty() && self.hosts.len() > MOST_HOSTS_SHOWN {
                hidden += 1;
                continue;
            }
            let cells = columns.iter().zip(&headings).map(|(column, heading)| {
                format!("{:>1$}", column.best[index].map_or("-".into(), figure), heading.len())
            });
            lines.push(join([format!(" {host:width$}"), join(cells, "  "), remarks], "  "));
        }
        if hidden > 0 {
            lines.push(format!(" {} with usual figures not shown", count(hidden, "host")));
        }
        lines.extend(self.tests.iter().filter_map(|(name, test)| self.worst_link(name, test)));
        lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))
    }

    fn columns(&self) -> Vec<Column<'_>> {
        let mut columns = Vec::new();
        for (name, test) in &self.tests {
            let directions: &[(&str, [bool; 2])] = match test.has_direction {
                true => &[("out", [true, false]), ("in", [false, true])],
                false => &[("", [true, true])],
            };
            for (direction, ends) in directions {
                let mut best = vec![None; self.hosts.len()];
                for (&(src, dst), &value) in &test.links {
                    for (host, _) in [src, dst].into_iter().zip(ends).filter(|(_, counts)| **counts)
                    {
                        if best[host].is_none_or(|known| test.times_worse(value, known) < 1.0) {
                            best[host] = Some(value);
                        }
                    }
                }
                let median = median(best.iter().flatten().copied());
                columns.push(Column { test, name: join([name, *direction], " "), best, median });
            }
        }
        columns
    }

    fn worst_link(&self, name: &str, test: &Test) -> Option<String> {
        let median = median(test.links.values().copied());
        let worse = |value: &f64| test.times_worse(*value, median);
        let (&(src, dst), value) =
            test.links.iter().max_by(|a, b| worse(a.1).total_cmp(&worse(b.1)))?;
        let ([value, median], unit) = ([*value, median].map(figure), test.unit());
        let (src, dst) = (&self.hosts[src], &self.hosts[dst]);
        Some(format!(
            "Slowest link in {name}: {src} -> {dst}, {value} {unit}; the median is {median}"
        ))
    }
}

impl Test {
    fn unit(&self) -> &'static str {
        if self.is_stream { "MB/s" } else { "us" }
    }

    fn times_worse(&self, value: f64, other: f64) -> f64 {
        if self.is_stream { other / value } else { value / other }
    }
}

impl Column<'_> {
    fn remark(&self, host: usize) -> Option<String> {
        let value = self.best[host]?;
        (self.test.times_worse(value, self.median) > STANDS_OUT)
            .then(|| format!("{} is {:.0}% of the median", self.name, 100.0 * value / self.median))
    }
}
