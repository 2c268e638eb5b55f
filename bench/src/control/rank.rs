//! A rank's link to the launcher. The main thread works, and a second thread receives orders.

use super::KEEP_ALIVE;
use crate::exit::Status;
use crate::measure::progress::Progress;
use crate::measure::timer::Timer;
use crate::protocol::{Assignment, Order, Report, Request};
use fabbench_fabric::psm2::{Environment, set_environment};
use fabbench_fabric::{Error, ErrorKind, Mailbox, Result};
use fabbench_launch::{Incoming, LinkError, RankLink, Receiver, Sender};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The least silence after which a working rank takes its launcher for gone.
const LEAST_SILENCE: Duration = Duration::from_secs(30);
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// What the launcher wants next.
pub enum Task {
    Serve(Request),
    Cancel,
    Exit,
}

/// What the two threads share.
#[derive(Default)]
struct Shared {
    progress: Arc<Progress>,
    /// Whether the launcher is owed an answer.
    busy: AtomicBool,
    awaiting_mail: AtomicBool,
}

/// One rank of a job. It is also the [`Mailbox`] through which transports connect.
pub struct Rank {
    pub number: usize,
    pub local_rank: usize,
    pub assignment: Assignment,
    pub timeout: Duration,
    sender: Sender,
    inbox: mpsc::Receiver<Incoming<Order>>,
    listener: Option<JoinHandle<Option<Listener>>>,
    shared: Arc<Shared>,
    /// Orders that came during a request.
    orders: VecDeque<Order>,
    /// By the number of the request and by sender. A fast peer's mail can overtake the request.
    mail: HashMap<(u64, usize), VecDeque<String>>,
    request_number: u64,
}

impl Rank {
    pub fn join() -> Result<Self> {
        let RankLink { rank: number, local_rank, sender, mut receiver, .. } =
            RankLink::inherit().map_err(cut_off)?;
        let first = receiver.recv(Instant::now() + 10 * KEEP_ALIVE).map_err(cut_off)?;
        let Order::Begin(timeout) = first else { return Err(out_of_step("no order to begin")) };
        let ((forward, inbox), shared) = (mpsc::channel(), Arc::<Shared>::default());
        let listener =
            Listener { receiver, sender: sender.clone(), forward, shared: shared.clone(), timeout };
        Ok(Self {
            number,
            local_rank,
            assignment: Assignment::default(),
            timeout,
            sender,
            inbox,
            listener: Some(listener.spawn()?),
            shared,
            orders: VecDeque::new(),
            mail: HashMap::new(),
            request_number: 0,
        })
    }

    /// Sleeps until there is something to do.
    pub fn next_task(&mut self) -> Result<Task> {
        self.shared.busy.store(false, Relaxed);
        let task = loop {
            match self.orders.pop_front() {
                Some(Order::Request(number, request)) => {
                    self.mail.retain(|&(tag, _), _| tag >= number);
                    self.request_number = number;
                    break Task::Serve(request);
                }
                Some(Order::Cancel) => {
                    self.shared.progress.set_cancelled(false);
                    break Task::Cancel;
                }
                Some(Order::SetEnvironment(variables)) => self.set_environment(&variables)?,
                Some(Order::Assign(assignment)) => self.assignment = assignment,
                Some(Order::Begin(_) | Order::Ping) => {}
                None => match self.inbox.recv() {
                    Ok(incoming) => self.store(incoming),
                    Err(_) => return Ok(Task::Exit),
                },
            }
        };
        self.shared.busy.store(true, Relaxed);
        Ok(task)
    }

    /// Answers the current task.
    pub fn report(&self, report: &Report) -> Result<()> {
        // After a failure it stays busy, since closing the connection may take a while.
        self.shared.busy.store(matches!(report, Report::Failed(_)), Relaxed);
        self.sender.send(report).map_err(cut_off)
    }

    /// Only a process with one thread may do this, so the listener has stopped for it.
    fn set_environment(&mut self, variables: &Environment) -> Result<()> {
        let listener = self.listener.take().and_then(|thread| thread.join().ok()?);
        let deadline = Instant::now() + self.timeout;
        // The kernel lists a thread for a moment after it has been joined.
        while set_environment(variables).is_err() && Instant::now() < deadline {
            thread::sleep(SHORTEST_SLEEP);
        }
        set_environment(variables)?;
        self.listener = listener.map(Listener::spawn).transpose()?;
        Ok(())
    }

    /// Call before each request, since a library may have moved this thread.
    pub fn pin(&self) -> Result<()> {
        let Some(cpu) = self.assignment.affinity.cpu else { return Ok(()) };
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).map_err(|errno| {
            Error::os(ErrorKind::Unavailable, format_args!("cannot pin to CPU {cpu}"), errno)
                .advise("Choose another with --cpu")
        })
    }

    /// A timer whose loops show their progress to the launcher.
    pub fn timer(&self) -> Timer {
        let oversubscribed = self.assignment.affinity.oversubscribed;
        Timer::new(quanta::Clock::new(), self.shared.progress.clone(), oversubscribed)
    }

    /// Has this host's agent remove the files that start with `prefix`, however this rank ends.
    pub fn remove_on_exit(&self, prefix: &str) -> Result<()> {
        self.sender.remove_on_exit(prefix).map_err(cut_off)
    }

    /// Sleeps until `peer` writes, calling `meanwhile` now and then, since the peer may need this
    /// rank's transport to move first. The launcher ends a wait that goes on too long.
    pub fn await_mail<T: DeserializeOwned>(
        &mut self,
        peer: usize,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        let mut sleep = SHORTEST_SLEEP;
        loop {
            meanwhile()?;
            // If the peer has failed, this rank's transport may know why.
            let mail = self.take(peer, sleep).or_else(|error| meanwhile().and(Err(error)))?;
            if let Some(text) = mail {
                return decode(&text);
            }
            sleep = (sleep * 2).min(LONGEST_SLEEP);
        }
    }

    /// The next mail from `peer`, if it is there.
    pub fn poll_mail<T: DeserializeOwned>(&mut self, peer: usize) -> Result<Option<T>> {
        self.take(peer, Duration::ZERO)?.as_deref().map(decode).transpose()
    }

    fn store(&mut self, incoming: Incoming<Order>) {
        match incoming {
            Incoming::Launcher(order) => self.orders.push_back(order),
            Incoming::Mail(batch) => batch.into_iter().for_each(|mail| {
                self.mail.entry((mail.tag, mail.from)).or_default().push_back(mail.text);
            }),
        }
    }
}

impl Mailbox for Rank {
    fn rank(&self) -> usize {
        self.number
    }

    fn patience(&self) -> Duration {
        self.timeout
    }

    fn post(&mut self, peer: usize, text: String) -> Result<()> {
        self.post_all(&[(vec![peer], text)])
    }

    fn post_all(&mut self, batch: &[(Vec<usize>, String)]) -> Result<()> {
        self.shared.progress.advance();
        self.sender.post(self.request_number, batch).map_err(cut_off)
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        let deadline = Instant::now() + wait;
        loop {
            self.shared.progress.check_cancelled()?;
            let queue = self.mail.get_mut(&(self.request_number, peer));
            if let Some(text) = queue.and_then(VecDeque::pop_front) {
                self.shared.progress.advance();
                return Ok(Some(text));
            }
            self.shared.awaiting_mail.store(!wait.is_zero(), Relaxed);
            let next = self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            self.shared.awaiting_mail.store(false, Relaxed);
            match next {
                Ok(incoming) => self.store(incoming),
                Err(mpsc::RecvTimeoutError::Timeout) => return Ok(None),
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    return Err(cut_off(LinkError::Closed));
                }
            }
        }
    }
}

/// The second thread. It answers pings, even while the main thread spins or is stuck in a library.
struct Listener {
    receiver: Receiver,
    sender: Sender,
    forward: mpsc::Sender<Incoming<Order>>,
    shared: Arc<Shared>,
    timeout: Duration,
}

impl Listener {
    /// Call before pinning, so that it keeps every allowed CPU and can wake on an idle one.
    fn spawn(self) -> Result<JoinHandle<Option<Self>>> {
        let thread = thread::Builder::new().spawn(|| self.listen());
        thread.map_err(|error| Error::os(ErrorKind::Exhausted, "cannot start a thread", error))
    }

    /// Returns itself when the environment is to be set, and nothing when the launcher is gone.
    fn listen(mut self) -> Option<Self> {
        let while_busy = LEAST_SILENCE.max(3 * self.timeout);
        let mut heard = Instant::now();
        loop {
            let incoming = self.receiver.next(Instant::now() + while_busy);
            let Shared { progress, busy, awaiting_mail } = &*self.shared;
            let incoming = match incoming {
                Ok(incoming) => incoming,
                Err(_) if busy.load(Relaxed) => std::process::exit(Status::Incomplete as i32),
                Err(LinkError::TimedOut) if heard.elapsed() < 10 * KEEP_ALIVE => continue,
                Err(_) => return None,
            };
            heard = Instant::now();
            match incoming {
                Incoming::Launcher(Order::Ping) => {
                    if busy.load(Relaxed) {
                        // A rank that only waits is not the one to name in a stall.
                        let awaiting_mail = awaiting_mail.load(Relaxed)
                            || fabbench_fabric::nccl::is_waiting_for_peers();
                        let progress = progress.get();
                        let _ = self.sender.send(&Report::Pong { progress, awaiting_mail });
                    }
                    continue;
                }
                Incoming::Launcher(Order::Cancel) => progress.set_cancelled(true),
                Incoming::Launcher(Order::SetEnvironment(_)) => {
                    return self.forward.send(incoming).is_ok().then_some(self);
                }
                _ => {}
            }
            self.forward.send(incoming).ok()?;
        }
    }
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(out_of_step)
}

fn cut_off(error: LinkError) -> Error {
    Error::new(ErrorKind::Connect, error)
}

pub fn out_of_step(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Connect, format_args!("this rank got an unexpected message: {why}"))
        .advise("Every host must run the same build")
}
