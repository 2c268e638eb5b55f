//! Streams and events. A stream is a thread that does its work in order.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

pub type Work = Box<dyn FnOnce() + Send>;

pub struct Stream(Sender<Work>);

impl Stream {
    pub fn new() -> Self {
        let (sender, queue) = channel::<Work>();
        std::thread::spawn(|| queue.into_iter().for_each(|work| work()));
        Self(sender)
    }

    pub fn push(&self, work: Work) {
        self.0.send(work).expect("a panic in the stand-in aborts");
    }
}

/// When a stream reached its latest mark.
#[derive(Default)]
pub struct Event(Mutex<Arc<OnceLock<Instant>>>);

impl Event {
    pub fn record(&self, stream: &Stream) {
        let time = Arc::<OnceLock<Instant>>::default();
        *self.0.lock().expect("a panic in the stand-in aborts") = Arc::clone(&time);
        stream.push(Box::new(move || _ = time.set(Instant::now())));
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.lock().expect("a panic in the stand-in aborts").get().copied()
    }
}
