//! A rank's side of control. The main thread works; a second one, asleep otherwise, takes orders.

use super::{KEEP_ALIVE, Order, Pulse, Report, Seat, called_off};
use crate::exit::{Status, tell};
use fabbench_fabric::psm2::set_environment;
use fabbench_fabric::{Error, ErrorKind, Mailbox, Result};
use fabbench_inventory::{Inventory, default_root};
use fabbench_launch::{LinkError, RankLink, Receiver, Sender};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, VecDeque};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The least silence after which a rank at work takes its launcher for gone.
const LEAST_SILENCE: Duration = Duration::from_secs(30);

const LONGEST_NAP: Duration = Duration::from_millis(100);

/// What a rank finds when it starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Survey {
    /// From the first rank of each host only.
    pub inventory: Option<Box<Inventory>>,
    /// The CPUs that this rank may use, before any pinning. Empty if the kernel will not say.
    pub allowed_cpus: Vec<usize>,
    pub memory_bytes: u64,
    /// What a batch job or a container allows.
    pub memory_limit: Option<u64>,
}

/// What the two threads share.
#[derive(Default)]
struct Vitals {
    pulse: Arc<Pulse>,
    /// From a request to its reply.
    busy: AtomicBool,
    awaiting_mail: AtomicBool,
}

/// One rank of a job. It is also the [`Mailbox`] through which transports connect.
pub struct Rank {
    pub number: usize,
    pub seat: Seat,
    timeout: Duration,
    sender: Sender,
    orders: mpsc::Receiver<Order>,
    letters: HashMap<usize, VecDeque<String>>,
    vitals: Arc<Vitals>,
    /// Whether the error on its way up comes from [`Order::CallOff`].
    released: bool,
}

impl Rank {
    /// Runs this process as a rank. `role` is called again whenever it returns, until the job ends;
    /// its errors go to the launcher.
    pub fn serve(role: fn(&mut Self) -> Result<()>) -> ExitCode {
        let mut rank = match Self::join() {
            Ok(rank) => rank,
            Err(error) => {
                tell(format_args!("error: {error}"));
                return ExitCode::from(Status::Incomplete as u8);
            }
        };
        loop {
            let Err(error) = role(&mut rank) else { continue };
            if std::mem::take(&mut rank.released) {
                rank.start_afresh();
                continue;
            }
            if !rank.vitals.busy.swap(false, Relaxed) {
                return ExitCode::SUCCESS;
            }
            let refused = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput);
            let _ = rank.sender.send(&Report::Failed { message: error.to_string(), refused });
        }
    }

    fn join() -> Result<Self> {
        let RankLink { rank: number, local_rank, sender, mut receiver, .. } =
            RankLink::inherit().map_err(cut_off)?;
        let mut next_order = || receiver.recv(Instant::now() + 10 * KEEP_ALIVE).map_err(cut_off);
        let Order::Begin { timeout } = next_order()? else {
            return Err(out_of_step("no order to begin"));
        };
        let survey = serde_json::to_value(Survey::take(local_rank == 0)).map_err(out_of_step)?;
        sender.send(&Report::Reply(survey)).map_err(cut_off)?;
        loop {
            if let Order::Equip(environment) = next_order()? {
                break set_environment(&environment)?;
            }
        }
        let (forward, orders) = mpsc::channel();
        let vitals = Arc::new(Vitals::default());
        let listener = Listener {
            receiver,
            sender: sender.clone(),
            forward,
            vitals: Arc::clone(&vitals),
            timeout,
        };
        // Started before pinning, so that it keeps every allowed CPU and can wake on an idle one.
        std::thread::Builder::new()
            .spawn(|| listener.listen())
            .map_err(|error| Error::os(ErrorKind::Exhausted, "cannot start a thread", error))?;
        Ok(Self {
            number,
            seat: Seat::default(),
            timeout,
            sender,
            orders,
            letters: HashMap::new(),
            vitals,
            released: false,
        })
    }

    /// Stays busy while the test unwinds, so that pings are answered.
    fn release(&mut self) -> Error {
        self.released = true;
        self.vitals.busy.store(true, Relaxed);
        called_off()
    }

    fn start_afresh(&mut self) {
        self.letters.clear();
        self.vitals.pulse.called_off.store(false, Relaxed);
        self.vitals.busy.store(false, Relaxed);
        let _ = self.sender.send(&Report::CalledOff);
    }

    /// Sleeps until the launcher's next request, which must then get one reply.
    pub fn request<Q: DeserializeOwned>(&mut self) -> Result<Q> {
        loop {
            match self.orders.recv().map_err(|_| cut_off(LinkError::Closed))? {
                Order::Sit(seat) => self.seat = seat,
                Order::Mail { from, letter } => self.file(from, letter),
                Order::Request(body) => {
                    self.vitals.busy.store(true, Relaxed);
                    self.pin()?;
                    return serde_json::from_value(body).map_err(out_of_step);
                }
                Order::CallOff => return Err(self.release()),
                Order::Begin { .. } | Order::Equip(_) | Order::Ping => {}
            }
        }
    }

    pub fn reply(&self, answer: &impl Serialize) -> Result<()> {
        let body = serde_json::to_value(answer).map_err(out_of_step)?;
        self.vitals.busy.store(false, Relaxed);
        self.sender.send(&Report::Reply(body)).map_err(cut_off)
    }

    /// Has this host's agent remove the files that start with `prefix`, however this rank ends.
    pub fn remove_on_exit(&self, prefix: &str) -> Result<()> {
        self.sender.remove_on_exit(prefix).map_err(cut_off)
    }

    /// Sleeps until `peer` writes, calling `meanwhile` now and then, since the peer may need this
    /// rank's transport to move first. The launcher ends a wait that goes on too long.
    pub fn await_letter<T: DeserializeOwned>(
        &mut self,
        peer: usize,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        let mut nap = Duration::from_micros(100);
        loop {
            meanwhile()?;
            if let Some(letter) = self.open_letter(peer, nap)? {
                return Ok(letter);
            }
            nap = (nap * 2).min(LONGEST_NAP);
        }
    }

    /// The next letter from `peer`, if one is there.
    pub fn look_for_letter<T: DeserializeOwned>(&mut self, peer: usize) -> Result<Option<T>> {
        self.open_letter(peer, Duration::ZERO)
    }

    fn open_letter<T: DeserializeOwned>(
        &mut self,
        peer: usize,
        wait: Duration,
    ) -> Result<Option<T>> {
        self.take(peer, wait)?
            .map(|letter| serde_json::from_str(&letter).map_err(out_of_step))
            .transpose()
    }

    pub fn pulse(&self) -> Arc<Pulse> {
        Arc::clone(&self.vitals.pulse)
    }

    /// Done before each request, since a library may have moved this thread.
    fn pin(&self) -> Result<()> {
        let Some(cpu) = self.seat.cpu else { return Ok(()) };
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).map_err(|errno| {
            Error::os(ErrorKind::Unavailable, format_args!("cannot pin to CPU {cpu}"), errno)
                .advise("Choose another with --cpu")
        })
    }

    fn file(&mut self, from: usize, letter: String) {
        self.letters.entry(from).or_default().push_back(letter);
    }
}

impl Mailbox for Rank {
    fn rank(&self) -> usize {
        self.number
    }

    fn patience(&self) -> Duration {
        self.timeout
    }

    fn post(&mut self, peer: usize, letter: String) -> Result<()> {
        self.sender.send(&Report::Mail { to: peer, letter }).map_err(cut_off)
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        let deadline = Instant::now() + wait;
        loop {
            if let Some(letter) = self.letters.get_mut(&peer).and_then(VecDeque::pop_front) {
                self.vitals.pulse.beat();
                return Ok(Some(letter));
            }
            self.vitals.awaiting_mail.store(!wait.is_zero(), Relaxed);
            let order =
                self.orders.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            self.vitals.awaiting_mail.store(false, Relaxed);
            match order {
                Ok(Order::Mail { from, letter }) => self.file(from, letter),
                Ok(Order::CallOff) => return Err(self.release()),
                Ok(_) => return Err(out_of_step("an order came in the middle of a request")),
                Err(mpsc::RecvTimeoutError::Timeout) => return Ok(None),
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    return Err(cut_off(LinkError::Closed));
                }
            }
        }
    }
}

struct Listener {
    receiver: Receiver,
    sender: Sender,
    forward: mpsc::Sender<Order>,
    vitals: Arc<Vitals>,
    timeout: Duration,
}

impl Listener {
    fn listen(mut self) {
        let at_work = LEAST_SILENCE.max(3 * self.timeout);
        let mut heard = Instant::now();
        loop {
            match self.receiver.recv(Instant::now() + at_work) {
                Ok(Order::Ping) => self.answer_ping(),
                Ok(Order::CallOff) => {
                    self.vitals.pulse.called_off.store(true, Relaxed);
                    drop(self.forward.send(Order::CallOff));
                }
                Ok(order) => drop(self.forward.send(order)),
                Err(LinkError::TimedOut) if !self.busy() && heard.elapsed() < 10 * KEEP_ALIVE => {
                    continue;
                }
                // The main thread may be spinning, or stuck in a library.
                Err(_) if self.busy() => std::process::exit(Status::Incomplete as i32),
                Err(_) => return,
            }
            heard = Instant::now();
        }
    }

    fn busy(&self) -> bool {
        self.vitals.busy.load(Relaxed)
    }

    fn answer_ping(&self) {
        if self.busy() {
            let pulse = (!self.vitals.awaiting_mail.load(Relaxed)).then(|| self.vitals.pulse.get());
            let _ = self.sender.send(&Report::Pong(pulse));
        }
    }
}

impl Survey {
    fn take(with_inventory: bool) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let system = rustix::system::sysinfo();
        Self {
            inventory: with_inventory.then(|| Box::new(Inventory::read(&default_root()))),
            allowed_cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect(),
            memory_bytes: system.totalram.saturating_mul(system.mem_unit.into()),
            memory_limit: fabbench_inventory::memory_limit(&default_root()),
        }
    }
}

fn cut_off(error: LinkError) -> Error {
    Error::new(ErrorKind::Connect, error)
}

fn out_of_step(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Connect,
        format_args!("the launcher and this rank are out of step: {why}"),
    )
    .advise("Every host must run the same build")
}
