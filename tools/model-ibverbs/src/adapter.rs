//! Everything that this process has open, and the thread that works while the program is elsewhere.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::sync::{Condvar, Mutex, MutexGuard, Once};
use std::time::Duration;
use std::{io, ptr, thread};

use fabbench_model_spec::{Device, Link};
use fabbench_sys::verbs::*;

use crate::pair::Pair;
use crate::port::LocalPort;
use crate::queues::{Completions, Slot, free_receive_slot};
use crate::request::Request;
use crate::shared::Shared;
use crate::signal;
use crate::world::{BUSY, Errno, INVALID, now, require};

const LINK_CHECK_NS: u64 = 20_000_000;
const SHORTEST_SLEEP_NS: u64 = 100_000;
/// The real library waits for ever, in case another thread is about to acknowledge.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_millis(500);

static ADAPTER: Mutex<Adapter> = Mutex::new(Adapter {
    objects: BTreeMap::new(),
    pairs: BTreeMap::new(),
    busy: BTreeSet::new(),
    ports: BTreeMap::new(),
    watched: Vec::new(),
    wakes_at: 0,
});
static NEW_WORK: Condvar = Condvar::new();
static ACKNOWLEDGED: Condvar = Condvar::new();

pub struct Adapter {
    objects: BTreeMap<u32, Object>,
    pub pairs: BTreeMap<u32, Pair>,
    /// The pairs whose next request is not yet due.
    busy: BTreeSet<u32>,
    /// By LID.
    pub ports: BTreeMap<u16, LocalPort>,
    /// The active ports of open contexts, which owe an event if they go down.
    watched: Vec<Watch>,
    wakes_at: u64,
}

struct Object {
    /// Where the program's C struct is.
    address: usize,
    parents: Vec<u32>,
    children: u32,
    unacknowledged: u32,
}

struct Watch {
    context: u32,
    number: u8,
    lid: u16,
}

pub fn adapter() -> MutexGuard<'static, Adapter> {
    ADAPTER.lock().expect("a panic in the model aborts")
}

impl Adapter {
    pub fn open(&mut self, context: u32, device: &'static Device) -> io::Result<()> {
        for (number, spec) in (1..).zip(&device.ports) {
            if let Entry::Vacant(entry) = self.ports.entry(spec.lid) {
                entry.insert(LocalPort::attach(device, number, spec)?);
            }
            if self.ports[&spec.lid].link() == Link::Active {
                self.watched.push(Watch { context, number, lid: spec.lid });
            }
        }
        static START: Once = Once::new();
        START.call_once(start_thread);
        Ok(())
    }

    /// Notes an object, whose parents cannot be destroyed before it is.
    pub fn adopt(&mut self, id: u32, address: usize, parents: Vec<u32>) {
        self.count_children(&parents, 1);
        self.objects.insert(id, Object { address, parents, children: 0, unacknowledged: 0 });
    }

    fn count_children(&mut self, parents: &[u32], change: i32) {
        for parent in parents {
            self.objects.entry(*parent).and_modify(|parent| {
                parent.children = parent.children.saturating_add_signed(change)
            });
        }
    }

    /// Counts an event as handed to the program, and gives its object's address, unless that has gone.
    pub fn hand_out_event(&mut self, id: u32) -> Option<usize> {
        let object = self.objects.get_mut(&id)?;
        object.unacknowledged += 1;
        Some(object.address)
    }

    pub fn acknowledge(&mut self, id: u32, events: u32) {
        self.objects.entry(id).and_modify(|object| {
            object.unacknowledged = object.unacknowledged.saturating_sub(events)
        });
        ACKNOWLEDGED.notify_all();
    }

    pub fn post_send(
        &mut self,
        qp_num: u32,
        mut request: Request,
        copy_inline: impl FnOnce(&mut Request),
    ) -> Result<(), Errno> {
        let pair = self.pairs.get_mut(&qp_num).ok_or(INVALID)?;
        pair.admit(&request)?;
        copy_inline(&mut request);
        let port = self.ports.get_mut(&pair.endpoint.get().port.lid).ok_or(INVALID)?;
        pair.enqueue(request, port);
        if let Some(due) = pair.progress() {
            self.busy.insert(qp_num);
            if due < self.wakes_at {
                self.wakes_at = due;
                NEW_WORK.notify_one();
            }
        }
        Ok(())
    }

    /// Fills `out` from a completion queue and says how far, or gives `None` if the queue has overrun.
    pub fn poll(
        &mut self,
        queue: &Shared<Completions>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Option<usize> {
        self.progress();
        for (count, wc) in out.iter_mut().enumerate() {
            if queue.is_empty() {
                return Some(count);
            }
            let mut entries = queue.lock();
            // An overrun leaves the queue full, so it is never missed by the test for emptiness.
            let completion = if entries.overrun { None } else { entries.pop() }?;
            drop(entries);
            match (completion.frees, self.pairs.get_mut(&completion.wc.qp_num)) {
                (Slot::SendsThrough(sequence), Some(pair)) => pair.free_slots_through(sequence),
                (Slot::SendsThrough(_), None) => {}
                (Slot::Receive(receives), _) => free_receive_slot(receives),
            }
            wc.write(completion.wc);
        }
        Some(out.len())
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
            self.watched.extract_if(.., |watch| self.ports[&watch.lid].link() != Link::Active)
        {
            signal::raise(watch.context, ibv_event_type::IBV_EVENT_PORT_ERR, watch.number.into());
        }
    }
}

/// Forgets an object if the rules let it be destroyed, and returns the adapter, still locked.
pub fn release(id: u32, what: &str) -> Result<MutexGuard<'static, Adapter>, Errno> {
    let owes_events = |adapter: &mut Adapter| {
        adapter.objects.get(&id).is_some_and(|object| object.unacknowledged > 0)
    };
    let waited = ACKNOWLEDGED.wait_timeout_while(adapter(), ACKNOWLEDGE_WITHIN, owes_events);
    let (mut adapter, _) = waited.expect("a panic in the model aborts");
    let &Object { children, unacknowledged, .. } = adapter.objects.get(&id).ok_or(INVALID)?;
    require!(children == 0, StillInUse, BUSY, "{what} destroyed while {children} objects use it");
    require!(
        unacknowledged == 0,
        UnacknowledgedEvents,
        BUSY,
        "{what} destroyed with {unacknowledged} events out"
    );
    let object = adapter.objects.remove(&id).ok_or(INVALID)?;
    adapter.count_children(&object.parents, -1);
    adapter.watched.retain(|watch| watch.context != id);
    Ok(adapter)
}

/// Starts the thread with all signals blocked, since the program expects its own threads to get them.
fn start_thread() {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    thread::Builder::new()
        .name("adapter-model".into())
        .spawn(work)
        .expect("the model's thread starts");
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
}

fn work() {
    let mut adapter = adapter();
    loop {
        adapter.report_ports_gone_down();
        let sleep =
            adapter.progress().saturating_sub(now()).clamp(SHORTEST_SLEEP_NS, LINK_CHECK_NS);
        adapter.wakes_at = now() + sleep;
        adapter = NEW_WORK
            .wait_timeout(adapter, Duration::from_nanos(sleep))
            .expect("a panic in the model aborts")
            .0;
    }
}
