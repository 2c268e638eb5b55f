//! Records that every process on the fabric can reach: one mapped file each, named by its id.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::process::process;

/// How long to wait for another process before asking whether it was killed or stopped midway.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// How long to wait for transfers in flight whose processes are not known.
const LONGEST_TRANSFER: Duration = Duration::from_secs(2);

/// A kind of shared record. It holds no reference, since other processes read it.
pub trait Record: Copy + Send + 'static {
    /// What the record's queue holds.
    type Item: Copy + Send;
    /// Starts the file's name, so that an id is never opened as another kind.
    const KIND: &'static str;
    /// The records of this kind that this process has mapped.
    fn mapped() -> &'static Mutex<BTreeMap<u32, Arc<Shared<Self>>>>;
}

/// Implements [`Record`].
macro_rules! record {
    ($record:ty, $item:ty) => {
        const _: () = {
            use std::collections::BTreeMap;
            use std::sync::{Arc, Mutex};
            use $crate::shared::{Record, Shared};

            impl Record for $record {
                type Item = $item;
                const KIND: &'static str = stringify!($record);
                fn mapped() -> &'static Mutex<BTreeMap<u32, Arc<Shared<Self>>>> {
                    static MAPPED: Mutex<BTreeMap<u32, Arc<Shared<$record>>>> =
                        Mutex::new(BTreeMap::new());
                    &MAPPED
                }
            }
        };
    };
}
pub(crate) use record;

#[repr(C)]
struct Header {
    /// The id of the process that holds the lock, or zero.
    owner: AtomicU32,
    /// Transfers in flight that rely on this record.
    users: AtomicU32,
    last_user: AtomicU32,
    gone: AtomicBool,
    /// Items ever popped and pushed. Written only under the lock.
    head: AtomicUsize,
    tail: AtomicUsize,
    capacity: usize,
}

#[repr(C)]
struct Layout<T: Record> {
    header: Header,
    value: T,
    items: [T::Item; 0],
}

/// A value and a bounded queue, behind a lock that works between processes.
pub struct Shared<T: Record> {
    pub id: u32,
    mapping: Mapping,
    record: PhantomData<T>,
}

// SAFETY: the header is atomic or constant, and the rest is reached only under the lock.
unsafe impl<T: Record> Sync for Shared<T> {}

impl<T: Record> Shared<T> {
    /// Publishes a record under a new id, with room for `capacity` items.
    pub fn create(value: T, capacity: usize) -> io::Result<Arc<Self>> {
        Self::find_or_create(next_id()?, value, capacity)
    }

    /// Finds the record with this id, publishing `value` if no process has yet.
    pub fn find_or_create(id: u32, value: T, capacity: usize) -> io::Result<Arc<Self>> {
        if let Some(found) = Self::find(id) {
            return Ok(found);
        }
        let draft =
            Self::path(id).with_extension(rustix::thread::gettid().as_raw_nonzero().to_string());
        let file = File::options().read(true).write(true).create_new(true).open(&draft)?;
        file.set_len((size_of::<Layout<T>>() + capacity * size_of::<T::Item>()) as u64)?;
        let shared = Self::map(id, &file)?;
        // SAFETY: the mapping covers a `Layout`, and nobody else knows the draft's name.
        unsafe {
            (&raw mut (*shared.layout()).value).write(value);
            (*shared.layout()).header.capacity = capacity;
        }
        // Linking fails if another process got there first, and then its record stands.
        let linked = fs::hard_link(&draft, Self::path(id));
        fs::remove_file(draft)?;
        Self::find(id).ok_or_else(|| linked.err().unwrap_or_else(io::Error::last_os_error))
    }

    /// Finds a record that any process published and has not retired.
    pub fn find(id: u32) -> Option<Arc<Self>> {
        let mut mapped = T::mapped().lock().expect("a panic in the model aborts");
        if let Some(found) = mapped.get(&id) {
            return (!found.is_gone()).then(|| found.clone());
        }
        mapped.retain(|_, shared| !shared.is_gone());
        let file = File::options().read(true).write(true).open(Self::path(id)).ok()?;
        let shared = Arc::new(Self::map(id, &file).ok()?);
        mapped.insert(id, shared.clone());
        Some(shared)
    }

    /// Finds a record and keeps its owner from retiring it until the result is dropped.
    pub fn hold(id: u32) -> Option<Held<T>> {
        let held = Held(Self::find(id)?);
        held.header().last_user.store(process().pid, Relaxed);
        held.header().users.fetch_add(1, SeqCst);
        (!held.is_gone()).then_some(held)
    }

    /// Withdraws the record, and waits for the transfers that still rely on it.
    pub fn retire(&self) {
        self.header().gone.store(true, SeqCst);
        // The fabric's folder may have been removed already.
        let _ = fs::remove_file(Self::path(self.id));
        self.wait_for_users();
    }

    pub fn wait_for_users(&self) {
        let (header, start) = (self.header(), Instant::now());
        while let users @ 1.. = header.users.load(SeqCst) {
            if start.elapsed() > LONGEST_TRANSFER
                || (users == 1 && is_stuck(header.last_user.load(Relaxed), start))
            {
                header.users.store(0, SeqCst);
            }
            std::thread::yield_now();
        }
    }

    /// Whether the queue is empty. Takes no lock, so a spinning reader never delays a writer.
    pub fn is_empty(&self) -> bool {
        self.header().head.load(Relaxed) == self.header().tail.load(Relaxed)
    }

    /// A copy of the value.
    pub fn get(&self) -> T {
        *self.lock()
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let (mut expected, mut waiting_since) = (0, None);
        while let Err(owner) =
            self.header().owner.compare_exchange(expected, process().pid, Acquire, Relaxed)
        {
            // An adapter does not stop with a process, so a dead or stopped owner loses the lock.
            expected = if is_stuck(owner, *waiting_since.get_or_insert_with(Instant::now)) {
                owner
            } else {
                0
            };
            std::thread::yield_now();
        }
        Guard(self)
    }

    fn is_gone(&self) -> bool {
        self.header().gone.load(SeqCst)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping lives as long as `self`, and the header's changing fields are atomic.
        unsafe { &(*self.layout()).header }
    }

    fn path(id: u32) -> PathBuf {
        process().folder.join(format!("{}-{id}", T::KIND))
    }

    fn map(id: u32, file: &File) -> io::Result<Self> {
        Ok(Self { id, mapping: Mapping::of(file, MapFlags::empty())?, record: PhantomData })
    }

    fn layout(&self) -> *mut Layout<T> {
        self.mapping.start.as_ptr().cast()
    }
}

/// A whole file, mapped so that other processes see what is written.
pub struct Mapping {
    pub start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn of(file: &File, flags: MapFlags) -> io::Result<Self> {
        let (bytes, rights) = (file.metadata()?.len() as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mmap(ptr::null_mut(), bytes, rights, flags | MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never gives null"), bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

/// Whether a process that has been waited for since `start` is dead or stopped.
fn is_stuck(pid: u32, start: Instant) -> bool {
    let runs =
        |status: String| !["State:\tZ", "State:\tT"].iter().any(|state| status.contains(state));
    start.elapsed() > LOCK_TIMEOUT
        && !fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(runs)
}

/// A record that a transfer in flight relies on.
pub struct Held<T: Record>(Arc<Shared<T>>);

impl<T: Record> Deref for Held<T> {
    type Target = Shared<T>;
    fn deref(&self) -> &Shared<T> {
        &self.0
    }
}

impl<T: Record> Drop for Held<T> {
    fn drop(&mut self) {
        // The count is already zero if the owner gave up waiting.
        let _ = self.header().users.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
    }
}

/// The locked value and queue.
pub struct Guard<'a, T: Record>(&'a Shared<T>);

impl<T: Record> Guard<'_, T> {
    pub fn queued(&self) -> usize {
        self.0.header().tail.load(Relaxed) - self.0.header().head.load(Relaxed)
    }

    /// Appends an item, or returns false if the queue is full.
    pub fn push(&mut self, item: T::Item) -> bool {
        let header = self.0.header();
        let has_room = self.queued() < header.capacity;
        if has_room {
            // SAFETY: the slot is inside the mapping, and the lock is held.
            unsafe { self.slot(header.tail.load(Relaxed)).write(item) };
            header.tail.fetch_add(1, Relaxed);
        }
        has_room
    }

    pub fn pop(&mut self) -> Option<T::Item> {
        // SAFETY: `push` wrote every slot from the head to the tail, and the lock is held.
        (self.queued() > 0)
            .then(|| unsafe { self.slot(self.0.header().head.fetch_add(1, Relaxed)).read() })
    }

    fn slot(&self, position: usize) -> *mut T::Item {
        // SAFETY: the file was sized for `capacity` items after the layout.
        unsafe {
            (&raw mut (*self.0.layout()).items)
                .cast::<T::Item>()
                .add(position % self.0.header().capacity)
        }
    }
}

impl<T: Record> Deref for Guard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        // SAFETY: the value was written before the record was published, and the lock is held.
        unsafe { &(*self.0.layout()).value }
    }
}

impl<T: Record> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`; the lock admits one guard at a time.
        unsafe { &mut (*self.0.layout()).value }
    }
}

impl<T: Record> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.header().owner.store(0, Release);
    }
}

#[derive(Clone, Copy)]
struct LastId {
    id: u32,
}
record!(LastId, ());

/// An id that nothing on the fabric has had, so that a stale key or number never matches.
pub fn next_id() -> io::Result<u32> {
    let counter = Shared::find_or_create(0, LastId { id: 0x100 }, 0)?;
    let mut last = counter.lock();
    last.id += 1;
    Ok(last.id)
}
