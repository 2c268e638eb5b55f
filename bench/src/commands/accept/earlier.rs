//! The run that `--resume` or `--retest` continues, and the topology files that stay with a run.

use super::Args;
use crate::cli::VerbsArgs;
use crate::exit::Failure;
use clap::Args as _;
use clap::parser::ValueSource;
use fabbench_accept::{SavedRun, Topology};
use fabbench_results::text;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Besides the verbs options, these change what is measured.
const MEASURING_OPTIONS: [&str; 4] = ["device", "memory", "provider", "batch"];

pub fn refusal<E: Display>(args: &Args) -> impl Fn(E) -> Failure {
    let option = if args.retest.is_some() { "--retest" } else { "--resume" };
    let folder = args.earlier_run().unwrap_or(Path::new("")).display();
    move |why| {
        Failure::bad_input(format_args!("{option} cannot continue the run in {folder}: {why}"))
    }
}

pub fn open(args: &Args) -> Result<Option<SavedRun>, Failure> {
    let Some(folder) = args.earlier_run() else { return Ok(None) };
    let mut saved = SavedRun::open(folder).map_err(refusal(args))?;
    if let Some(command) = &saved.format_1_command {
        saved.plan.options = measuring_options(command.iter().map(OsString::from));
    }
    Ok(Some(saved))
}

/// The options of a command line that two runs must share for their figures to be judged together.
///
/// Values for single hosts are left out, since a retest has other hosts.
pub fn measuring_options(command: impl Iterator<Item = OsString>) -> BTreeMap<String, String> {
    let verbs = VerbsArgs::augment_args(clap::Command::new("verbs"));
    let accept = Args::augment_args(clap::Command::new("accept")).ignore_errors(true);
    let given = accept.clone().try_get_matches_from(command.skip(1)).unwrap_or_default();
    let value = |option: &clap::Arg| {
        let id = option.get_id().as_str();
        let counts =
            MEASURING_OPTIONS.contains(&id) || verbs.get_arguments().any(|own| own.get_id() == id);
        let values = given.try_get_raw(id).ok()?.filter(|_| counts)?;
        let values = values.map(|value| value.to_string_lossy().into_owned());
        let value = text::join(values.filter(|_| option.get_action().takes_values()), " ");
        let is_given = given.value_source(id) == Some(ValueSource::CommandLine);
        Some((option.get_long()?.to_owned(), value))
            .filter(|(_, value)| is_given && !value.contains('='))
    };
    accept.get_arguments().filter_map(value).collect()
}

/// The files of `--topology` and `--routes`, or else the copies in the earlier run.
pub struct TopologyFiles([Vec<PathBuf>; 2]);

impl TopologyFiles {
    const KINDS: [&str; 2] = ["topology", "routes"];

    pub fn new(args: &Args) -> Self {
        let Some(folder) = args.earlier_run().filter(|_| args.topology.is_empty()) else {
            return Self([args.topology.clone(), args.routes.clone()]);
        };
        let copies =
            |kind| (1..).map(|n| Self::copy(folder, kind, n)).take_while(|p| p.exists()).collect();
        Self(Self::KINDS.map(copies))
    }

    fn copy(folder: &Path, kind: &str, number: usize) -> PathBuf {
        folder.join(format!("{kind}-{number}.txt"))
    }

    pub fn read(&self) -> Result<Option<Topology>, Failure> {
        let [topologies, routes] = &self.0;
        let topology = (!topologies.is_empty()).then(|| Topology::open(topologies, routes));
        topology.transpose().map_err(Failure::bad_input)
    }

    /// A pipe, such as `<(ibnetdiscover)`, cannot be read again and is not kept.
    pub fn save_in(&self, folder: &Path) -> io::Result<()> {
        for (kind, paths) in Self::KINDS.into_iter().zip(&self.0) {
            for (number, path) in (1..).zip(paths.iter().filter(|path| path.is_file())) {
                std::fs::copy(path, Self::copy(folder, kind, number))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_options_that_change_the_figures_must_agree() {
        let line = "fabbench accept --hosts a,b --mtu=1024 --srq --device mlx5_0 --gid-index a=3 --soak 1h";
        let options = measuring_options(line.split(' ').map(OsString::from));
        let options = Vec::from_iter(options.iter().map(|(name, value)| (&**name, &**value)));
        assert_eq!(options, [("device", "mlx5_0"), ("mtu", "1024"), ("srq", "")]);
    }
}
