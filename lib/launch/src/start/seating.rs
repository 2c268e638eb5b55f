//! Numbers the ranks of the agents that arrived, and sends each agent its orders.

use std::collections::{BTreeMap, HashMap};
use std::env;
use std::time::Duration;

use super::Arrival;
use crate::wire::{Orders, Seat};
use crate::{Identity, Job, Placement, RankInfo};

const FORWARDED_PREFIXES: [&str; 8] =
    ["FI_", "PSM2_", "PSM3_", "HFI_", "UCX_", "RDMAV_", "IBV_", "MLX5_"];
const FORWARDED_NAMES: [&str; 2] = ["I_MPI_FABRICS", "FABBENCH_ROOT"];

pub fn seat(
    job: &mut Job,
    placement: &Placement,
    arrived: BTreeMap<usize, Arrival>,
    role: &str,
    timeout: Duration,
) {
    let present: Vec<usize> =
        placement.agent_of.iter().copied().filter(|agent| arrived.contains_key(agent)).collect();
    let mut sharing = HashMap::<&Identity, (usize, usize)>::new();
    present.iter().for_each(|agent| sharing.entry(&arrived[agent].identity).or_default().1 += 1);

    for agent in &present {
        let Arrival { host, identity, .. } = &arrived[agent];
        let counts = sharing.entry(identity).or_default();
        let (local_rank, local_count) = *counts;
        counts.0 += 1;
        job.ranks.push(RankInfo {
            host: host.clone(),
            local_rank,
            local_count,
            identity: identity.clone(),
        });
    }

    let mut seats = HashMap::<usize, Vec<Seat>>::new();
    for (rank, (agent, info)) in present.iter().zip(&job.ranks).enumerate() {
        seats.entry(*agent).or_default().push(Seat {
            rank,
            size: present.len(),
            local_rank: info.local_rank,
            local_count: info.local_count,
            host: info.host.clone(),
        });
    }

    let environment = forwarded_environment();
    for (agent, Arrival { mut peer, .. }) in arrived {
        // Login chatter would only mislead if the connection drops later.
        peer.process.iter_mut().for_each(|process| process.forget_output());
        peer.notice_exit();
        let orders = Orders {
            role: role.to_owned(),
            seats: seats.remove(&agent).unwrap_or_default(),
            environment: environment.clone(),
            timeout,
            show_output: placement.show_output,
        };
        job.adopt(peer, orders);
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
