//! What a scheduler or an MPI launcher says about this process, through its environment.

use std::env;
use std::fs;
use std::path::Path;

use crate::hosts::{self, Slots};
use crate::join::TOKEN_VARIABLE;
use crate::{BadInput, MAX_RANKS};

/// This process's place among the copies that `srun`, `mpirun` or the like started.
#[derive(Debug)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
    /// The same in all copies, and different in any other job.
    pub job: Vec<u8>,
    /// Where rank 0 is to listen, if the launcher says.
    pub address: Option<String>,
    /// Whether the copies may start far apart in time.
    pub by_hand: bool,
}

impl Membership {
    pub fn by_hand(rank: usize, size: usize) -> Self {
        Self { rank, size, job: Vec::new(), address: None, by_hand: true }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn values(names: &[&str]) -> Vec<u8> {
    names.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join("\0").into_bytes()
}

fn member(rank: &str, size: &str, job: impl FnOnce() -> Vec<u8>) -> Option<Membership> {
    Some(Membership {
        rank: variable(rank)?.parse().ok()?,
        size: variable(size)?.parse().ok()?,
        job: job(),
        address: None,
        by_hand: false,
    })
}

/// `None` unless there are several copies. `ranks` is `--ranks`, which gives the size where the
/// launcher does not. With `joins`, an Indexed Job of Kubernetes counts too.
///
/// The launcher that is usually innermost comes first: MPI's ranks, for one, inherit the variables
/// of the Slurm step that holds its daemons.
pub fn membership(ranks: Option<usize>, joins: bool) -> Result<Option<Membership>, BadInput> {
    let flux = || values(&["FLUX_JOB_ID", "FLUX_JOB_ID_PATH", "FLUX_KVS_NAMESPACE"]);
    let several = |membership: &Membership| membership.size > 1;
    let pod = variable("JOB_COMPLETION_INDEX").filter(|_| joins).and_then(|it| it.parse().ok());
    let known = (variable("TORCHELASTIC_RUN_ID").and_then(|_| torch()))
        .or_else(|| member("FLUX_TASK_RANK", "FLUX_JOB_SIZE", flux).filter(several))
        .or_else(mpi_or_slurm);
    let membership = match known {
        None => pals(ranks)?,
        known => known,
    };
    let membership = membership
        .or_else(|| pod.zip(ranks).map(|(rank, size)| Membership::by_hand(rank, size)))
        // A training pod has these variables in every shell, so only the token shows a wish to join.
        .or_else(|| variable(TOKEN_VARIABLE).and_then(|_| torch()))
        .filter(several);
    if membership.is_none() {
        refuse_unknown_launcher()?;
    }
    Ok(membership)
}

/// Each copy would otherwise measure its own host's memory. Rank 0 is let through, since an
/// interactive shell may have these variables too; the other copies make the launcher fail.
fn refuse_unknown_launcher() -> Result<(), BadInput> {
    let names =
        ["JSM_NAMESPACE_RANK", "MV2_COMM_WORLD_RANK", "ALPS_APP_PE", "PMIX_RANK", "PMI_RANK"];
    match names.into_iter().find(|name| variable(name).is_some_and(|rank| rank != "0")) {
        None => Ok(()),
        Some(name) => Err(BadInput(format!(
            "{name} shows that a launcher which fabbench does not know started several copies. \
             Start only one, with --hosts, or give each --join HOST:PORT --ranks N --rank ${name}"
        ))),
    }
}

/// PyTorch's variables. Its own store may hold `MASTER_PORT`, so rank 0 listens on the next port.
fn torch() -> Option<Membership> {
    let port = variable("MASTER_PORT")?.parse::<u16>().ok()?.checked_add(1)?;
    let address = Some(format!("{}:{port}", variable("MASTER_ADDR")?));
    Some(Membership { address, by_hand: true, ..member("RANK", "WORLD_SIZE", Vec::new)? })
}

/// Cray's `mpiexec` does not always say how many copies it started.
fn pals(ranks: Option<usize>) -> Result<Option<Membership>, BadInput> {
    let Some(rank) = variable("PALS_RANKID").and_then(|rank| rank.parse().ok()) else {
        return Ok(None);
    };
    let size = variable("PMI_SIZE").and_then(|size| size.parse().ok()).or(ranks).ok_or_else(|| {
        let why = "PALS (mpiexec or aprun) started this process and does not say how many others; \
                   add --ranks with the number that you gave to -n";
        BadInput(why.to_owned())
    })?;
    Ok(Some(Membership { rank, size, job: values(&["PALS_APID"]), address: None, by_hand: false }))
}

fn mpi_or_slurm() -> Option<Membership> {
    let step = || values(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
    let open_mpi = || values(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    // `srun --pty bash` has a whole step's variables, and a batch script submitted there inherits them.
    let interactive = variable("SLURM_PTY_PORT").is_some() && !task_lacks_terminal();
    // Flux may itself be a step, and its jobs are then not that step's tasks.
    let in_a_step = !interactive && !task_is_batch_script() && variable("FLUX_URI").is_none();
    member("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", open_mpi)
        .or_else(|| variable("MPI_LOCALNRANKS").and(member("PMI_RANK", "PMI_SIZE", hydra_job)))
        .or_else(|| member("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", step).filter(|_| in_a_step))
}

/// A step that is started from an interactive one inherits `SLURM_PTY_PORT`, but not the terminal.
fn task_lacks_terminal() -> bool {
    let input = |task| fs::read_link(format!("/proc/{task}/fd/0")).ok();
    variable("SLURM_TASK_PID").and_then(input).is_some_and(|input| !input.starts_with("/dev/pts"))
}

/// The task's parent is a `slurmstepd`, whose title names its step, as in `[12.batch]`.
fn task_is_batch_script() -> bool {
    variable("SLURM_TASK_PID")
        .is_some_and(|task| command_line(&parent_of(&task)).contains(".batch]"))
}

fn command_line(process: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap_or_default()
}

fn parent_of(process: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"));
    parent.unwrap_or_default().trim().to_owned()
}

/// Hydra (MPICH, Intel MPI) exports no job id, but tells each proxy where `mpiexec` listens.
fn hydra_job() -> Vec<u8> {
    let mut process = std::os::unix::process::parent_id().to_string();
    // A wrapper script or two may stand between.
    for _ in 0..8 {
        let line = command_line(&process);
        let words: Vec<_> = line.split('\0').collect();
        let options = ["--control-port", "--upstream-host", "--upstream-port"];
        let found: Vec<_> = words.windows(2).filter(|pair| options.contains(&pair[0])).collect();
        if !found.is_empty() {
            return found.concat().concat().into_bytes();
        }
        process = parent_of(&process);
    }
    values(&["SLURM_JOB_ID", "PBS_JOBID", "PMI_SIZE"])
}

/// The nodes of the Slurm allocation, with their task counts.
pub fn slurm_allocation() -> Result<Option<Vec<Slots>>, BadInput> {
    let Some(list) = variable("SLURM_JOB_ID").and(variable("SLURM_JOB_NODELIST")) else {
        return Ok(None);
    };
    let nodes =
        hosts::expand(&list).map_err(|why| BadInput(format!("SLURM_JOB_NODELIST: {why}")))?;
    let tasks = variable("SLURM_TASKS_PER_NODE").unwrap_or_default();
    let counts = task_counts(&tasks).chain(std::iter::repeat(1));
    let slots: Vec<_> =
        nodes.into_iter().zip(counts).map(|(host, count)| Slots { host, count }).collect();
    Ok((!slots.is_empty()).then_some(slots))
}

/// Reads `2(x3),1` as 2, 2, 2, 1.
fn task_counts(text: &str) -> impl Iterator<Item = usize> {
    text.split(',').flat_map(|run| {
        let (count, times) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        std::iter::repeat_n(
            count.parse().unwrap_or(1).clamp(1, MAX_RANKS),
            times.parse().unwrap_or(1),
        )
    })
}

/// The nodes of the PBS, Torque or LSF job, with their slots.
pub fn other_allocation() -> Result<Option<Vec<Slots>>, BadInput> {
    for name in ["PBS_NODEFILE", "LSB_DJOB_HOSTFILE"] {
        if let Some(path) = variable(name) {
            let slots = hosts::read_file(Path::new(&path));
            return slots.map(Some).map_err(|bad| BadInput(format!("{name}: {bad}")));
        }
    }
    // This is `HOST SLOTS HOST SLOTS ...`.
    let Some(list) = variable("LSB_MCPU_HOSTS") else { return Ok(None) };
    let words = Vec::from_iter(list.split_whitespace());
    let lines = Vec::from_iter(words.chunks(2).map(|pair| pair.join(" ")));
    let slots = hosts::parse_file(&lines.join("\n"));
    slots.map(Some).map_err(|why| BadInput(format!("LSB_MCPU_HOSTS: {why}")))
}
