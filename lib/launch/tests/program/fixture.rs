//! A launcher, agent and rank in one, for the tests.
//!
//! The launcher prints a line for each rank, sends each `--say RANK:ORDER`, and prints what follows.
#![forbid(unsafe_code)]

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::Parser;
use fabbench_launch::{DefaultRanks, Event, Job, LinkError, RankLink, Where, agent};

#[derive(Parser)]
enum Program {
    Agent,
    Rank { role: String },
    Launch(Box<Launch>),
}

#[derive(clap::Args)]
struct Launch {
    #[command(flatten)]
    place: Where,
    #[arg(long, default_value_t = 30.0)]
    timeout: f64,
    #[arg(long)]
    tolerant: bool,
    /// Print the placement and stop.
    #[arg(long)]
    plan: bool,
    #[arg(long)]
    say: Vec<String>,
    /// Stay until a rank is lost or a signal comes.
    #[arg(long)]
    hold: bool,
    /// Start a second job after the first.
    #[arg(long)]
    again: bool,
    /// Time this many round trips with all ranks.
    #[arg(long)]
    rounds: Option<u32>,
}

fn main() -> ExitCode {
    match Program::parse() {
        Program::Agent => agent::serve(),
        Program::Rank { .. } => rank().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Program::Launch(launch) => launch.run().map_or_else(
            |(status, why)| {
                eprintln!("{why}");
                ExitCode::from(status)
            },
            |()| ExitCode::SUCCESS,
        ),
    }
}

fn soon() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

fn rank() -> Result<(), LinkError> {
    let RankLink { rank, size, local_rank, local_count, host, sender, mut receiver } =
        RankLink::inherit()?;
    let agent = std::os::unix::process::parent_id();
    let pid = std::process::id();
    sender.send(&format!(
        "{host} {rank}/{size} local {local_rank}/{local_count} pid {pid} agent {agent}"
    ))?;
    loop {
        let order: String = receiver.recv(soon())?;
        let reply = match order.split_once(' ').unwrap_or((&order, "")) {
            ("env", name) => env::var(name).unwrap_or("unset".to_owned()),
            ("program", _) => env::current_exe()?.display().to_string(),
            ("print", text) => {
                println!("{text}");
                eprintln!("{text} again");
                "printed".to_owned()
            }
            ("exit", status) => {
                sender.send(&"x".repeat(1 << 20))?;
                std::process::exit(status.parse().unwrap_or(1))
            }
            ("litter", prefix) => {
                sender.remove_on_exit(prefix)?;
                fs::write(format!("{prefix}.1"), "")?;
                "littered".to_owned()
            }
            ("child", _) => format!("child {}", Command::new("sleep").arg("60").spawn()?.id()),
            ("number", _) => {
                sender.send(&7)?;
                continue;
            }
            ("deaf", _) => {
                sender.send(&"deaf")?;
                thread::sleep(Duration::from_secs(60));
                return Ok(());
            }
            _ => order,
        };
        sender.send(&reply)?;
    }
}

type Outcome<T> = Result<T, (u8, String)>;

fn failed(why: impl ToString) -> (u8, String) {
    (3, why.to_string())
}

impl Launch {
    fn run(&self) -> Outcome<()> {
        let placement =
            self.place.resolve(DefaultRanks::EverySlot).map_err(|bad| (2, bad.to_string()))?;
        if self.plan {
            println!("{}", placement.hosts().collect::<Vec<_>>().join(" "));
            return Ok(());
        }
        let (timeout, began) = (Duration::from_secs_f64(self.timeout), Instant::now());
        let (mut job, absent) = match self.tolerant {
            true => Job::start_tolerant(&placement, "test", timeout).map_err(failed)?,
            false => (Job::start(&placement, "test", timeout).map_err(failed)?, Vec::new()),
        };
        absent.iter().for_each(|failure| println!("absent {}", failure.host));
        let greetings = gather(&mut job)?;
        let started = began.elapsed();
        greetings.iter().for_each(|(_, greeting)| println!("rank {greeting}"));
        for (rank, order) in self.say.iter().filter_map(|say| say.split_once(':')) {
            say(&mut job, rank.parse().map_err(failed)?, order)?;
        }
        if let Some(rounds) = self.rounds {
            time(&mut job, rounds, started)?;
        }
        println!("ready");
        if self.hold {
            loop {
                next(&mut job)?;
            }
        }
        job.finish();
        if self.again {
            Job::start(&placement, "test", timeout).map_err(failed)?.finish();
        }
        Ok(())
    }
}

fn say(job: &mut Job, rank: usize, order: &str) -> Outcome<()> {
    if order == "words" {
        println!("reply {:?}", job.last_words(rank, soon()));
        return Ok(());
    }
    if let Some(bytes) = order.strip_prefix("flood ") {
        return job.send(rank, &"x".repeat(bytes.parse().map_err(failed)?)).map_err(failed);
    }
    job.send(rank, &order).map_err(failed)?;
    match next(job)?.1 {
        reply if reply.len() > 1000 => println!("reply of {} bytes", reply.len()),
        reply => println!("reply {reply}"),
    }
    Ok(())
}

fn time(job: &mut Job, rounds: u32, started: Duration) -> Outcome<()> {
    let began = Instant::now();
    for _ in 0..rounds {
        job.broadcast(&"ping").map_err(failed)?;
        gather(job)?;
    }
    let status = fs::read_to_string("/proc/self/status").map_err(failed)?;
    let memory = status.lines().find(|line| line.starts_with("VmHWM")).unwrap_or_default();
    println!("start {started:?}, round trip {:?}, {memory}", began.elapsed() / rounds.max(1));
    Ok(())
}

fn gather(job: &mut Job) -> Outcome<Vec<(usize, String)>> {
    let mut replies = (0..job.ranks().len()).map(|_| next(job)).collect::<Outcome<Vec<_>>>()?;
    replies.sort();
    Ok(replies)
}

fn next(job: &mut Job) -> Outcome<(usize, String)> {
    match job.next_event(soon()) {
        Event::Message(rank, text) => Ok((rank, text)),
        Event::Lost { rank, cause, output } => {
            Err(failed(format!("rank {rank} on {} {cause}\n{output}", job.ranks()[rank].host)))
        }
        Event::Interrupted => Err(failed("interrupted")),
        Event::TimedOut => Err(failed("timed out")),
    }
}
