//! A launcher, agent and rank in one, for the tests.
//!
//! The launcher prints a line for each rank, sends each `--say RANK:ORDER`, and prints what follows.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::Parser;
use fabbench_launch::{
    DefaultRanks, Event, Incoming, Job, LinkError, RankLink, Receiver, Sender, Where, agent,
};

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
    /// Add ranks until each host has this many, after a round of mail.
    #[arg(long)]
    grow_to: Option<usize>,
    /// Have every rank send mail to every other.
    #[arg(long)]
    mail: bool,
    /// Do that again once this file exists.
    #[arg(long)]
    mail_again_after: Option<PathBuf>,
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
    let mut inbox = Inbox::new();
    loop {
        let Some(order) = receive(&mut receiver, &mut inbox)? else { continue };
        let reply = match order.split_once(' ').unwrap_or((&order, "")) {
            ("env", name) => env::var(name).unwrap_or("unset".to_owned()),
            ("mail", size) => {
                exchange_mail(rank, size.parse().unwrap_or(0), &sender, &mut receiver, &mut inbox)?
            }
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
            ("tempfile", prefix) => {
                sender.remove_on_exit(prefix)?;
                fs::write(format!("{prefix}.1"), "")?;
                "created".to_owned()
            }
            ("child", _) => format!("child {}", Command::new("sleep").arg("60").spawn()?.id()),
            ("number", _) => {
                sender.send(&7)?;
                continue;
            }
            ("stall", _) => {
                sender.send(&"stall")?;
                thread::sleep(Duration::from_secs(60));
                return Ok(());
            }
            _ => order,
        };
        sender.send(&reply)?;
    }
}

type Inbox = HashMap<usize, Vec<String>>;

/// Gives an order, or files mail under its sender.
fn receive(receiver: &mut Receiver, inbox: &mut Inbox) -> Result<Option<String>, LinkError> {
    match receiver.next(soon())? {
        Incoming::Launcher(order) => return Ok(Some(order)),
        Incoming::Mail(batch) => {
            batch.into_iter().for_each(|it| {
                inbox.entry(it.from).or_default().push(format!("{} {}", it.tag, it.text))
            });
        }
    }
    Ok(None)
}

/// Sends what connecting does: a text for all, one for each, and a barrier. Checks all that comes.
fn exchange_mail(
    rank: usize,
    size: usize,
    sender: &Sender,
    receiver: &mut Receiver,
    inbox: &mut Inbox,
) -> Result<String, LinkError> {
    let all = Vec::from_iter(0..size);
    sender.post(1, &[(all.clone(), format!("from {rank}"))])?;
    sender.post(2, &Vec::from_iter(all.iter().map(|&to| (vec![to], format!("{rank} to {to}")))))?;
    sender.post(3, &[(all.clone(), String::new())])?;
    for from in all {
        while inbox.get(&from).map_or(0, Vec::len) < 3 {
            receive(receiver, inbox)?;
        }
        let expected = [format!("1 from {from}"), format!("2 {from} to {rank}"), "3 ".to_owned()];
        assert_eq!(inbox.remove(&from).unwrap_or_default(), expected);
    }
    Ok("delivered".to_owned())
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
        let introductions = gather(&mut job)?;
        let started = began.elapsed();
        introductions.iter().for_each(|(_, text)| println!("rank {text}"));
        for (rank, order) in self.say.iter().filter_map(|say| say.split_once(':')) {
            say(&mut job, rank.parse().map_err(failed)?, order)?;
        }
        if let Some(rounds) = self.rounds {
            time(&mut job, rounds, started)?;
        }
        if let Some(per_host) = self.grow_to {
            order_mail(&mut job)?;
            for _ in job.add_ranks(per_host).map_err(failed)? {
                println!("added {}", next(&mut job)?.1);
            }
        }
        if self.mail {
            order_mail(&mut job)?;
        }
        println!("ready");
        if let Some(path) = &self.mail_again_after {
            let deadline = soon();
            while !path.exists() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            order_mail(&mut job)?;
        }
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
    if order == "output" {
        println!("reply {:?}", job.last_output(rank, soon()));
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

fn order_mail(job: &mut Job) -> Outcome<()> {
    let size = job.ranks().len();
    job.multicast(&Vec::from_iter(0..size), &format!("mail {size}")).map_err(failed)?;
    let replies = gather(job)?;
    println!("mail {}", replies.iter().filter(|(_, reply)| reply == "delivered").count());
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
