//! `fabbench accept`: has p2p's ranks measure what `fabbench_accept` asks for, and saves its verdict.

mod backend;
mod earlier;
mod gpus;
mod long_links;
mod nccl;
mod pairs;
mod preflight;

use crate::cli::{JobArgs, parse_time};
use crate::commands::history::conclude;
use crate::exit::{Failure, FailureKind, Status, tell};
use backend::Ranks;
use earlier::TopologyFiles;
use fabbench_accept::journal::Journal;
use fabbench_accept::{Evidence, Plan, Verdict};
use fabbench_report::{Findings, Format};
use fabbench_results::text::{self, count};
use fabbench_results::{RunInfo, RunWriter};
use preflight::Prepared;
use serde_json::json;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// What was ordered: transport, ports, rate, firmware, bandwidth, latency and error rates
    #[arg(long, value_name = "FILE.toml")]
    spec: Option<PathBuf>,
    /// Test each host with four partners, and not with all; with --routes, cross every cable too
    #[arg(long)]
    quick: bool,
    /// Afterwards, keep the load on for this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    soak: Option<Duration>,
    /// Time for one bandwidth measurement of one link [default: 200ms]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
    /// Output of ibnetdiscover, or Slurm's topology.conf, so that findings name switches
    #[arg(long, value_name = "FILE")]
    topology: Vec<PathBuf>,
    /// Output of dump_fts, or OpenSM's opensm-lfts.dump, so that findings name cables
    #[arg(long, value_name = "FILE", requires = "topology")]
    routes: Vec<PathBuf>,
    /// Take over an unfinished run's results, and test only what it lacks
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
    /// Test the repaired --hosts with good hosts of a run, and judge that whole cluster again
    #[arg(long, value_name = "RUN", conflicts_with = "resume", requires = "hosts")]
    retest: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
    /// How the verdict is printed
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = "Output")]
    format: Format,
    /// Folder for the run and its report [default: a new one under ./fabbench-results]
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: Option<PathBuf>,
    /// Text to keep with every row, and to head the report
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        help_heading = "Output"
    )]
    label: String,
}

impl Args {
    fn earlier_run(&self) -> Option<&Path> {
        self.resume.as_deref().or(self.retest.as_deref())
    }
}

pub fn run(args: Args) -> Result<Status, Failure> {
    args.out.as_deref().map(RunWriter::check).transpose()?;
    let files = TopologyFiles::new(&args);
    let Prepared { plan, earlier, mut job, port_ranks, mut remarks } =
        preflight::run(&args, &files)?;
    let settings = json!({ "accept": { "quick": plan.quick, "duration": plan.duration, "soak": plan.soak, "spec": plan.spec } });
    let info = job.run_info(&settings);
    let mut writer = RunWriter::create(args.out.as_deref(), info.clone())?;
    let folder = writer.folder().to_owned();
    files.save_in(&folder).map_err(unwritable(&folder))?;
    let mut journal = Journal::create(&folder, &plan).map_err(unwritable(&folder))?;
    let mut evidence = match earlier {
        Some(earlier) => earlier.replay(&mut journal).map_err(earlier::refusal(&args))?,
        None => Evidence::new(plan.layout.hosts.len()),
    };
    announce(&plan, &folder, args.resume.is_some());

    let mut ranks = Ranks::new(&args, &plan, &mut job, port_ranks, &mut writer, journal);
    let outcome = fabbench_accept::run(&plan, &mut evidence, &mut ranks);
    let mut journal = ranks.into_journal();
    let hosts = job.run_info(&settings).hosts;
    drop(job);
    let outcome = outcome.and_then(|()| {
        nccl::run(&args, &plan, &mut evidence, (&mut writer, &mut journal), &mut remarks.notes)
    });
    if let Some(refusal) =
        outcome.as_ref().err().filter(|failure| failure.kind == FailureKind::BadInput)
    {
        writer.finish(Err(&refusal.message))?;
        return Err(refusal.clone());
    }
    remarks.problems.extend(outcome.err().map(|failure| failure.message));
    let verdict = Verdict::new(&plan, &evidence, remarks);

    // The verdict is printed first, so that a full disk cannot lose it.
    let status = conclude(&verdict, args.format);
    let saved = (|| {
        writer.update(|info| (info.hosts, info.warnings) = (hosts, verdict.notes.clone()))?;
        writer.finish(verdict.problems.first().map_or(Ok(()), |problem| Err(problem)))?;
        save_report(&verdict, &args, &info, &folder).map_err(unwritable(&folder))
    })();
    match saved {
        Ok(()) => tell(format_args!("Report saved in {}", folder.join("report.html").display())),
        Err(failure) if verdict.findings.is_empty() => return Err(failure),
        Err(failure) => tell(failure.message),
    }
    status
}

fn announce(plan: &Plan, folder: &Path, resumed: bool) {
    let (folder, transport) = (folder.display(), &plan.transport);
    if let [host] = &plan.layout.hosts[..] {
        let ports = count(plan.layout.rails.len(), "port");
        return tell(format_args!("Checking {ports} of {host} by {transport}. Saving in {folder}"));
    }
    let (rounds, time) = plan.estimate();
    tell(format_args!(
        "Testing {} on {} by {transport}: {}, {} {} and any retests. Saving in {folder}",
        count(plan.layout.hosts.len() - plan.absent.len(), "host"),
        count(plan.layout.rails.len(), "rail"),
        count(rounds, "round"),
        if resumed { "at most" } else { "about" },
        in_whole_seconds(time),
    ));
}

fn in_whole_seconds(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(time.as_secs() + 1))
}

fn save_report(verdict: &Verdict, args: &Args, info: &RunInfo, folder: &Path) -> io::Result<()> {
    let job = ["SLURM_JOB_ID", "PBS_JOBID"].into_iter().find_map(|name| std::env::var(name).ok());
    let facts = [
        ("Command", shell_words::join(&info.command)),
        ("Job", job.unwrap_or_default()),
        (
            "Earlier run",
            args.earlier_run().map(|run| run.display().to_string()).unwrap_or_default(),
        ),
        ("Version", format!("fabbench {}", info.tool_version)),
    ];
    let subject = text::join(["Acceptance test", &args.label], ": ");
    std::fs::write(folder.join("report.html"), verdict.html(&subject, &facts)?)?;
    for (name, format) in
        [("junit.xml", Format::Junit), ("verdict.json", Format::Json), ("ports.csv", Format::Csv)]
    {
        std::fs::write(folder.join(name), verdict.render(format)?)?;
    }
    Ok(())
}

fn unwritable(folder: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::incomplete(format_args!("cannot write in {}: {cause}", folder.display()))
}
