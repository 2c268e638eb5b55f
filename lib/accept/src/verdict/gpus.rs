//! What the tests of GPU memory say about each GPU's path.

use std::collections::BTreeSet;

use fabbench_inventory::Distance;
use fabbench_results::text::{self, figure};
use itertools::Itertools;

use super::Analysis;
use super::findings::{Finding, Part, Subject};
use crate::causes::Side;
use crate::gpu::{GpuEnd, GpuOutcome, GpuPath, GpuResult};
use crate::thresholds::median;
use crate::{Metric, Plan, Reading};

const SHOWN: usize = 4;

impl<'a> Analysis<'a> {
    fn gpu_paths(&self) -> impl Iterator<Item = (usize, usize, &'a GpuPath)> + use<'a> {
        let layout = &self.plan.layout;
        (0..layout.hosts.len()).flat_map(move |host| {
            layout
                .ports_of(host)
                .filter_map(move |(rail, port)| Some((host, rail, port.gpu.as_ref()?)))
        })
    }

    pub(super) fn judge_gpus(&mut self) {
        let layout = &self.plan.layout;
        let (mut untested, mut unusable) = (BTreeSet::new(), BTreeSet::new());
        for (host, rail, path) in self.gpu_paths() {
            if let Some(why) = &path.unusable {
                if unusable.insert(host) {
                    self.blame.add(Subject::Host(host), format!("its GPUs cannot be used: {why}"));
                }
                continue;
            }
            for (sends, side) in [(true, Side::Sending), (false, Side::Receiving)] {
                let result = self.evidence.gpus.get(&GpuEnd { host, rail, sends });
                match result.map(|result| (result, result.outcome)) {
                    Some((_, GpuOutcome::Passed)) => {}
                    None | Some((_, GpuOutcome::HiddenByLink)) => _ = untested.insert((host, rail)),
                    Some((result, _)) => {
                        self.blame.add_side(Subject::Gpu(host, rail), side, evidence(result))
                    }
                }
            }
        }
        if !untested.is_empty() {
            let ports =
                text::some_of(untested.iter().map(|&(host, rail)| layout.end(host, rail)), SHOWN);
            self.problems
                .push(format!(
                "GPU memory was not judged on {ports}: no link there reached the GPUs' limit even with host memory"
            ));
        }
        self.state_gpu_limits();
    }

    fn state_gpu_limits(&mut self) {
        let Plan { layout, spec, .. } = self.plan;
        let demands = |rail: usize| self.plan.terms(rail).min_gpu_bandwidth_gbps.is_some();
        let lacking = (0..layout.hosts.len()).filter(|&host| {
            let is_due = |rail: usize| demands(rail) && layout.rails[rail].is_compute;
            layout.ports_of(host).any(|(rail, port)| is_due(rail) && port.gpu.is_none())
        });
        let lacking = text::some_of(lacking.map(|host| &layout.hosts[host]), SHOWN);
        if !lacking.is_empty() {
            self.problems.push(format!(
                "the spec's min_gpu_bandwidth_gbps needs a GPU for each port of {lacking}"
            ));
        }
        let indirect =
            self.gpu_paths().filter(|(.., path)| !path.is_direct() && path.unusable.is_none());
        let distances = BTreeSet::from_iter(indirect.map(|(.., path)| path.distance));
        if !distances.is_empty() && spec.min_gpu_bandwidth_gbps.is_none() {
            let distances = text::join(distances.iter().map(Distance::to_string), " or ");
            self.notes.push(format!(
                "no rate is known for GPUs whose distance is {distances}, so those were only compared with each other"
            ));
        }
    }

    /// Rows for the table of figures.
    pub(super) fn gpu_figures(&self) -> Vec<Vec<String>> {
        let figures = self.evidence.gpus.iter().filter_map(|(end, result)| {
            Some(((end.rail, !end.sends), result.reading.figure(Metric::OneWay)?))
        });
        let row = |((rail, receives), values): ((usize, bool), Vec<f64>)| {
            let name = if receives { "into GPU memory" } else { "from GPU memory" };
            let (least, most) = values.iter().copied().minmax().into_option().unwrap_or_default();
            let words = [
                name.to_owned(),
                self.plan.layout.rail_name(rail),
                "Gb/s".into(),
                values.len().to_string(),
            ];
            words.into_iter().chain([least, median(values), most].map(figure)).collect()
        };
        figures.into_group_map().into_iter().sorted_by_key(|(key, _)| *key).map(row).collect()
    }
}

fn evidence(result: &GpuResult) -> String {
    let show = |gbps| Metric::OneWay.show(gbps);
    let what = match (&result.reading, &result.limit) {
        (Reading::Broken(why), _) => format!("no data got through with GPU memory: {why}"),
        (Reading::Corrupt(_, why), _) => format!("data in GPU memory was corrupted: {why}"),
        (reading, limit) => {
            let gbps = show(reading.figure(Metric::OneWay).unwrap_or_default());
            let limit = limit
                .as_ref()
                .map(|(least, rule)| format!(", under the limit of {} ({rule})", show(*least)));
            format!("{gbps} with GPU memory{}", limit.unwrap_or_default())
        }
    };
    let link = result.with_host_memory.as_ref().and_then(|reading| reading.figure(Metric::OneWay));
    let link = link.map(|gbps| format!("but {} on the same link with host memory", show(gbps)));
    let together = result.outcome == GpuOutcome::FailedTogether;
    let together = together.then(|| "and only with a GPU at the other end too".to_owned());
    text::join([Some(what), link, together].iter().flatten(), ", ")
}

/// A finding without the evidence of its measurements.
pub(super) fn finding(plan: &Plan, host: usize, rail: usize) -> Finding {
    let port = plan.layout.port(host, rail).cloned().unwrap_or_default();
    let GpuPath { gpu, distance, obstacles, .. } = port.gpu.clone().unwrap_or_default();
    let subject = format!("the path from {} to GPU {gpu}", plan.layout.end(host, rail));
    let next_step = "The link is not at fault. Check the GPU's PCIe link, ACS and the IOMMU: run `fabbench doctor` there as root";
    Finding {
        port: port.name(),
        evidence: [format!("its distance is {distance}")].into_iter().chain(obstacles).collect(),
        ..Finding::new(Part::Gpu, &subject, &[host], plan, next_step)
    }
}
