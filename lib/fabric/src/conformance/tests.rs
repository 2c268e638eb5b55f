//! The checks ask no more than the traits promise.

use super::*;
use crate::memory::Registration;
use crate::{
    Access, Buffer, Description, Exposed, Messaging, Received, Remote, Rma, Sent, ThreadMailbox,
};
use std::sync::{Arc, Mutex};

/// The writes on their way to each of two ranks: an address and its new bytes.
type Wire = Arc<Mutex<[Vec<(usize, Vec<u8>)>; 2]>>;

/// Like iWARP, it completes a write long before the write arrives. It can do nothing else.
struct DelayedWrites {
    wire: Wire,
    rank: usize,
    due: Option<Instant>,
}

impl Transport for DelayedWrites {
    type Config = Wire;

    fn connect(wire: &Wire, mailbox: &mut dyn Mailbox, _: &[usize]) -> Result<Self> {
        Ok(Self { wire: Arc::clone(wire), rank: mailbox.rank(), due: None })
    }
    fn describe(&self) -> Description {
        Description::default()
    }
    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Ok(())
    }
    fn progress(&mut self) -> Result<()> {
        let due = *self.due.get_or_insert(Instant::now() + Duration::from_millis(200));
        if Instant::now() > due {
            for (to, bytes) in self.wire.lock().unwrap()[self.rank].drain(..) {
                // SAFETY: the check writes within a buffer that this thread has exposed.
                unsafe { (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
            }
        }
        Ok(())
    }
    fn poll_sent(&mut self, _: Sent) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: a write is copied before its post returns.
unsafe impl Messaging for DelayedWrites {
    fn send(&mut self, link: usize, _: &Lent, _: Burst) -> Result<Sent> {
        Err(Error::no_link(link))
    }
    fn recv(&mut self, link: usize, _: &Lent, _: Burst) -> Result<Received> {
        Err(Error::no_link(link))
    }
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        Err(Error::no_link(received.link))
    }
}

impl Registration for () {
    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Rma for DelayedWrites {
    fn expose(&mut self, mut buffer: Buffer) -> Result<Exposed> {
        Ok(Exposed::new(buffer.owned(), Box::new(()), 0))
    }
    fn access(
        &mut self,
        _: usize,
        _: Access,
        from: &Lent,
        all: Burst,
        to: &Remote,
    ) -> Result<Sent> {
        all.check(from.len())?;
        for at in (0..all.count as usize).map(|index| all.offset + index * all.stride) {
            // SAFETY: the burst is in bounds, and nothing writes its buffer.
            let bytes = unsafe { std::slice::from_raw_parts(from.address().add(at), all.len) };
            self.wire.lock().unwrap()[1 - self.rank].push((to.address as usize + at, bytes.into()));
        }
        Ok(Sent::default())
    }
    fn complete_writes_have_arrived(&self) -> bool {
        false
    }
    fn longest_polled_write(&self, _: usize) -> usize {
        0
    }
}

#[test]
fn a_write_may_arrive_after_its_completion_where_the_transport_says_so() {
    let wire = Wire::default();
    ThreadMailbox::run(2, Duration::from_secs(60), |mailbox| {
        let mut transport: DelayedWrites = connect(&wire, mailbox).unwrap();
        let writes = rma_checks().into_iter().find(|check| check.name.starts_with("writes"));
        assert_eq!(writes.unwrap().run(&mut transport, mailbox).unwrap(), Outcome::Passed);
    });
}
