//! `fabbench doctor`: gathers what the checks need from each host, and prints their report.
//!
//! The launcher ([`examine()`]) asks one [`rank`] per host to examine it. A rank makes each call into a
//! fabric library in a [`child`] process, which runs a [`probe`].

mod against;
mod child;
mod examine;
mod gpu;
pub mod probe;
pub mod rank;
mod transfer;

pub use examine::examine;

use crate::cli::{Memory, PerHost, parse_pkey, parse_time};
use crate::control::{Launcher, OnFault};
use crate::exit::{Failure, Status, print, refuse_if};
use crate::protocol::probe::Examine;
use crate::transport::{Device, TransportName};
use fabbench_doctor::{Check, Host, Recognised, Report, Requirements, Verdict, diagnose};
use fabbench_inventory::default_root;
use fabbench_launch::{DefaultRanks, Placement, Where};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MOST_OUTPUT_BYTES: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Explain the errors in a failed job's output; - is standard input
    #[arg(long, value_name = "FILE")]
    explain: Option<PathBuf>,
    /// List what changed since this saved run
    #[arg(long, value_name = "RUN")]
    against: Option<PathBuf>,
    /// Read sys/, dev/, proc/, etc/ and the libraries under this folder, and skip the live probes
    /// [default: FABBENCH_ROOT, else /]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Run the live probes even under another root
    #[arg(long)]
    live: bool,
    /// How the report is printed
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// The transport that must work [default: any]
    #[arg(long, value_enum, default_value_t, ignore_case = true, hide_default_value = true)]
    transport: TransportName,
    /// The adapter that must work; per host as a=mlx5_0,b=mlx5_1:2 [default: any]
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Vec<PerHost<Device>>,
    /// With cuda, GPU memory must work; with host, GPUs are not checked [default: check any GPUs]
    #[arg(long, value_name = "KIND")]
    memory: Vec<PerHost<Memory>>,
    /// The GID index that must work
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,
    /// The partition that must work, such as 0x8001
    #[arg(long, value_name = "KEY", value_parser = parse_pkey)]
    pkey: Option<u16>,
    /// Give up on a host or a probe after this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    timeout: Duration,
    #[command(flatten, next_help_heading = "Where")]
    hosts: Where,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

pub fn run(args: Args) -> Result<Status, Failure> {
    let messages = args.explain.as_deref().map(read_output).transpose()?;
    let good_run = args.against.as_deref().map(against::open).transpose()?;
    let (hosts, mut checks) = args.gather(messages.as_deref().unwrap_or_default())?;
    if let Some(messages) = &messages {
        checks = fabbench_doctor::explain(messages, checks);
    }
    checks.extend(good_run.iter().flat_map(|run| against::changes(run, &hosts)));
    let report = Report::new(checks);
    let text = match args.format {
        Format::Table => report.to_string(),
        Format::Json => serde_json::to_string_pretty(&report).map_err(Failure::incomplete)? + "\n",
    };
    print(text)?;

    // Whoever examines a copy of a host has asked for less than a proof.
    let is_copy = hosts.iter().all(|host| host.probes.is_none());
    let says_nothing = |check: &Check| {
        check.status == fabbench_doctor::Status::Skip
            && ["hardware", "explain"].contains(&&*check.id)
    };
    Ok(match report.verdict {
        Verdict::Fail => Status::VerdictFailed,
        Verdict::Incomplete if !is_copy || report.checks.iter().any(says_nothing) => {
            Status::Incomplete
        }
        _ => Status::Fine,
    })
}

impl Args {
    fn gather(&self, messages: &[Recognised]) -> Result<(Vec<Host>, Vec<Check>), Failure> {
        let job = self.hosts.resolve(DefaultRanks::OnePerHost)?;
        let ranks = ranks_per_host(&job);
        let one_each = Where { ranks: None, ppn: None, ..self.hosts.clone() };
        let placement =
            if job.is_joined() { job } else { one_each.resolve(DefaultRanks::OnePerHost)? };
        PerHost::check(&self.device, "--device", &placement)?;
        PerHost::check(&self.memory, "--memory", &placement)?;
        let transport = self.transport;
        refuse_if(
            transport.capabilities().own_collectives,
            format_args!(
                "doctor checks the fabric beneath {transport}, and not the library. Leave out \
                 --transport, and try the library with `fabbench coll --transport {transport}`"
            ),
        )?;
        refuse_if(
            PerHost::values(&self.memory).any(Memory::names_one_gpu),
            "doctor checks every GPU; give --memory without a number",
        )?;
        let implied = messages.iter().find_map(|message| message.known.interface);
        let request = |host: &str| {
            let asked = self.transport.requirements(PerHost::get(&self.device, host));
            let requirements = Requirements {
                ranks_per_host: ranks.get(host).copied(),
                interface: asked.interface.or(implied),
                gid_index: self.gid_index,
                pkey: self.pkey,
                gpu_memory: PerHost::get(&self.memory, host).map(|memory| memory.api().is_some()),
                ..asked
            };
            Examine { root: self.root.clone(), live: self.live, requirements }
        };
        let root = self.root.clone().unwrap_or_else(default_root);
        let named = self.hosts.hosts.is_some() || self.hosts.hostfile.is_some();
        if root == Path::new("/") || named || placement.is_joined() {
            let mut launcher =
                Launcher::start(&placement, "doctor", self.timeout, OnFault::Continue)?;
            let (hosts, checks) = examine(&mut launcher, request)?;
            // Ranks that join by themselves name their hosts only now, if they all answered.
            if placement.is_joined() && checks.iter().all(|check| check.id != "launch") {
                let names = Vec::from_iter(hosts.iter().map(|host| host.name.as_str()));
                PerHost::check_among(&self.device, "--device", &names)?;
            }
            return Ok((hosts, checks));
        }
        if !root.is_dir() {
            let root = root.display();
            return Err(Failure::bad_input(format_args!(
                "{root} is not a folder; --root takes one that holds a host's sys/, dev/ and proc/"
            )));
        }
        let mut host =
            rank::examine(request(placement.hosts().next().unwrap_or_default()), self.timeout);
        host.name = host.inventory.hostname.clone().unwrap_or_else(|| root.display().to_string());
        let hosts = vec![host];
        let checks = diagnose(&hosts);
        Ok((hosts, checks))
    }
}

/// How many ranks `--ranks` and `--ppn` would put on each host.
fn ranks_per_host(job: &Placement) -> HashMap<String, u32> {
    let mut counts = HashMap::new();
    job.hosts().for_each(|host| *counts.entry(host.to_owned()).or_default() += 1);
    counts
}

fn read_output(path: &Path) -> Result<Vec<Recognised>, Failure> {
    let refuse = |why: &dyn std::fmt::Display| {
        Failure::bad_input(format_args!("--explain cannot read {}: {why}", path.display()))
    };
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).map_err(|error| refuse(&error))?),
    };
    let mut output = Vec::new();
    source.take(MOST_OUTPUT_BYTES + 1).read_to_end(&mut output).map_err(|error| refuse(&error))?;
    if output.len() as u64 > MOST_OUTPUT_BYTES {
        return Err(refuse(&"it exceeds 64 MiB; pipe in the part around the failure"));
    }
    Ok(fabbench_doctor::recognise(output))
}
