//! From the user's words to a host for every rank.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::hosts::{self, Slots};
use crate::{BadInput, Identity};

/// The most ranks in one job.
pub const MAX_RANKS: usize = 16_384;
/// The most hosts in one job.
pub const MAX_HOSTS: usize = 4096;
/// More than this on one host is a slip of the keyboard, and would swamp it.
const MAX_RANKS_PER_HOST: usize = 1024;

/// The arguments that say where to run.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Where {
    /// Hosts to run on, such as a,b or 'node[01-16]'; a,a is two ranks on a [default: the Slurm or
    /// PBS allocation, else this host]
    #[arg(long, value_name = "LIST", conflicts_with = "hostfile")]
    pub hosts: Option<String>,
    /// A file of hosts, as Slurm, PBS, Open MPI or MPICH write it
    #[arg(long, value_name = "FILE")]
    pub hostfile: Option<PathBuf>,
    /// Number of ranks in all
    #[arg(long, value_name = "N")]
    pub ranks: Option<usize>,
    /// Number of ranks on each host
    #[arg(long, value_name = "N")]
    pub ppn: Option<usize>,
    /// How to reach a host, run as: COMMAND HOST REMOTE_COMMAND [default: ssh, in batch mode]
    #[arg(long, value_name = "COMMAND")]
    pub ssh: Option<String>,
    /// The fabbench binary to run on other hosts [default: this one, copied if need be]
    #[arg(long, value_name = "PATH")]
    pub remote_binary: Option<String>,
    /// Show what ranks and their libraries print, on standard error
    #[arg(long)]
    pub rank_output: bool,
}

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
}

impl Placement {
    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.agent_of.len()
    }

    /// Each rank's host, in rank order.
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.agent_of.iter().map(|&agent| self.agents[agent].host.as_str())
    }
}

impl Where {
    /// Checks the arguments and places the ranks. Starts nothing.
    pub fn resolve(&self, default: DefaultRanks) -> Result<Placement, BadInput> {
        for (flag, value) in [("--ranks", self.ranks), ("--ppn", self.ppn)] {
            if value.is_some_and(|value| !(1..=MAX_RANKS).contains(&value)) {
                return Err(BadInput(format!("{flag} must be from 1 to {MAX_RANKS}")));
            }
        }
        let mut placement = Placement {
            agents: Vec::new(),
            agent_of: Vec::new(),
            ssh: self.ssh.as_deref().map(split_command).transpose()?,
            remote_binary: self.remote_binary.clone(),
            show_output: self.rank_output,
        };
        let here = Identity::here();
        let (slots, route) = match self.listed()? {
            Some(slots) => (slots, Route::Ssh),
            None => (vec![Slots { host: here.host_name.clone(), count: 1 }], Route::Local),
        };
        let mut known = HashMap::new();
        for Slots { host, count } in self.deal(slots, default)? {
            let agent = *known.entry(host.to_ascii_lowercase()).or_insert(placement.agents.len());
            if agent == placement.agents.len() {
                let direct = route == Route::Ssh && self.ssh.is_none() && here.is_called(&host);
                placement
                    .agents
                    .push(AgentPlan { host, route: if direct { Route::Local } else { route } });
            }
            placement.agent_of.extend(std::iter::repeat_n(agent, count));
        }
        Ok(placement)
    }

    fn listed(&self) -> Result<Option<Vec<Slots>>, BadInput> {
        let Some(list) = &self.hosts else {
            return self.hostfile.as_deref().map(hosts::read_file).transpose();
        };
        let hosts = hosts::expand(list).map_err(|why| BadInput(format!("--hosts: {why}")))?;
        if hosts.is_empty() {
            return Err(BadInput("--hosts names no host; write it like a,b".to_owned()));
        }
        Ok(Some(hosts.into_iter().map(|host| Slots { host, count: 1 }).collect()))
    }

    /// Turns slots on offer into ranks to start.
    fn deal(&self, mut slots: Vec<Slots>, default: DefaultRanks) -> Result<Vec<Slots>, BadInput> {
        if self.ppn.is_some() || (default == DefaultRanks::OnePerHost && self.ranks.is_none()) {
            slots = hosts::merge(slots);
        }
        let offered = slots.iter().map(|slots| slots.count).sum::<usize>();
        let total = self.ranks.unwrap_or(match (self.ppn, default) {
            (Some(ppn), _) => ppn * slots.len(),
            (None, DefaultRanks::OnePerHost) => slots.len(),
            (None, DefaultRanks::AtLeastTwo) => slots.len().max(2),
            (None, DefaultRanks::EverySlot) => offered.max(2),
        });
        if total > MAX_RANKS {
            return Err(BadInput(format!(
                "{total} ranks exceed the limit of {MAX_RANKS}; lower --ranks or --ppn"
            )));
        }
        match self.ppn {
            Some(ppn) => fill(&mut slots, total, ppn)?,
            None => spread(&mut slots, total),
        }
        slots.retain(|slots| slots.count > 0);
        check_limits(&hosts::merge(slots.iter().cloned()))?;
        Ok(slots)
    }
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

/// Deals ranks one at a time to the hosts with a free slot, starting again when all are full.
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

fn check_limits(hosts: &[Slots]) -> Result<(), BadInput> {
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

fn split_command(command: &str) -> Result<Vec<String>, BadInput> {
    match shell_words::split(command) {
        Ok(words) if !words.is_empty() => Ok(words),
        Ok(_) => Err(BadInput("--ssh is empty; write it like 'ssh -p 2222'".to_owned())),
        Err(error) => Err(BadInput(format!("--ssh: {error}"))),
    }
}
