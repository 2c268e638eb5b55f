//! Numbers new ranks, and tells their agents to start them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::env;
use std::ops::Range;
use std::time::Duration;

use super::routes::{Routes, launcher_ip};
use super::{Job, RankInfo};
use crate::hosts::Slots;
use crate::join::Token;
use crate::placement::{check_limits, check_total};
use crate::wire::{self, Assignment, Hello, Start, ToAgent};
use crate::{BadInput, Identity};

const FORWARDED_PREFIXES: [&str; 9] =
    ["FI_", "PSM2_", "PSM3_", "HFI_", "UCX_", "RDMAV_", "IBV_", "MLX5_", "NCCL_"];
const FORWARDED_NAMES: [&str; 2] = ["I_MPI_FABRICS", "FABBENCH_ROOT"];

/// What all of a job's ranks are started with.
#[derive(Debug)]
pub struct Settings {
    pub role: String,
    pub token: Token,
    pub timeout: Duration,
    pub show_output: bool,
}

/// Where an agent runs.
#[derive(Debug, Default)]
pub struct AgentHost {
    /// As the user or the scheduler named it.
    pub name: String,
    pub hello: Hello,
}

impl Job {
    /// Starts more ranks, until each host that still has a running rank has had `per_host`. They
    /// get the next numbers, which this returns. Mail that is on its way meanwhile may be lost.
    pub fn add_ranks(&mut self, per_host: usize) -> Result<Range<usize>, BadInput> {
        let (mut seen, mut agents) = (HashSet::new(), Vec::new());
        for rank in self.running.iter().filter_map(|ranks| ranks.first()) {
            let RankInfo { host, identity, local_count, .. } = &self.ranks[*rank];
            check_limits(&[Slots { host: host.clone(), count: per_host }])?;
            if seen.insert(identity) {
                let missing = per_host.saturating_sub(*local_count);
                agents.extend(std::iter::repeat_n(self.agent_of[*rank], missing));
            }
        }
        let new = self.ranks.len()..self.ranks.len() + agents.len();
        check_total(new.end)?;
        if !new.is_empty() {
            self.start_ranks(agents);
        }
        Ok(new)
    }

    /// Starts a rank on each of these adopted agents, and gives every agent its routes for mail.
    pub(crate) fn start_ranks(&mut self, agents: Vec<usize>) {
        let first_new = self.ranks.len();
        self.agent_of.extend(agents);
        self.describe_ranks();
        let mut ranks_of = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, &agent) in self.agent_of.iter().enumerate() {
            ranks_of.entry(agent).or_default().push(rank);
        }
        let agents = ranks_of.iter().map(|(&agent, ranks)| (&self.hosts[agent].hello, &ranks[..]));
        let launcher_ip = launcher_ip(self.hosts.iter().map(|host| &host.hello));
        let mut routes = Routes::new(&Vec::from_iter(agents), launcher_ip);
        let between_hosts = wire::frame(&ToAgent::Routes(routes.between_hosts));
        let environment = forwarded_environment();
        for (&agent, ranks) in &ranks_of {
            let new = &ranks[ranks.partition_point(|&rank| rank < first_new)..];
            let own = routes.agents.remove(&ranks[0]).unwrap_or_default();
            // An agent that connected by TCP has the token, which must not cross the network.
            let is_child = self.agents[agent].as_ref().is_some_and(|it| it.process.is_some());
            let start = Start {
                role: self.settings.role.clone(),
                assignments: new.iter().map(|&rank| self.assignment(rank)).collect(),
                environment: environment.clone(),
                timeout: self.settings.timeout,
                show_output: self.settings.show_output,
                routes: own.own,
                listen_at: own.listen_at,
                token: is_child.then(|| self.settings.token.clone()),
            };
            self.running[agent].extend(new);
            if own.is_relay {
                self.send_frame(agent, &between_hosts);
            }
            self.send_frame(agent, &wire::frame(&ToAgent::Start(start)));
        }
        // An agent may have ended while the others were starting.
        ranks_of.into_keys().for_each(|agent| self.collect(agent));
    }

    fn describe_ranks(&mut self) {
        let mut counts = HashMap::<&Identity, usize>::new();
        let describe = |&agent: &usize| {
            let AgentHost { name, hello: Hello { identity, .. } } = &self.hosts[agent];
            let count = counts.entry(identity).or_default();
            *count += 1;
            let (host, identity) = (name.clone(), identity.clone());
            RankInfo { host, local_rank: *count - 1, local_count: 0, identity }
        };
        self.ranks = self.agent_of.iter().map(describe).collect();
        self.ranks.iter_mut().for_each(|rank| rank.local_count = counts[&rank.identity]);
    }

    fn assignment(&self, rank: usize) -> Assignment {
        let RankInfo { ref host, local_rank, local_count, .. } = self.ranks[rank];
        Assignment { rank, size: self.ranks.len(), local_rank, local_count, host: host.clone() }
    }
}

fn forwarded_environment() -> Vec<(String, String)> {
    env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| {
            FORWARDED_NAMES.contains(&name.as_str())
                || FORWARDED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        })
        .collect()
}
