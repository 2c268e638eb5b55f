//! What a scheduler or an MPI launcher says about this process, through its environment.

use std::env;
use std::fs;
use std::path::Path;

use crate::hosts::{self, Slots};
use crate::{BadInput, MAX_RANKS};

/// This process's place among the copies that `srun` or `mpirun` started.
#[derive(Debug)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
    /// The same in all copies, and different in any other job.
    pub job: Vec<u8>,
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
    })
}

/// `None` unless there are several copies. MPI comes first, because inside an allocation its
/// ranks inherit the variables of the step that holds its daemons.
pub fn membership() -> Option<Membership> {
    let step = || values(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
    let open_mpi = || values(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    // `srun --pty bash` has a whole step's variables, and a batch script submitted there inherits them.
    let interactive = variable("SLURM_PTY_PORT").is_some() && !task_lacks_terminal();
    let in_a_step = !interactive && !task_is_batch_script();
    member("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", open_mpi)
        .or_else(|| variable("MPI_LOCALNRANKS").and(member("PMI_RANK", "PMI_SIZE", hydra_job)))
        .or_else(|| member("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", step).filter(|_| in_a_step))
        .filter(|membership| membership.size > 1)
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

/// The nodes of the PBS or Torque job, with their slots.
pub fn pbs_allocation() -> Result<Option<Vec<Slots>>, BadInput> {
    let read = |path: String| hosts::read_file(Path::new(&path));
    variable("PBS_NODEFILE")
        .map(read)
        .transpose()
        .map_err(|bad| BadInput(format!("PBS_NODEFILE: {bad}")))
}
