//! A ring's parts, made of loom's, with a switch that weakens one ordering.

use std::cell::Cell;
use std::sync::atomic::Ordering;

/// Each ordering that the ring relies on.
#[derive(Clone, Copy, PartialEq)]
pub enum Edge {
    StampStore,
    StampFence,
    TakenStore,
    TakenFence,
}

// Loom runs all of a model's threads on the test's own, and switches only inside its operations.
thread_local! {
    pub static WEAKENED: Cell<Option<Edge>> = const { Cell::new(None) };
    static NEXT_FENCE: Cell<Option<Edge>> = const { Cell::new(None) };
}

loom::thread_local! {
    static OWNING: Cell<bool> = Cell::new(false);
}

/// Runs `work` on memory that this thread owns. Owners write, and peers read.
pub fn as_owner(work: impl FnOnce()) {
    OWNING.with(|owning| owning.set(true));
    work();
    OWNING.with(|owning| owning.set(false));
}

pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub fn get(&self) -> *mut T {
        match OWNING.with(Cell::get) {
            true => self.0.with_mut(|address| address),
            false => self.0.with(<*const T>::cast_mut),
        }
    }
}

macro_rules! atomic {
    ($name:ident, $value:ty, $store:expr, $fence:expr) => {
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            pub fn load(&self, order: Ordering) -> $value {
                let value = self.0.load(order);
                NEXT_FENCE.set(Some($fence));
                value
            }

            pub fn store(&self, value: $value, order: Ordering) {
                let weakened = WEAKENED.get() == Some($store);
                self.0.store(value, if weakened { Ordering::Relaxed } else { order });
            }
        }
    };
}

atomic!(AtomicU32, u32, Edge::StampStore, Edge::StampFence);
atomic!(AtomicU64, u64, Edge::TakenStore, Edge::TakenFence);

pub fn fence(order: Ordering) {
    if WEAKENED.get().is_none_or(|edge| NEXT_FENCE.get() != Some(edge)) {
        loom::sync::atomic::fence(order);
    }
}
