//! `fabbench ib_write_bw ... HOST`: perftest's command lines, turned into the arguments of `p2p`.

mod flags;

use super::Args;
use crate::benchmarks::pair::plan::Plan;
use crate::catalog::{Effort, Op, P2P_TESTS, Pattern, Style, Test};
use crate::exit::{Failure, refuse_if, tell};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Args as _, Command, CommandFactory, FromArgMatches};
use fabbench_launch::{DefaultRanks, Identity, Where};
use fabbench_results::{PerftestFigure, PerftestStyle};
use flags::{Flags, REFUSED, number};
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};

pub const HELP: &str =
    "perftest's command lines run as typed, such as: fabbench ib_write_bw -d mlx5_0 -D 10 HOST";
const JSON_FILE: &str = "perftest_out.json";
/// The most messages that are timed as one sample.
const WINDOW: u64 = 64;
/// perftest's default for `-r`.
const RECEIVES: u64 = 512;
/// Sets the ids of our own options apart from perftest's.
const OURS: &str = "p2p ";

/// What a perftest line asks for that `p2p` has no option for.
#[derive(Debug)]
pub struct Extras {
    pub style: PerftestStyle,
    pub json: Option<PathBuf>,
    /// On all queue pairs together. A run for a duration has none.
    messages: Option<u64>,
    in_flight: u64,
    /// The receives that the far end keeps posted, if it needs any.
    receives: u64,
    /// With `-a`, sizes that the transport cannot carry are left out.
    all_sizes: bool,
}

impl Extras {
    /// Makes a stream's windows add up to exactly the messages that were asked for.
    pub fn apply(&self, plan: &mut Plan, window_named: bool) {
        plan.sizes_named &= !self.all_sizes;
        let [in_flight, receives] =
            [self.in_flight, self.receives].map(|most| most.min(self.messages.unwrap_or(u64::MAX)));
        let divides = |window: &u64| self.messages.is_none_or(|all| all.is_multiple_of(*window));
        let fitting = (1..=WINDOW.min(in_flight.div_ceil(2))).rfind(divides).unwrap_or(1);
        for planned in &mut plan.tests {
            let is_ours = planned.test.pattern.is_stream() && !window_named;
            for message in &mut planned.sizes {
                message.window = if is_ours { fitting } else { message.window };
                if let Some(messages) = self.messages {
                    let count = messages.div_ceil(message.window);
                    message.effort = Effort::Samples { count, warm_up: None };
                }
            }
            // The send queue sets the limit. Windows beyond it keep it full, and receives posted.
            if is_ours && planned.depth > 1 {
                planned.depth = in_flight.max(receives).div_ceil(fitting) + 1;
            }
        }
    }
}

/// The program and its arguments, if this is `fabbench ib_write_bw ...` or a link of such a name.
pub fn recognise(words: &[OsString]) -> Option<(Test, &[OsString])> {
    let program = |name: &OsStr| {
        P2P_TESTS.iter().copied().find(|test| test.style == Style::Perftest && name == test.name)
    };
    // Agents and ranks are started under the file's own name, so that name cannot stand for a test.
    let is_link = |name: &&OsStr| {
        program(name).is_some()
            && std::env::current_exe().is_ok_and(|own| own.file_name() != Some(name))
    };
    match Path::new(words.first()?).file_name().filter(is_link) {
        Some(name) => Some((program(name)?, &words[1..])),
        None => Some((program(words.get(1)?)?, &words[2..])),
    }
}

/// Prints the help, and exits, if the line asks for it.
pub fn translate(test: Test, words: &[OsString]) -> Result<Args, Failure> {
    let p2p = Args::augment_args(Command::new("fabbench p2p")).args_override_self(true);
    let matches = command(test, &p2p).try_get_matches_from(words).map_err(refusal)?;
    for (long, short, advice) in REFUSED {
        let short = short.map(|short| format!(" (-{short})")).unwrap_or_default();
        refuse_if(
            matches.contains_id(long),
            format_args!("perftest's --{long}{short} is not offered. {advice}"),
        )?;
    }
    let flags = Flags::from_arg_matches(&matches).map_err(refusal)?;
    check(test, &flags)?;
    let mut line = Line { words: Vec::new(), matches: &matches };
    line.add_hosts(test, &flags)?;
    line.add_measurement(test, &flags);
    line.add_verbs(test, &flags);
    line.add_ours(&p2p);
    let matches = p2p.no_binary_name(true).try_get_matches_from(line.words).map_err(refusal)?;
    let mut args = Args::from_arg_matches(&matches).map_err(refusal)?;

    let timed = flags.duration.is_some() || args.over_time.interval.is_some();
    let pairs = flags.qp.or(args.job.verbs.qps.map(|count| count as u64)).unwrap_or(1);
    let named = Test { op: flags.write_with_imm.then_some(Op::WriteImm).or(test.op), ..test };
    args.test = vec![if flags.bidirectional { both_ways(named) } else { named }];
    let messages = (!timed).then(|| flags.iters.unwrap_or(test.perftest_messages()) * pairs);
    refuse_if(
        messages.zip(args.window).is_some_and(|(all, window)| !all.is_multiple_of(window)),
        "the messages of -n must fill whole windows; change -n, or leave out --window",
    )?;
    args.perftest = Some(Extras {
        style: PerftestStyle { gbits: flags.report_gbits, timed, only: flags.output },
        json: flags.out_json_file.clone().or(flags.out_json.then(|| JSON_FILE.into())),
        messages,
        in_flight: flags.tx_depth * pairs,
        receives: if flags.has_receives(test) && !flags.is_datagram() {
            flags.rx_depth.unwrap_or(RECEIVES)
        } else {
            0
        },
        all_sizes: flags.all,
    });
    Ok(args)
}

/// perftest's flags, and those of our long options whose names are free.
fn command(test: Test, p2p: &Command) -> Command {
    let mut command = Flags::command().name(test.name).no_binary_name(true);
    for (long, short, _) in REFUSED {
        command = command.arg(Arg::new(long).long(long).short(*short).num_args(0..=1).hide(true));
    }
    for option in p2p.get_arguments() {
        let Some(long) = option.get_long().filter(|long| !["test", "list"].contains(long)) else {
            continue;
        };
        if command.get_arguments().all(|theirs| theirs.get_long() != Some(long)) {
            // An optional value needs its `=`, or it would take the host.
            let values = option
                .get_num_args()
                .unwrap_or(usize::from(option.get_action().takes_values()).into());
            let is_optional = values.min_values() < values.max_values();
            let (id, long): (&str, &str) = (format!("{OURS}{long}").leak(), long.to_owned().leak());
            let ours = Arg::new(id).long(long).hide(true);
            command = command.arg(match values.takes_values() {
                true => ours.action(ArgAction::Append).num_args(values).require_equals(is_optional),
                false => ours.action(ArgAction::SetTrue),
            });
        }
    }
    command.bin_name(format!("fabbench {}", test.name))
}

fn refusal(error: clap::Error) -> Failure {
    match (error.kind(), error.get(ContextKind::InvalidArg).map(ToString::to_string)) {
        (ErrorKind::UnknownArgument, Some(flag)) if flag.starts_with('-') => {
            Failure::bad_input(format_args!(
                "{flag} is not offered, or is short for several flags. --help lists those that are"
            ))
        }
        _ => error.exit(),
    }
}

/// Refuses what the program has no use for, as perftest does.
fn check(test: Test, flags: &Flags) -> Result<(), Failure> {
    let (is_stream, op) = (test.pattern.is_stream(), test.op.unwrap_or(Op::Send));
    let wants_latency = flags.output.map(|figure| figure == PerftestFigure::Latency);
    for (flag, is_misplaced) in [
        ("-b", flags.bidirectional && !is_stream),
        ("-q", flags.qp > Some(1) && !is_stream),
        ("-A", flags.atomic_type.is_some() && !op.is_atomic()),
        ("-a", flags.all && op.is_atomic()),
        ("--write_with_imm", flags.write_with_imm && op != Op::Write),
        ("this --output", wants_latency == Some(is_stream)),
    ] {
        refuse_if(is_misplaced, format_args!("{flag} does not apply to {}", test.name))?;
    }
    let connection = flags.connection.as_deref().unwrap_or("RC");
    refuse_if(
        !["RC", "UD"].contains(&&*connection.to_uppercase()),
        format_args!("-c {connection} is not offered. Use RC or UD"),
    )
}

/// Under the name that the same test has when it is read from perftest's log.
fn both_ways(test: Test) -> Test {
    Test { name: test.name.replace("_bw", "_bibw").leak(), pattern: Pattern::TwoWay, ..test }
}

/// The arguments of `p2p`, as they are put together.
struct Line<'a> {
    words: Vec<String>,
    matches: &'a ArgMatches,
}

impl Line<'_> {
    fn value(&mut self, option: &str, value: Option<impl ToString>) {
        self.words.extend(value.map(|value| format!("--{option}={}", value.to_string())));
    }

    fn switch(&mut self, option: &str, is_on: bool) {
        self.words.extend(is_on.then(|| format!("--{option}")));
    }

    /// Whether the user gave any of these options of ours, which take a value.
    fn has(&self, options: &[&str]) -> bool {
        options.iter().any(|option| self.matches.contains_id(&format!("{OURS}{option}")))
    }

    fn add_hosts(&mut self, test: Test, flags: &Flags) -> Result<(), Failure> {
        let is_placed = self.has(&["hosts", "hostfile", "join", "join-dir", "ranks"]);
        let Some(host) = &flags.host else {
            refuse_if(
                !is_placed && !Where::default().resolve(DefaultRanks::AtLeastTwo)?.is_joined(),
                format_args!(
                    "no server is needed: fabbench starts the other end itself. Leave this command \
                     out, and run only the client's: fabbench {} [FLAGS] HOST",
                    test.name
                ),
            )?;
            return refuse_if(flags.reversed, "--reversed needs a HOST; or swap the --hosts");
        };
        refuse_if(
            is_placed,
            format_args!(
                "{host} is the other host, so the ranks are placed already; leave out either"
            ),
        )?;
        let here = Identity::here().host_name;
        // Only a local address can be bound. Nothing is sent.
        let is_here = host.parse().is_ok_and(|ip: IpAddr| UdpSocket::bind((ip, 0)).is_ok());
        let there = if is_here { &here } else { host };
        let [from, to] = if flags.reversed { [there, &here] } else { [&here, there] };
        self.value("hosts", Some(format!("{from},{to}")));
        Ok(())
    }

    fn add_measurement(&mut self, test: Test, flags: &Flags) {
        let is_datagram = flags.is_datagram();
        self.value("transport", Some(if is_datagram { "ud" } else { "rc" }));
        // perftest's default size shrinks to what a datagram holds.
        let one_packet =
            (is_datagram && test.pattern.is_stream()).then(|| flags.mtu.unwrap_or(4096));
        let size = flags.size.or(one_packet).map(|bytes| bytes.to_string());
        self.value("sizes", if flags.all { Some("2:8M".into()) } else { size });
        match flags.run_infinitely {
            true => self.value("interval", Some(flags.duration.as_deref().unwrap_or("5"))),
            false => self.value("duration", flags.duration.as_ref()),
        }
        // One unbroken stream of -n messages, as in perftest.
        self.value("rounds", flags.duration.is_none().then_some(1));
        self.value(
            "op",
            (flags.atomic_type.as_deref() == Some("CMP_AND_SWAP")).then_some("cmp-swap"),
        );
        self.value("format", (!self.has(&["history"])).then_some("perftest"));
        self.switch("no-save", !self.has(&["out", "history"]));
    }

    fn add_verbs(&mut self, test: Test, flags: &Flags) {
        let device = flags.ib_dev.as_deref().or(flags.ib_port.map(|_| "*"));
        self.value("device", device.map(|name| format!("{name}:{}", flags.ib_port.unwrap_or(1))));
        let has_queues = self
            .matches
            .get_one::<String>(&format!("{OURS}transport"))
            .is_none_or(|name| ["rc", "ud"].contains(&&*name.to_lowercase()));
        self.value("tx-depth", (test.pattern.is_stream() && has_queues).then_some(flags.tx_depth));
        self.value("rx-depth", flags.rx_depth.filter(|_| flags.has_receives(test)));
        self.value("qps", flags.qp);
        self.value("batch", flags.post_list);
        self.value("signal-every", flags.cq_mod.map(|every| every.min(flags.tx_depth)));
        // From a GPU nothing is sent inline, so -I 0 asks for nothing.
        self.value(
            "inline",
            flags.inline_size.filter(|&bytes| bytes > 0 || flags.use_cuda.is_none()),
        );
        self.value("memory", flags.use_cuda.map(|gpu| format!("cuda:{gpu}")));
        let way = if flags.use_cuda_dmabuf { "dma-buf" } else { "peer-memory" };
        self.value("gpu-registration", flags.use_cuda.map(|_| way));
        self.value("outstanding-reads", flags.outs);
        self.value("mtu", flags.mtu);
        let (tos, tclass) = (flags.tos, flags.tclass);
        self.value("traffic-class", if flags.rdma_cm { tos.or(tclass) } else { tclass.or(tos) });
        if !flags.rdma_cm {
            let index = |text: &String| number(text).map_or(text.clone(), |n| n.to_string());
            self.value("gid-index", flags.gid_index.as_ref().map(index));
            self.value("service-level", flags.sl);
        } else if flags.gid_index.is_some() || flags.sl.is_some() {
            tell("note: with -R, the route gives the GID and the service level, and not -x and -S");
        }
        self.switch("rdma-cm", flags.rdma_cm);
        self.switch("events", flags.events);
        self.switch("srq", flags.use_srq);
        self.switch("huge-pages", flags.use_hugepages);
        self.switch("classic-posting", flags.use_old_post_send);
        self.switch("no-relaxed-ordering", flags.disable_pcie_relaxed);
    }

    /// These come last, and so win.
    fn add_ours(&mut self, p2p: &Command) {
        for option in p2p.get_arguments() {
            let long = option.get_long().unwrap_or_default();
            let id = format!("{OURS}{long}");
            if let Ok(Some(&is_on)) = self.matches.try_get_one::<bool>(&id) {
                self.switch(long, is_on);
            } else if let Ok(Some(uses)) = self.matches.try_get_occurrences::<String>(&id) {
                for value in uses.map(|mut values| values.next()) {
                    self.value(long, value);
                    self.switch(long, value.is_none());
                }
            }
        }
    }
}
