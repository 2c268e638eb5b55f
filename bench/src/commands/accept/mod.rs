//! `fabbench accept`: has p2p's ranks measure what `fabbench_accept` asks for, and saves its verdict.

mod backend;
mod pairs;
mod preflight;

use crate::cli::{JobArgs, parse_time};
use crate::commands::history::conclude;
use crate::exit::{Failure, FailureKind, Status, tell};
use backend::Ranks;
use fabbench_accept::journal::{Journal, SavedJournal};
use fabbench_accept::{Evidence, Plan, Spec, Verdict};
use fabbench_report::{Findings, Format};
use fabbench_results::RunWriter;
use fabbench_results::text::count;
use serde_json::json;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// A contract to hold the hosts to: transport, rate, firmware, bandwidth and latency
    #[arg(long, value_name = "FILE.toml")]
    spec: Option<PathBuf>,
    /// Test each host with four partners, and not with all
    #[arg(long)]
    quick: bool,
    /// Afterwards, keep the load on for this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    soak: Option<Duration>,
    /// Time for one bandwidth measurement of one link
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_time)]
    duration: Duration,
    /// Take over an unfinished run's results, and test only what it lacks
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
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

pub fn run(args: Args) -> Result<Status, Failure> {
    let spec = args.spec.as_deref().map(Spec::open).transpose().map_err(Failure::bad_input)?;
    args.out.as_deref().map(RunWriter::check).transpose()?;
    if let Some(folder) = &args.resume {
        std::fs::metadata(folder.join(fabbench_accept::journal::FILE))
            .map_err(unresumable(folder))?;
    }
    let (plan, mut job, roster, mut preflight) = preflight::run(&args, spec.unwrap_or_default())?;
    let open = |folder| SavedJournal::open(folder, &plan).map_err(unresumable(folder));
    let earlier = args.resume.as_deref().map(open).transpose()?;
    let settings = json!({ "accept": { "quick": plan.quick, "duration": plan.duration, "soak": plan.soak, "spec": plan.spec } });
    let info = job.run_info(&settings);
    let subject = format!("fabbench {} accept, {} {}", info.tool_version, info.started, args.label);
    let mut writer = RunWriter::create(args.out.as_deref(), info)?;
    let folder = writer.folder().to_owned();
    let mut journal = Journal::create(&folder, &plan).map_err(unwritable(&folder))?;
    let mut evidence = match earlier.zip(args.resume.as_deref()) {
        Some((earlier, from)) => {
            preflight.notes.push(format!(
                "this run continues {}, which holds the earlier rows",
                from.display()
            ));
            earlier.replay(&plan, &mut journal).map_err(unresumable(from))?
        }
        None => Evidence::new(plan.layout.hosts.len()),
    };
    announce(&plan, &folder, args.resume.is_some());

    let mut ranks = Ranks::new(&args, &plan, &mut job, roster, &mut writer, journal);
    let outcome = fabbench_accept::run(&plan, &mut evidence, &mut ranks);
    drop(ranks);
    writer.update(|info| info.hosts = job.run_info(&settings).hosts)?;
    drop(job);
    if let Some(refusal) =
        outcome.as_ref().err().filter(|failure| failure.kind == FailureKind::BadInput)
    {
        writer.finish(Err(&refusal.message))?;
        return Err(refusal.clone());
    }
    preflight.problems.extend(outcome.err().map(|failure| failure.message));
    let verdict = Verdict::new(&plan, &evidence, preflight);
    writer.update(|info| info.warnings.clone_from(&verdict.notes))?;
    writer.finish(verdict.problems.first().map_or(Ok(()), |problem| Err(problem)))?;
    save(&verdict, &subject, &folder).map_err(unwritable(&folder))?;
    tell(format_args!("Report saved in {}", folder.join("report.html").display()));
    conclude(&verdict, args.format)
}

fn announce(plan: &Plan, folder: &Path, resumed: bool) {
    let (rounds, time) = plan.estimate();
    tell(format_args!(
        "Testing {} on {} by {}: {}, {} {} and any retests. Saving in {}",
        count(plan.layout.hosts.len(), "host"),
        count(plan.layout.rails.len(), "rail"),
        plan.transport,
        count(rounds, "round"),
        if resumed { "at most" } else { "about" },
        humantime::format_duration(Duration::from_secs(time.as_secs() + 1)),
        folder.display(),
    ));
}

fn save(verdict: &Verdict, subject: &str, folder: &Path) -> io::Result<()> {
    std::fs::write(folder.join("report.html"), verdict.html(subject)?)?;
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

fn unresumable(folder: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| {
        Failure::bad_input(format_args!(
            "--resume cannot continue an accept run in {}: {cause}",
            folder.display()
        ))
    }
}
