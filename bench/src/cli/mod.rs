//! The arguments that measuring commands share.

mod memory;
mod mpirun;
mod per_host;
mod sizes;
mod verbs;

pub use memory::Memory;
pub use per_host::{Cpus, PerHost};
pub use sizes::{Sizes, parse_size};
pub use verbs::{Verbs as VerbsArgs, parse_pkey};

use crate::catalog::Effort;
use crate::exit::{Failure, refuse_if};
use crate::measure::payload::Verify;
use crate::transport::{Device, Options, TransportName};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use fabbench_accept::Spec;
use fabbench_doctor::Requirements;
use fabbench_launch::{Placement, RankInfo, Where};
use fabbench_results::Format;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_TIME: Duration = Duration::from_millis(100);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Where to run, and over what.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Where")]
pub struct JobArgs {
    #[command(flatten)]
    pub hosts: Where,
    /// What carries the messages
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub transport: TransportName,
    /// Adapter, a list such as mlx5_[0-7] or ^mlx5_2, or an interface for tcp; per host as a=mlx5_0,b=mlx5_1:2
    #[arg(long, value_name = "NAME[:PORT]")]
    pub device: Vec<PerHost<Device>>,
    /// Where messages are: host, cuda or cuda:N; per host as a=cuda,b=host [default: host; accept tests both]
    #[arg(long, value_name = "KIND")]
    pub memory: Vec<PerHost<Memory>>,
    /// CPUs for each host's ranks, such as 2,4-7; per host as a=2,b=6 [default: near the adapter]
    #[arg(long, value_name = "LIST")]
    pub cpu: Vec<PerHost<Cpus>>,
    /// libfabric provider, such as verbs, efa or cxi [default: FI_PROVIDER, else the best]
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    pub provider: Option<String>,
    /// The MPI library to measure [default: the one that belongs to mpirun]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub mpi_library: Option<PathBuf>,
    /// Give up after this long without progress
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    pub timeout: Duration,
    /// Messages handed over in one call [default: 64]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1 << 16), help_heading = "What")]
    pub batch: Option<usize>,
    #[command(flatten)]
    pub verbs: verbs::Verbs,
}

impl JobArgs {
    /// Refuses a per-host setting for a host that is not in the job, and options that cannot apply.
    pub fn check(&self, placement: &Placement) -> Result<(), Failure> {
        if !placement.is_joined() {
            self.check_hosts(&Vec::from_iter(placement.hosts()))?;
        }
        match self.settled_transport() {
            TransportName::Auto => Ok(()),
            transport => {
                self.transport_options().check(transport)?;
                self.check_launcher(transport, placement)
            }
        }
    }

    fn check_launcher(
        &self,
        transport: TransportName,
        placement: &Placement,
    ) -> Result<(), Failure> {
        if placement.is_joined() || !transport.capabilities().needs_mpi {
            return Ok(());
        }
        let named = self.hosts.hosts.is_some() || self.hosts.hostfile.is_some();
        let spread = placement.hosts().any(|host| Some(host) != placement.hosts().next());
        let arguments = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        Err(Failure::bad_input(format_args!(
            "{transport} needs at least two ranks that the library's own launcher has started. \
             With your MPI's module loaded, run:\n{}\nUnder Slurm, srun can take mpirun's place",
            mpirun::command(placement, named || spread, arguments)
        )))
    }

    /// The first of those checks, for ranks that join by themselves and name their hosts only then.
    pub fn check_joined(&self, placement: &Placement, ranks: &[RankInfo]) -> Result<(), Failure> {
        if !placement.is_joined() {
            return Ok(());
        }
        self.check_hosts(&Vec::from_iter(ranks.iter().map(|rank| rank.host.as_str())))
    }

    fn check_hosts(&self, hosts: &[&str]) -> Result<(), Failure> {
        PerHost::check_among(&self.device, "--device", hosts)?;
        PerHost::check_among(&self.memory, "--memory", hosts)?;
        PerHost::check_among(&self.cpu, "--cpu", hosts)?;
        PerHost::check_among(&self.verbs.gid_index, "--gid-index", hosts)
    }

    /// Whether `--memory` names a GPU for any host.
    pub fn names_gpu(&self) -> bool {
        PerHost::values(&self.memory).any(|memory| memory.api().is_some())
    }

    pub fn transport_options(&self) -> Options {
        Options {
            devices: PerHost::values(&self.device).cloned().collect(),
            provider: self.provider.clone(),
            refuse_sockets: false,
            needs_adapter: false,
            gpu_memory: self.names_gpu(),
            batch: self.batch,
            names_mpi_library: self.mpi_library.is_some(),
            verbs: self.verbs.any_given().then(|| self.verbs.config()),
        }
    }

    /// `--transport`, or the one that another option implies.
    pub fn settled_transport(&self) -> TransportName {
        self.settle(self.transport)
    }

    /// An option such as `--provider` settles `auto` before any host is seen.
    fn settle(&self, transport: TransportName) -> TransportName {
        let implied = self.transport_options().implied_transport();
        implied.filter(|_| transport == TransportName::Auto).map_or(transport, |(name, _)| name)
    }

    /// What `doctor` must find on a host for a job with these arguments.
    pub fn requirements(&self, transport: TransportName, host: &str) -> Requirements {
        let transport = self.settle(transport);
        let device = PerHost::get(&self.device, host);
        Requirements {
            gid_index: PerHost::get(&self.verbs.gid_index, host).copied(),
            pkey: self.verbs.config().pkey,
            // The job's own connections try the GPUs that it uses.
            gpu_memory: Some(false),
            ..transport.requirements(device.filter(|_| !transport.capabilities().own_device_names))
        }
    }
}

/// How much to measure.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct MeasureArgs {
    /// Message sizes: a doubling range such as 1:4M, or a list such as 8,4K
    #[arg(long, value_name = "SIZES")]
    pub sizes: Option<Sizes>,
    /// Samples for each size, over all rounds
    #[arg(long, value_name = "N", value_parser = count::<u64>(1 << 40), conflicts_with = "duration")]
    pub iters: Option<u64>,
    /// Time for each size, over all rounds [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub duration: Option<Duration>,
    /// Passes over the sizes; their disagreement is shown as spread
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count::<u64>(1000))]
    pub rounds: u64,
    /// How payloads are checked
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub verify: Verify,
}

impl MeasureArgs {
    /// What the user asked for, or else the test's `own` counts, or else the default time.
    pub fn effort(&self, own: Option<Effort>) -> Effort {
        let samples = self.iters.map(|count| Effort::Samples { count, warm_up: None });
        samples.or(self.duration.map(Effort::Time)).or(own).unwrap_or(Effort::Time(DEFAULT_TIME))
    }
}

/// What becomes of the results.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// How rows are printed
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
    /// Folder for the run [default: a new one under ./fabbench-results]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Only print
    #[arg(long, conflicts_with = "out")]
    pub no_save: bool,
    /// Text to keep with every row
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub label: String,
    /// Make N independent runs with fresh processes, each in a subfolder, for `compare`
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<u64>(1000))]
    pub repeat: u64,
    /// Log each phase to standard error, with its time
    #[arg(long, short)]
    pub verbose: bool,
    /// Whether the run is a night of a history.
    #[arg(skip)]
    pub in_history: bool,
}

impl OutputArgs {
    /// A history's verdict takes the place of the table.
    pub fn prints_rows(&self) -> bool {
        !self.in_history || self.format != Format::Table
    }

    /// Refuses repeats on ranks that cannot be started afresh.
    pub fn check(&self, placement: &Placement) -> Result<(), Failure> {
        refuse_if(
            self.repeat > 1 && placement.is_joined(),
            "--repeat needs fresh ranks for each run, and those started by srun, mpirun or \
             --join serve only one. Repeat the whole command instead",
        )
    }
}

/// The transport that a spec requires, or else the named one.
pub fn spec_transport(named: TransportName, spec: &Spec) -> Result<TransportName, Failure> {
    let required =
        spec.transport.as_ref().and_then(|name| TransportName::from_str(name, true).ok());
    let required = required.unwrap_or(named);
    refuse_if(
        named != TransportName::Auto && named != required,
        format_args!("the spec requires {required}, but --transport is {named}"),
    )?;
    Ok(required)
}

/// A value as the command line spells it.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Parses a whole number from 1 to `most`.
pub fn count<T: TryFrom<u64>>(most: u64) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..=most)
}

/// Parses `500ms`, `10s` or `8h`. A bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let unit = if text.trim().parse::<f64>().is_ok() { "s" } else { "" };
    humantime::parse_duration(&format!("{}{unit}", text.trim()))
        .ok()
        .filter(|time| !time.is_zero() && *time <= YEAR)
        .ok_or_else(|| {
            "expected a time above zero and up to a year, such as 500ms, 10s or 8h".to_owned()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_units_or_bare_seconds() {
        assert_eq!(parse_time("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_time("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_time("8h"), Ok(Duration::from_secs(8 * 3600)));
        for bad in ["", "0", "-1", "soon", "inf", "400days"] {
            assert!(parse_time(bad).is_err(), "{bad}");
        }
    }
}
