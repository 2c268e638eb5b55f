//! What a run records about its hosts and links, and the reasons that these give to distrust it.

use super::{Host, Job};
use crate::exit::Failure;
use crate::measure::meter::CpuUse;
use crate::output::Output;
use crate::protocol::Connected;
use fabbench_fabric::Description;
use fabbench_results::{RunInfo, Series, text};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

const LEAST_CPU_SHARE: f64 = 0.9;
/// Less lost time than this is one tick of the scheduler in a very short run.
const NOTICEABLE: Duration = Duration::from_millis(10);

impl Job {
    /// What a connected rank's links run on.
    pub fn description(&self, rank: usize) -> Option<&Description> {
        self.ranks[rank].connected.as_ref().map(|connected| &connected.description)
    }

    /// The hosts of `ranks`, as one cell of a row.
    pub fn labels(&self, ranks: &[usize]) -> String {
        distinct(ranks.iter().map(|&rank| self.label(rank).to_owned()))
    }

    /// The hosts of `ranks`, as indices into `hosts`.
    pub fn hosts_of(&self, ranks: &[usize]) -> HashSet<usize> {
        ranks.iter().map(|&rank| self.ranks[rank].host).collect()
    }

    /// The largest message that all of `ranks` can carry.
    pub fn max_message(&self, ranks: &[usize]) -> usize {
        self.descriptions(ranks).map(|link| link.max_message).min().unwrap_or(0)
    }

    /// The most messages that the queues of all of `ranks` hold on a link, if they have a limit.
    pub fn max_in_flight(&self, ranks: &[usize]) -> Option<u64> {
        self.descriptions(ranks).filter_map(|link| link.max_in_flight).min()
    }

    /// The slowest of the ranks' ports in Gb/s, if all are known and real.
    pub fn line_rate(&self, ranks: &[usize]) -> Option<f64> {
        let rate = |&rank: &usize| {
            self.description(rank)?.line_rate.filter(|_| self.software_device(rank).is_none())
        };
        let rates: Option<Vec<u64>> = ranks.iter().map(rate).collect();
        Some(rates?.into_iter().min()? as f64 / 1e9)
    }

    /// A series with the columns that depend only on where `ranks` run.
    pub fn series(&self, ranks: &[usize], label: &str) -> Series {
        let firmware = |&rank: &usize| {
            let link = self.description(rank)?;
            let known = self.host_of(rank).inventory.devices.get(link.adapter()?);
            link.firmware.clone().or_else(|| known?.firmware.clone())
        };
        Series {
            transport: self.transport.to_string(),
            ranks: ranks.len() as u32,
            kernel: distinct(
                ranks
                    .iter()
                    .filter_map(|&rank| self.host_of(rank).inventory.kernel.release.clone()),
            ),
            device: distinct(self.descriptions(ranks).map(device_and_port)),
            firmware: distinct(ranks.iter().filter_map(firmware)),
            label: label.to_owned(),
            ..Series::default()
        }
    }

    /// Describes the run, once its first ranks have connected.
    pub fn run_info(&self, plan: &impl Serialize) -> RunInfo {
        let mut info = RunInfo::new(json!(plan));
        info.transport = self.transport.to_string();
        info.notes.clone_from(&self.notes);
        for host in &self.hosts {
            let notes = self.descriptions(&host.ranks).take(1).flat_map(|link| &link.notes);
            info.notes.extend(
                notes.filter(|_| info.hosts.len() < 2).map(|note| format!("{}: {note}", host.name)),
            );
            info.hosts.push(self.host_record(host));
        }
        info
    }

    /// Adds the links and CPUs of the hosts that had not connected when the run was described.
    pub fn describe_later_hosts(&self, info: &mut RunInfo) {
        // After a restart, the job has fewer hosts than the run.
        let hosts = HashMap::<_, _>::from_iter(self.hosts.iter().map(|host| (&host.name, host)));
        for record in &mut info.hosts {
            if let Some(host) = hosts.get(&record.name)
                && record.ranks.iter().all(|rank| rank.get("transport").is_none())
            {
                *record = self.host_record(host);
            }
        }
    }

    fn host_record(&self, host: &Host) -> fabbench_results::Host {
        let link = self.descriptions(&host.ranks).next();
        fabbench_results::Host {
            name: host.name.clone(),
            boot_id: self.launcher.ranks()[host.ranks[0]].identity.boot_id.clone(),
            kernel: host.inventory.kernel.release.clone().unwrap_or_default(),
            device: link.map(device_and_port).unwrap_or_default(),
            link_gbit_s: link.and_then(|link| link.line_rate).map(|rate| rate as f64 / 1e9),
            mtu: link.and_then(|link| link.mtu).map(|mtu| mtu as u32),
            inventory: json!(host.inventory),
            ranks: host.ranks.iter().map(|&rank| self.rank_record(rank)).collect(),
        }
    }

    fn rank_record(&self, rank: usize) -> Value {
        let state = &self.ranks[rank];
        let Some(Connected { description, clock }) = &state.connected else {
            return json!({ "rank": rank });
        };
        json!({
            "rank": rank,
            "cpu": state.affinity.cpu,
            "shares_cpu": state.affinity.oversubscribed,
            "transport": description.settings,
            "clock": clock.source,
            "state": { "clock_cost_ns": clock.cost_ns, "clock_resolution_ns": clock.resolution_ns },
        })
    }

    pub fn warnings(&self, ranks: &[usize]) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.gpu_warning(ranks).or(self.nccl_warning(ranks)));
        if let [first, _, ..] = *ranks
            && ranks.iter().all(|&rank| self.share_a_host(rank, first))
        {
            let path = match self.capabilities() {
                can if can.shared_memory => "memory",
                can if can.gpu_collectives => "the links between its GPUs",
                _ => "a loopback path",
            };
            warnings.push(format!(
                "the ranks are on one host ({}): this measures {path}, not a fabric",
                self.label(first)
            ));
        }
        let emulated = distinct(
            ranks.iter().filter_map(|&rank| self.software_device(rank).map(str::to_owned)),
        );
        if !emulated.is_empty() {
            warnings.push(format!("{emulated} is a software device: these figures are emulated and say nothing about an adapter"));
        }
        let oversubscribed: Vec<usize> = ranks
            .iter()
            .copied()
            .filter(|&rank| self.ranks[rank].affinity.oversubscribed)
            .collect();
        if !oversubscribed.is_empty() {
            let oversubscribed = self.labels(&oversubscribed);
            warnings.push(format!(
                "more ranks than cores on {oversubscribed}: they take turns on the CPUs, so latencies are not meaningful"
            ));
        }
        warnings
    }

    pub fn note_cpu_use(&mut self, rank: usize, used: CpuUse) {
        let total = &mut self.ranks[rank].cpu;
        (total.running, total.wall) = (total.running + used.running, total.wall + used.wall);
    }

    /// Warns of ranks that lost their CPU during `test`, which they never give up by themselves.
    pub fn warn_of_interference(&mut self, test: &str, output: &mut Output) -> Result<(), Failure> {
        let mut disturbed = Vec::new();
        for rank in 0..self.ranks.len() {
            let cpu = std::mem::take(&mut self.ranks[rank].cpu);
            // A software device, like the kernel's TCP, does its work on the rank's CPU.
            let spins = !self.ranks[rank].affinity.oversubscribed
                && !self.args.verbs.events
                && !self.capabilities().gpu_collectives
                && !self.capabilities().sockets
                && self.software_device(rank).is_none();
            if spins
                && cpu.share() < LEAST_CPU_SHARE
                && cpu.wall.saturating_sub(cpu.running) > NOTICEABLE
            {
                disturbed.push(rank);
            }
        }
        if disturbed.is_empty() {
            return Ok(());
        }
        output.warn(format!(
            "during {test}, other work took over a tenth of a rank's CPU on {}: means, tails and bandwidth \
             suffered. Use an idle host, or choose other CPUs with --cpu",
            self.labels(&disturbed)
        ))
    }

    fn software_device(&self, rank: usize) -> Option<&str> {
        let name = self.description(rank)?.adapter()?;
        self.host_of(rank).inventory.devices.get(name)?.software.then_some(name)
    }

    fn descriptions<'a>(&'a self, ranks: &'a [usize]) -> impl Iterator<Item = &'a Description> {
        ranks.iter().filter_map(|&rank| self.description(rank))
    }
}

fn device_and_port(link: &Description) -> String {
    text::join([link.device.clone(), link.port.map(|port| port.to_string())].iter().flatten(), ":")
}

/// The different values in order of appearance, cut short where a large job has many.
fn distinct(values: impl Iterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let mut seen = HashSet::new();
    let mut values: Vec<String> = values.filter(|value| seen.insert(value.clone())).collect();
    if values.len() > SHOWN {
        let more = values.split_off(SHOWN).len();
        values.push(format!("{more} more"));
    }
    text::join(values, " / ")
}
