//! Numbers the ranks of the agents that are ready, and tells each agent what to start.

use std::collections::{BTreeMap, HashMap};
use std::env;
use std::time::Duration;

use super::ReadyAgent;
use super::routes::{Routes, launcher_ip};
use crate::join::Token;
use crate::wire::{self, Assignment, Start, ToAgent};
use crate::{Identity, Job, Placement, RankInfo};

const FORWARDED_PREFIXES: [&str; 8] =
    ["FI_", "PSM2_", "PSM3_", "HFI_", "UCX_", "RDMAV_", "IBV_", "MLX5_"];
const FORWARDED_NAMES: [&str; 2] = ["I_MPI_FABRICS", "FABBENCH_ROOT"];

pub fn start_ranks(
    job: &mut Job,
    placement: &Placement,
    ready: BTreeMap<usize, ReadyAgent>,
    (role, token): (&str, &Token),
    timeout: Duration,
) {
    let agent_of = placement.agent_of.iter().copied().filter(|agent| ready.contains_key(agent));
    let agent_of: Vec<usize> = agent_of.collect();
    job.ranks = describe_ranks(agent_of.iter().map(|agent| &ready[agent]));
    let mut ranks_of = BTreeMap::<usize, Vec<usize>>::new();
    (0..).zip(agent_of).for_each(|(rank, agent)| ranks_of.entry(agent).or_default().push(rank));

    let agents = ranks_of.iter().map(|(agent, ranks)| (&ready[agent].hello, ranks.clone()));
    let launcher_ip = launcher_ip(ready.values().map(|agent| &agent.hello));
    let mut routes = Routes::new(&Vec::from_iter(agents), launcher_ip);
    let between_hosts = wire::frame(&ToAgent::Routes(routes.between_hosts));

    let environment = forwarded_environment();
    for (agent, ReadyAgent { mut connection, .. }) in ready {
        // What the login printed would only mislead if the connection drops later.
        connection.process.iter_mut().for_each(|process| process.forget_output());
        connection.notice_exit();
        let ranks = &ranks_of[&agent];
        let own = routes.agents.remove(&ranks[0]).unwrap_or_default();
        if own.is_relay {
            connection.link.queue_bytes(&between_hosts);
        }
        let assignment = |&rank: &usize| {
            let RankInfo { ref host, local_rank, local_count, .. } = job.ranks[rank];
            Assignment { rank, size: job.ranks.len(), local_rank, local_count, host: host.clone() }
        };
        let start = Start {
            role: role.to_owned(),
            assignments: ranks.iter().map(assignment).collect(),
            environment: environment.clone(),
            timeout,
            show_output: placement.show_output,
            routes: own.own,
            listen_at: own.listen_at,
            // An agent that connected by TCP has the token, which must not cross the network.
            token: connection.process.is_some().then(|| token.clone()),
        };
        job.adopt(connection, start);
    }
}

/// Takes each rank's agent, in rank order.
fn describe_ranks<'a>(agents: impl Iterator<Item = &'a ReadyAgent>) -> Vec<RankInfo> {
    let mut counts = HashMap::<&Identity, usize>::new();
    let describe = |agent: &'a ReadyAgent| {
        let (host, identity) = (agent.host.clone(), &agent.hello.identity);
        let count = counts.entry(identity).or_default();
        *count += 1;
        RankInfo { host, local_rank: *count - 1, local_count: 0, identity: identity.clone() }
    };
    let mut ranks: Vec<_> = agents.map(describe).collect();
    ranks.iter_mut().for_each(|rank| rank.local_count = counts[&rank.identity]);
    ranks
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
