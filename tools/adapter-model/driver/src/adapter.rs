//! Everything that this process has open, and the thread that works while the program is elsewhere.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use fabbench_model_spec::{Device, Link};
use fabbench_sys::verbs::*;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::doorbells::Polling;
use crate::events;
use crate::pair::Pair;
use crate::port::LocalPort;
use crate::process::{BUSY, Errno, INVALID, now, process, require};
use crate::queues::{Completions, Receives};
use crate::rings::{CompletionRing, ReceiveRing};
use crate::shared::Shared;
use crate::timing::TimedLinks;

const LINK_CHECK_NS: u64 = 20_000_000;
const SHORTEST_SLEEP_NS: u64 = 100_000;
/// The real library waits for ever, in case another thread is about to acknowledge.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_millis(500);

/// Unlocking this is a plain store. The standard mutex made each timed post a quarter slower.
static ADAPTER: SpinMutex<Adapter, spin::Yield> = SpinMutex::new(Adapter {
    contexts: BTreeMap::new(),
    objects: BTreeMap::new(),
    completion_queues: BTreeMap::new(),
    receive_queues: BTreeMap::new(),
    timed: None,
    pairs: BTreeMap::new(),
    busy: BTreeSet::new(),
    ports: BTreeMap::new(),
    watched: Vec::new(),
    wakes_at: 0,
});
static THREAD: OnceLock<thread::Thread> = OnceLock::new();

pub struct Adapter {
    pub contexts: BTreeMap<u32, &'static Device>,
    objects: BTreeMap<u32, Object>,
    pub completion_queues: BTreeMap<u32, CompletionQueue>,
    pub receive_queues: BTreeMap<u32, ReceiveQueue>,
    /// The data path, if the host moves no data.
    timed: Option<TimedLinks>,
    pub pairs: BTreeMap<u32, Pair>,
    /// The pairs whose next request is not yet due.
    busy: BTreeSet<u32>,
    pub ports: BTreeMap<u32, LocalPort>,
    /// The active ports of open contexts, which owe an event if they go down.
    watched: Vec<Watch>,
    wakes_at: u64,
}

pub struct CompletionQueue {
    pub shared: Arc<Shared<Completions>>,
    pub ring: CompletionRing,
    pub polling: Polling,
}

pub struct ReceiveQueue {
    pub shared: Arc<Shared<Receives>>,
    pub ring: ReceiveRing,
}

struct Object {
    owner: Owner,
    parents: Vec<u32>,
    children: u32,
    /// How many events the program has read.
    events: u32,
}

/// The address of the program's C struct, for the kinds of object that have events.
#[derive(Clone, Copy)]
pub enum Owner {
    NoEvents,
    CompletionQueue(u64),
    SharedQueue(u64),
    QueuePair(u64),
}

impl Owner {
    /// libibverbs's counts of acknowledged events, as the reply to a destroy command repeats them.
    fn acknowledged(self) -> [u32; 2] {
        fn at<T>(address: u64) -> *const T {
            ptr::with_exposed_provenance(address as usize)
        }
        // SAFETY: the struct lives until the command that destroys its object has succeeded.
        unsafe {
            match self {
                Self::NoEvents => [0, 0],
                Self::CompletionQueue(cq) => {
                    let cq = at::<ibv_cq>(cq);
                    [
                        &raw const (*cq).comp_events_completed,
                        &raw const (*cq).async_events_completed,
                    ]
                    .map(|count| count.read_volatile())
                }
                Self::SharedQueue(srq) => {
                    [(&raw const (*at::<ibv_srq>(srq)).events_completed).read_volatile(), 0]
                }
                Self::QueuePair(qp) => {
                    [(&raw const (*at::<ibv_qp>(qp)).events_completed).read_volatile(), 0]
                }
            }
        }
    }
}

struct Watch {
    context: u32,
    number: u8,
    port: u32,
}

#[inline]
pub fn adapter() -> SpinMutexGuard<'static, Adapter> {
    ADAPTER.lock()
}

impl Adapter {
    pub fn open(&mut self, context: u32, device: &'static Device) -> io::Result<()> {
        for (number, spec) in (1..).zip(&device.ports) {
            if let Entry::Vacant(entry) = self.ports.entry(spec.id) {
                entry.insert(LocalPort::attach(device, number, spec)?);
            }
            if self.ports[&spec.id].link() == Link::Active {
                self.watched.push(Watch { context, number, port: spec.id });
            }
        }
        self.contexts.insert(context, device);
        if !process().host.moves_data {
            self.timed.get_or_insert_with(TimedLinks::new);
        }
        THREAD.get_or_init(start_thread);
        Ok(())
    }

    /// Notes an object, whose parents cannot be destroyed before it is.
    pub fn adopt(&mut self, id: u32, owner: Owner, parents: Vec<u32>) {
        self.count_children(&parents, 1);
        self.objects.insert(id, Object { owner, parents, children: 0, events: 0 });
    }

    fn count_children(&mut self, parents: &[u32], change: i32) {
        for parent in parents {
            self.objects.entry(*parent).and_modify(|parent| {
                parent.children = parent.children.saturating_add_signed(change)
            });
        }
    }

    pub fn address_of(&self, id: u32) -> Option<u64> {
        match self.objects.get(&id)?.owner {
            Owner::NoEvents => None,
            Owner::CompletionQueue(at) | Owner::SharedQueue(at) | Owner::QueuePair(at) => Some(at),
        }
    }

    /// Counts an event as handed to the program, and gives its object's address, unless that has gone.
    pub fn hand_out_event(&mut self, id: u32) -> Option<u64> {
        self.objects.get_mut(&id)?.events += 1;
        self.address_of(id)
    }

    pub fn modify_pair(&mut self, qp_num: u32, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        let pair = self.pairs.get_mut(&qp_num).ok_or(INVALID)?;
        let endpoint = pair.modify(attr, mask)?;
        if endpoint.is_in(ibv_qp_state::IBV_QPS_RESET) {
            self.discard_work(qp_num);
        } else if let (Some(timed), Some(port)) =
            (&mut self.timed, self.ports.get(&endpoint.port.id))
        {
            timed.update(qp_num, endpoint, pair.ring, port.spec)?;
        }
        Ok(())
    }

    pub fn remove_pair(&mut self, qp_num: u32) -> Option<()> {
        self.pairs.get(&qp_num)?.endpoint.retire();
        self.discard_work(qp_num);
        let endpoint = self.pairs.remove(&qp_num)?.endpoint.get();
        if !endpoint.shares_receives {
            self.receive_queues.remove(&endpoint.receives)?.shared.retire();
        }
        Some(())
    }

    /// Forgets a queue pair's work. Its completions go to the rings, which libmlx5 then cleans.
    fn discard_work(&mut self, qp_num: u32) -> Option<()> {
        if let Some(timed) = &mut self.timed {
            timed.remove(qp_num);
        }
        let pair = self.pairs.get_mut(&qp_num)?;
        pair.discard_work();
        let endpoint = pair.endpoint.get();
        self.move_completions(endpoint.send_cq, u32::MAX);
        self.move_completions(endpoint.recv_cq, u32::MAX);
        if !endpoint.shares_receives {
            let receives = self.receive_queues.get_mut(&endpoint.receives)?;
            receives.ring.reset();
            while receives.shared.take().is_some() {}
        }
        Some(())
    }

    /// Starts the requests that the program has posted.
    #[inline]
    pub fn read_sends(&mut self, qp_num: u32) {
        if let Some(timed) = &mut self.timed {
            return timed.read_sends(qp_num);
        }
        let Some(pair) = self.pairs.get_mut(&qp_num) else { return };
        pair.read_sends(&mut self.ports);
        if let Some(due) = pair.progress() {
            self.busy.insert(qp_num);
            if due < self.wakes_at {
                self.wakes_at = due;
                THREAD.get().inspect(|thread| thread.unpark());
            }
        }
    }

    pub fn read_receives(&mut self, id: u32) {
        if let Some(ReceiveQueue { shared, ring }) = self.receive_queues.get_mut(&id) {
            shared.publish(ring);
        }
    }

    pub fn read_own_receives(&mut self, qp_num: u32) {
        let endpoint = self.pairs[&qp_num].endpoint.clone();
        self.read_receives(endpoint.get().receives);
        if endpoint.get().is_in(ibv_qp_state::IBV_QPS_ERR) {
            endpoint.fail();
        }
    }

    /// Prepares for a poll that takes at most `most` completions.
    #[inline]
    pub fn write_completions(&mut self, id: u32, most: u32) {
        if let Some(timed) = &mut self.timed {
            return timed.progress(&mut self.completion_queues, &mut self.receive_queues);
        }
        self.progress();
        self.move_completions(id, most);
    }

    /// Completions reach the ring only as they are polled, so that the rules know what the program has seen.
    fn move_completions(&mut self, id: u32, most: u32) {
        let queue = self.completion_queues.get_mut(&id).filter(|queue| !queue.shared.is_empty());
        let Some(CompletionQueue { shared, ring, .. }) = queue else { return };
        let mut waiting = shared.lock();
        for completion in std::iter::from_fn(|| waiting.pop()).take(most.min(ring.room()) as usize)
        {
            ring.push(completion.entry);
            if let Some((qp_num, sequence)) = completion.ends {
                self.pairs.entry(qp_num).and_modify(|pair| pair.free_slots_through(sequence));
            }
        }
    }

    /// Does what is due although the program has not called, and says when more is.
    fn work_unasked(&mut self) -> u64 {
        self.report_ports_gone_down();
        if let Some(timed) = &mut self.timed {
            timed.progress(&mut self.completion_queues, &mut self.receive_queues);
            return u64::MAX;
        }
        // A batch can pass `doorbells` unseen, if it is the first on a queue pair in the error state.
        let posted = self.pairs.iter().filter(|(_, pair)| !pair.ring.is_empty());
        for qp_num in Vec::from_iter(posted.map(|(&qp_num, _)| qp_num)) {
            self.read_sends(qp_num);
        }
        self.progress()
    }

    /// Carries out what is due, and says when more is.
    fn progress(&mut self) -> u64 {
        let mut next = u64::MAX;
        self.busy.retain(|qp_num| {
            self.pairs
                .get_mut(qp_num)
                .and_then(Pair::progress)
                .inspect(|&due| next = next.min(due))
                .is_some()
        });
        next
    }

    fn report_ports_gone_down(&mut self) {
        for watch in
            self.watched.extract_if(.., |watch| self.ports[&watch.port].link() != Link::Active)
        {
            events::raise(watch.context, ibv_event_type::IBV_EVENT_PORT_ERR, watch.number.into());
        }
    }
}

/// Forgets an object if the rules let it be destroyed. Returns the adapter, still locked, and the
/// counts of the object's events.
pub fn release(id: u32, what: &str) -> Result<(SpinMutexGuard<'static, Adapter>, [u32; 2]), Errno> {
    let start = Instant::now();
    let (mut adapter, children, acknowledged, unacknowledged) = loop {
        let adapter = adapter();
        let &Object { owner, children, events, .. } = adapter.objects.get(&id).ok_or(INVALID)?;
        let acknowledged = owner.acknowledged();
        let unacknowledged = events.saturating_sub(acknowledged.iter().sum());
        if unacknowledged == 0 || start.elapsed() > ACKNOWLEDGE_WITHIN {
            break (adapter, children, acknowledged, unacknowledged);
        }
        drop(adapter);
        thread::sleep(Duration::from_millis(1));
    };
    require!(children == 0, StillInUse, BUSY, "{what} destroyed while {children} objects use it");
    require!(
        unacknowledged == 0,
        UnacknowledgedEvents,
        BUSY,
        "{what} destroyed with {unacknowledged} events out"
    );
    let object = adapter.objects.remove(&id).ok_or(INVALID)?;
    adapter.count_children(&object.parents, -1);
    Ok((adapter, acknowledged))
}

/// Starts the thread with all signals blocked, since the program expects its own threads to get them.
fn start_thread() -> thread::Thread {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = thread::Builder::new()
        .name("adapter-model".into())
        .spawn(work)
        .expect("the model's thread starts");
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    started.thread().clone()
}

fn work() {
    loop {
        let mut adapter = adapter();
        let sleep =
            adapter.work_unasked().saturating_sub(now()).clamp(SHORTEST_SLEEP_NS, LINK_CHECK_NS);
        adapter.wakes_at = now() + sleep;
        drop(adapter);
        thread::park_timeout(Duration::from_nanos(sleep));
    }
}
