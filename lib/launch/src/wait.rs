//! Sleeping until a descriptor is ready, a signal comes or a deadline passes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

/// The moment `wait` from now. An absurd wait is cut to a year, which cannot overflow.
pub fn after(wait: Duration) -> Instant {
    Instant::now() + wait.min(Duration::from_secs(365 * 86_400))
}

fn time_until(deadline: Instant) -> Option<Timespec> {
    // Before Linux 5.11, epoll cannot wait for longer than 24 days.
    let left = deadline.saturating_duration_since(Instant::now());
    Timespec::try_from(left.min(Duration::from_secs(86_400))).ok()
}

/// Descriptors to wait on, each under a key.
pub struct Watch<'a, K> {
    keys: Vec<K>,
    descriptors: Vec<PollFd<'a>>,
}

impl<'a, K: Copy> Watch<'a, K> {
    pub fn new() -> Self {
        Self { keys: Vec::new(), descriptors: Vec::new() }
    }

    pub fn add(&mut self, key: K, descriptor: BorrowedFd<'a>, events: PollFlags) {
        self.keys.push(key);
        self.descriptors.push(PollFd::from_borrowed_fd(descriptor, events));
    }

    /// The keys that are ready. Empty after the deadline, and sometimes sooner.
    pub fn until(mut self, deadline: Instant) -> Vec<K> {
        // A failure, in practice EINTR, leaves nothing ready; every caller loops to its deadline.
        let _ = rustix::event::poll(&mut self.descriptors, time_until(deadline).as_ref());
        let ready = self.descriptors.iter().map(|descriptor| !descriptor.revents().is_empty());
        self.keys.into_iter().zip(ready).filter_map(|(key, ready)| ready.then_some(key)).collect()
    }
}

/// A lasting set of descriptors. Unlike with [`Watch`], a wait costs nothing for those that are idle.
/// A descriptor leaves the set when it is closed.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn add_input(&self, descriptor: impl AsFd, key: u64) -> io::Result<()> {
        self.change(descriptor, key, EventFlags::empty(), EventFlags::IN)
    }

    pub fn change(
        &self,
        descriptor: impl AsFd,
        key: u64,
        old: EventFlags,
        new: EventFlags,
    ) -> io::Result<()> {
        let key = EventData::new_u64(key);
        Ok(match (old.is_empty(), new.is_empty()) {
            _ if old == new => Ok(()),
            (true, _) => epoll::add(&self.0, descriptor, key, new),
            (_, true) => epoll::delete(&self.0, descriptor),
            _ => epoll::modify(&self.0, descriptor, key, new),
        }?)
    }

    /// As [`Watch::until`]. There is room for `descriptors` keys.
    pub fn until(&self, deadline: Instant, descriptors: usize) -> Vec<u64> {
        let mut events = Vec::with_capacity(descriptors);
        let _ = epoll::wait(&self.0, spare_capacity(&mut events), time_until(deadline).as_ref());
        events.iter().map(|event| event.data.u64()).collect()
    }
}

/// Turns SIGINT, SIGTERM, SIGHUP and SIGCHLD into events for as long as it lives.
#[derive(Debug)]
pub struct Signals(SignalDelivery<UnixStream, SignalOnly>);

/// What has been signalled since the last look.
#[derive(Default)]
pub struct Signalled {
    pub interrupted: bool,
    pub child_ended: bool,
}

/// A handler cannot be uninstalled, so while nobody listens it does what the default would.
static UNWATCHED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let unwatched = Arc::new(AtomicBool::new(true));
    for signal in interruptions() {
        let _ = signal_hook::flag::register_conditional_default(signal, Arc::clone(&unwatched));
    }
    unwatched
});
static LISTENERS: Mutex<isize> = Mutex::new(0);

fn interruptions() -> impl Iterator<Item = i32> {
    static UNDER_NOHUP: LazyLock<bool> = LazyLock::new(|| {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
        ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
    });
    [SIGINT, SIGTERM].into_iter().chain((!*UNDER_NOHUP).then_some(SIGHUP))
}

fn count_listeners(change: isize) {
    let mut listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
    *listeners += change;
    UNWATCHED.store(*listeners == 0, Ordering::SeqCst);
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let signals = interruptions().chain([SIGCHLD]);
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, signals)?;
        count_listeners(1);
        Ok(Self(delivery))
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: K) {
        watch.add(key, self.0.get_read().as_fd(), PollFlags::IN);
    }

    pub fn register(&self, poller: &Poller, key: u64) -> io::Result<()> {
        poller.add_input(self.0.get_read(), key)
    }

    pub fn take(&mut self) -> Signalled {
        let mut signalled = Signalled::default();
        for signal in self.0.pending() {
            match signal {
                SIGCHLD => signalled.child_ended = true,
                _ => signalled.interrupted = true,
            }
        }
        signalled
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        count_listeners(-1);
    }
}
