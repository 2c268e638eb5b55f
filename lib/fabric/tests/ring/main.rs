//! The shm ring's own source under loom, which tries the interleavings and stale reads that the
//! memory model allows. x86-64 forgives a missing fence, and aarch64 does not.
//!
//! A side that finds nothing to do gives up, since a failed poll changes nothing and loom also
//! tries the order in which that poll comes later.

mod parts;
#[path = "../../src/shm/ring.rs"]
mod ring;

use parts::{Edge, UnsafeCell, WEAKENED, as_owner};
use ring::{ELSEWHERE, Elsewhere, Ring};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Few, so that three messages reuse a slot.
const SLOTS: u64 = 2;
const MESSAGES: u64 = SLOTS + 1;

/// What one rank owns.
struct Arena {
    ring: Box<Ring>,
    buffer: UnsafeCell<u64>,
}

/// One end of a link, which keeps the same accounts as the transport's.
struct End {
    own: Rc<Arena>,
    far: Rc<Arena>,
    /// Whether messages stay in the sender's one buffer.
    large: bool,
    published: u64,
    delivered: u64,
    taken: u64,
}

impl End {
    fn send(&mut self) -> Option<()> {
        let message = self.published;
        if message - self.delivered == if self.large { 1 } else { self.own.ring.capacity() } {
            let delivered = self.far.ring.taken();
            self.delivered = (delivered > self.delivered).then_some(delivered)?;
        }
        // SAFETY: the peer has taken whatever was in the slot and the buffer, as loom checks.
        as_owner(|| unsafe {
            if self.large {
                self.own.buffer.get().write(message);
                let place = Elsewhere { offset: message as usize, len: 8 };
                let write = |to: *mut u8| to.cast::<Elsewhere>().write_unaligned(place);
                self.own.ring.fill(message, ELSEWHERE, self.taken, write);
            } else {
                self.own.ring.fill(message, 1, self.taken, |to| to.write(message as u8));
            }
        });
        self.published += 1;
        Some(())
    }

    fn receive(&mut self) -> Option<()> {
        let slot = self.far.ring.peek(self.taken)?;
        // SAFETY: the owner leaves both alone until the message is taken, as loom checks.
        let content = unsafe {
            if slot.len == ELSEWHERE {
                let place = slot.payload.cast::<Elsewhere>().read_unaligned();
                assert_eq!((place.offset as u64, place.len), (self.taken, 8));
                self.far.buffer.get().read()
            } else {
                slot.payload.read().into()
            }
        };
        assert_eq!(content, self.taken);
        self.taken += 1;
        self.own.ring.publish_taken(self.taken);
        self.delivered = self.delivered.max(slot.taken);
        Some(())
    }
}

type Step = fn(&mut End) -> Option<()>;

/// Each end takes its step once for each message.
fn explore(large: bool, [first, second]: [Step; 2]) {
    let finished = Arc::new(AtomicBool::new(false));
    let ever_finished = Arc::clone(&finished);
    loom::model(move || {
        let arena = || {
            Rc::new(Arena {
                ring: Ring::zeroed::<{ SLOTS as usize }>(),
                buffer: UnsafeCell::new(0),
            })
        };
        let (one, other) = (arena(), arena());
        let side = |own: &Rc<Arena>, far: &Rc<Arena>, step: Step| {
            let (own, far) = (Rc::clone(own), Rc::clone(far));
            let mut end = End { own, far, large, published: 0, delivered: 0, taken: 0 };
            move || (0..MESSAGES).all(|_| step(&mut end).is_some())
        };
        let peer = loom::thread::spawn(side(&other, &one, second));
        let all_through = side(&one, &other, first)() & peer.join().unwrap();
        finished.fetch_or(all_through, Relaxed);
    });
    assert!(ever_finished.load(Relaxed), "no interleaving got as far as reusing a slot");
}

const STREAM: [Step; 2] = [End::send, End::receive];
/// Here an owner learns what was taken from the replies' slots, and never reads the counter.
const PING_PONG: [Step; 2] =
    [|end| end.send().and_then(|()| end.receive()), |end| end.receive().and_then(|()| end.send())];

#[test]
fn slots_and_buffers_are_reused_without_a_race() {
    for large in [false, true] {
        explore(large, STREAM);
        explore(large, PING_PONG);
    }
}

#[test]
fn weakening_any_ordering_is_caught() {
    for edge in [Edge::StampStore, Edge::StampFence, Edge::TakenStore, Edge::TakenFence] {
        for large in [false, true] {
            let weakened = std::thread::spawn(move || {
                WEAKENED.set(Some(edge));
                explore(large, STREAM);
            });
            let message = weakened.join().expect_err("loom saw no race");
            let message = message.downcast_ref::<String>().unwrap();
            assert!(message.contains("Causality violation"), "{message}");
        }
    }
}
