//! The arguments that say where to run, and what they mean here.

use std::collections::HashSet;
use std::env;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::hosts::{self, Slots};
use crate::join::{Joining, Rendezvous, TOKEN_VARIABLE, Token};
use crate::placement::{Route, distribute};
use crate::site::{self, Membership};
use crate::{BadInput, DefaultRanks, Identity, MAX_RANKS, Placement};

/// More than the longest secret takes in any encoding.
const MAX_TOKEN_FILE_BYTES: u64 = 4096;

/// The arguments that say where to run.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Where {
    /// Hosts to run on, such as a,b or 'node[01-16]'; a,a is two ranks on a [default: the Slurm,
    /// PBS or LSF allocation, else this host]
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
    /// Join ranks started by hand, where rank 0 listens; the job's secret is in FABBENCH_TOKEN
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "join_dir")]
    pub join: Option<String>,
    /// With --join: this process's rank, from 0 [default: JOB_COMPLETION_INDEX]
    #[arg(long, value_name = "N", requires_all = ["join", "ranks"])]
    pub rank: Option<usize>,
    /// With --join: a file that holds the job's secret
    #[arg(long, value_name = "FILE", requires = "join")]
    pub token_file: Option<PathBuf>,
    /// Under srun or mpirun: a folder that all hosts share [default: home, and the current folder]
    #[arg(long, value_name = "DIR")]
    pub join_dir: Option<PathBuf>,
    /// Show what ranks and their libraries print, and the launcher's message count, on standard error
    #[arg(long)]
    pub rank_output: bool,
}

impl Where {
    /// Checks the arguments and places the ranks. Starts nothing.
    pub fn resolve(&self, default: DefaultRanks) -> Result<Placement, BadInput> {
        for (flag, value) in [("--ranks", self.ranks), ("--ppn", self.ppn)] {
            if value.is_some_and(|value| !(1..=MAX_RANKS).contains(&value)) {
                return Err(BadInput(format!("{flag} must be from 1 to {MAX_RANKS}")));
            }
        }
        let here = Identity::here();
        let mut placement = match self.joining()? {
            Some(joining) => Placement::joined(joining, here.host_name),
            None => self.place(default, &here)?,
        };
        placement.ssh = self.ssh.as_deref().map(split_command).transpose()?;
        placement.remote_binary.clone_from(&self.remote_binary);
        placement.show_output = self.rank_output;
        Ok(placement)
    }

    fn place(&self, default: DefaultRanks, here: &Identity) -> Result<Placement, BadInput> {
        let slurm = site::slurm_allocation()?;
        let nodes: HashSet<_> = slurm.iter().flatten().map(|slots| slots.host.clone()).collect();
        let offered = self
            .listed()?
            .or(slurm)
            .map_or_else(site::other_allocation, |slots| Ok(Some(slots)))?;
        let named = offered.is_some();
        let offered =
            offered.unwrap_or_else(|| vec![Slots { host: here.host_name.clone(), count: 1 }]);
        let distributed = distribute(offered, self.ranks, self.ppn, default)?;
        let through_srun = distributed.iter().all(|slots| nodes.contains(&slots.host))
            && !distributed.iter().all(|slots| here.is_called(&slots.host));
        Ok(Placement::new(distributed, |host| match self.ssh {
            Some(_) if named => Route::Ssh,
            _ if through_srun => Route::Srun,
            _ if here.is_called(host) => Route::Local,
            _ => Route::Ssh,
        }))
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

    /// This process's part, if something else started one process for each rank.
    fn joining(&self) -> Result<Option<Joining>, BadInput> {
        let given = self.rank.zip(self.ranks).map(|(rank, size)| Membership::by_hand(rank, size));
        let found = match given {
            Some(given) => Some(given),
            None => site::membership(self.ranks, self.join.is_some())?,
        };
        let Some(Membership { rank, size, job, address, by_hand }) = found else {
            return match self.join {
                Some(_) => Err(BadInput("--join needs --rank and --ranks".to_owned())),
                None => Ok(None),
            };
        };
        self.check_membership(rank, size)?;
        let rendezvous = match self.join.as_ref().or(address.as_ref()) {
            Some(address) => self.address(address)?,
            None => self.files(&job),
        };
        Ok(Some(Joining { rank, size, rendezvous, by_hand }))
    }

    fn check_membership(&self, rank: usize, size: usize) -> Result<(), BadInput> {
        let placing = [
            ("--hosts", self.hosts.is_some()),
            ("--hostfile", self.hostfile.is_some()),
            ("--ppn", self.ppn.is_some()),
            ("--ranks", self.ranks.is_some_and(|ranks| ranks != size)),
        ];
        let why = if let Some((flag, _)) = placing.iter().find(|(_, given)| *given) {
            format!(
                "this is one of {size} processes, as under srun or mpirun, so the ranks are placed already; drop {flag}, or start a single process"
            )
        } else if size > MAX_RANKS {
            format!("{size} ranks exceed the limit of {MAX_RANKS}")
        } else if rank >= size {
            format!("rank {rank} is not one of 0 to {}", size.saturating_sub(1))
        } else {
            return Ok(());
        };
        Err(BadInput(why))
    }

    fn address(&self, address: &str) -> Result<Rendezvous, BadInput> {
        let bad = || {
            BadInput(
                "--join takes rank 0's host and a port, like node1:7471 or [fd00::1]:7471"
                    .to_owned(),
            )
        };
        let (host, port) = address.rsplit_once(':').ok_or_else(bad)?;
        let port = port.parse().ok().filter(|&port| port != 0).ok_or_else(bad)?;
        let host = host.trim_matches(['[', ']']).to_owned();
        hosts::check_name(&host).map_err(|_| bad())?;
        Ok(Rendezvous::Address { host, port, token: self.token()? })
    }

    /// From the file if one is named, and else from the environment.
    fn token(&self) -> Result<Token, BadInput> {
        let mut bytes = Vec::new();
        match &self.token_file {
            Some(path) => File::open(path)
                .and_then(|file| file.take(MAX_TOKEN_FILE_BYTES).read_to_end(&mut bytes))
                .map(drop)
                .map_err(|error| BadInput(format!("--token-file {}: {error}", path.display())))?,
            None => bytes = env::var_os(TOKEN_VARIABLE).unwrap_or_default().into_encoded_bytes(),
        }
        Token::from_secret(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|why| {
            BadInput(format!("to join, {why}, in {TOKEN_VARIABLE} or --token-file; `openssl rand -hex 16` makes one"))
        })
    }

    fn files(&self, job: &[u8]) -> Rendezvous {
        let name = format!(".fabbench-join-{}", hex::encode(&Sha256::digest(job)[..12]));
        let folders = match &self.join_dir {
            Some(folder) => vec![folder.clone()],
            None => env::home_dir().into_iter().chain([PathBuf::from(".")]).collect(),
        };
        Rendezvous::Files(folders.iter().map(|folder| folder.join(&name)).collect())
    }
}

fn split_command(command: &str) -> Result<Vec<String>, BadInput> {
    match shell_words::split(command) {
        Ok(words) if !words.is_empty() => Ok(words),
        Ok(_) => Err(BadInput("--ssh is empty; write it like 'ssh -p 2222'".to_owned())),
        Err(error) => Err(BadInput(format!("--ssh: {error}"))),
    }
}
