//! From the user's arguments to a host for every rank.

use std::collections::HashMap;
use std::time::Duration;

use crate::hosts::{self, Slots};
use crate::join::{self, Joining};
use crate::{BadInput, agent};

/// The most ranks in one job.
pub const MAX_RANKS: usize = 65_536;
/// The most hosts in one job.
pub const MAX_HOSTS: usize = 4096;
/// More than this on one host is a typing mistake, and would overload it.
const MAX_RANKS_PER_HOST: usize = 1024;

/// How many ranks a command wants when neither `--ranks` nor `--ppn` is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DefaultRanks {
    /// One on each distinct host.
    OnePerHost,
    /// One for each entry of `--hosts`, or each host of a file or allocation; two if that makes one.
    AtLeastTwo,
    /// One for each slot of the list, file or allocation; two if that makes one.
    EverySlot,
}

/// How an agent gets started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Local,
    Ssh,
    Srun,
    /// It is running already, and connects to the launcher.
    Joins,
}

#[derive(Debug, Clone)]
pub(crate) struct AgentPlan {
    pub host: String,
    pub route: Route,
}

/// A validated answer to "which rank runs where, and how does it get there?".
#[derive(Debug, Clone)]
pub struct Placement {
    pub(crate) agents: Vec<AgentPlan>,
    /// For each rank, an index into `agents`.
    pub(crate) agent_of: Vec<usize>,
    pub(crate) ssh: Option<Vec<String>>,
    pub(crate) remote_binary: Option<String>,
    pub(crate) show_output: bool,
    pub(crate) joining: Option<Joining>,
}

impl Placement {
    pub(crate) fn new(distributed: Vec<Slots>, route: impl Fn(&str) -> Route) -> Self {
        let (mut agents, mut agent_of, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for Slots { host, count } in distributed {
            let agent = *known.entry(host.to_ascii_lowercase()).or_insert(agents.len());
            if agent == agents.len() {
                agents.push(AgentPlan { route: route(&host), host });
            }
            agent_of.extend(std::iter::repeat_n(agent, count));
        }
        Self { agents, agent_of, ssh: None, remote_binary: None, show_output: false, joining: None }
    }

    /// Every rank has an agent of its own, and so keeps the CPUs that it was started on.
    pub(crate) fn joined(joining: Joining, here: String) -> Self {
        let others = (1..joining.size).map(|rank| format!("rank {rank}"));
        let distributed =
            [here.clone()].into_iter().chain(others).map(|host| Slots { host, count: 1 }).collect();
        let placed =
            Self::new(distributed, |host| if host == here { Route::Local } else { Route::Joins });
        Self { joining: Some(joining), ..placed }
    }

    /// The same without the ranks of some hosts. The other ranks keep their order.
    #[must_use]
    pub fn without(&self, leaves: impl Fn(&str) -> bool) -> Self {
        let (mut agents, mut places) = (Vec::new(), Vec::new());
        for agent in &self.agents {
            let stays = !leaves(&agent.host);
            places.push(stays.then_some(agents.len()));
            agents.extend(stays.then(|| agent.clone()));
        }
        let agent_of = self.agent_of.iter().filter_map(|&agent| places[agent]).collect();
        Self { agents, agent_of, ..self.clone() }
    }

    /// Whether something else started the ranks, so that [`Placement::hosts`] cannot name them.
    pub fn is_joined(&self) -> bool {
        self.joining.is_some()
    }

    /// Returns at once in the process that coordinates the job. Any other process that `srun`,
    /// `mpirun` or a person started serves its rank instead, and then exits: with status 0 if the
    /// coordinator ended the job and did not hold it, else 3.
    /// Call this before printing or creating anything.
    pub fn follow(&self, timeout: Duration) {
        if let Some(joining) = self.joining.as_ref().filter(|joining| joining.rank > 0) {
            std::process::exit(match join::follow(joining, timeout) {
                Ok(true) => 3,
                served => agent::report(served.map(drop)).into(),
            });
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.agent_of.len()
    }

    /// Each rank's host, in rank order. A rank that joins is called "rank N" here, since its host
    /// is known only from [`Job::ranks`](crate::Job::ranks).
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.agent_of.iter().map(|&agent| self.agents[agent].host.as_str())
    }
}

/// Turns available slots into ranks to start.
pub(crate) fn distribute(
    mut slots: Vec<Slots>,
    ranks: Option<usize>,
    ppn: Option<usize>,
    default: DefaultRanks,
) -> Result<Vec<Slots>, BadInput> {
    if ppn.is_some() || (default == DefaultRanks::OnePerHost && ranks.is_none()) {
        slots = hosts::merge(slots);
    }
    let offered = slots.iter().map(|slots| slots.count).sum::<usize>();
    let total = ranks.unwrap_or(match (ppn, default) {
        (Some(ppn), _) => ppn * slots.len(),
        (None, DefaultRanks::OnePerHost) => slots.len(),
        (None, DefaultRanks::AtLeastTwo) => slots.len().max(2),
        (None, DefaultRanks::EverySlot) => offered.max(2),
    });
    check_total(total)?;
    match ppn {
        Some(ppn) => fill(&mut slots, total, ppn)?,
        None => spread(&mut slots, total),
    }
    slots.retain(|slots| slots.count > 0);
    check_limits(&hosts::merge(slots.iter().cloned()))?;
    Ok(slots)
}

/// Gives each host `ppn` ranks until there are `total`.
fn fill(hosts: &mut [Slots], total: usize, ppn: usize) -> Result<(), BadInput> {
    let mut left = total;
    for host in hosts.iter_mut() {
        host.count = ppn.min(left);
        left -= host.count;
    }
    if left > 0 {
        let (needed, given) = (total.div_ceil(ppn), hosts.len());
        return Err(BadInput(format!(
            "--ranks {total} with --ppn {ppn} needs {needed} hosts, not {given}"
        )));
    }
    Ok(())
}

/// Gives ranks one at a time to the hosts with a free slot, starting again when all are full.
fn spread(hosts: &mut [Slots], total: usize) {
    let offered: Vec<usize> =
        hosts.iter_mut().map(|host| std::mem::take(&mut host.count)).collect();
    let mut free = std::collections::VecDeque::new();
    for _ in 0..total {
        if free.is_empty() {
            free.extend(offered.iter().copied().enumerate());
        }
        let Some((index, slots)) = free.pop_front() else { return };
        hosts[index].count += 1;
        if slots > 1 {
            free.push_back((index, slots - 1));
        }
    }
}

pub(crate) fn check_total(ranks: usize) -> Result<(), BadInput> {
    if ranks > MAX_RANKS {
        return Err(BadInput(format!(
            "{ranks} ranks exceed the limit of {MAX_RANKS}; lower --ranks or --ppn"
        )));
    }
    Ok(())
}

pub(crate) fn check_limits(hosts: &[Slots]) -> Result<(), BadInput> {
    if hosts.len() > MAX_HOSTS {
        return Err(BadInput(format!("{} hosts exceed the limit of {MAX_HOSTS}", hosts.len())));
    }
    match hosts.iter().find(|slots| slots.count > MAX_RANKS_PER_HOST) {
        Some(Slots { host, count }) => Err(BadInput(format!(
            "{count} ranks on {host} exceed the limit of {MAX_RANKS_PER_HOST} a host; name more hosts or fewer ranks"
        ))),
        None => Ok(()),
    }
}
