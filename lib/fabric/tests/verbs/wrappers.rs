//! Safe code cannot misuse the wrappers.

use fabbench_fabric::verbs::state::{ReadyToSend, Reliable};
use fabbench_fabric::verbs::*;
use fabbench_fabric::{Buffer, Burst, ErrorKind, Lent};
use fabbench_model::{Host, isolated};

/// A queue pair of four slots each way that is connected to itself, and a buffer for it.
/// The device and the domain are dropped first.
fn looped(
    shared: bool,
) -> (CompletionQueue, Option<SharedReceiveQueue>, QueuePair<Reliable, ReadyToSend>, Lent) {
    let device = Device::open("model0").unwrap();
    let port = device.port(1).unwrap();
    let path = Path::between(&port, &port, true).unwrap();
    let domain = ProtectionDomain::new(&device).unwrap();
    let mut queue = CompletionQueue::new(&device, 8).unwrap();
    let options = QueueOptions { send_depth: 4, receive_depth: 4, ..Default::default() };
    let shared = shared.then(|| SharedReceiveQueue::new(&domain, &mut queue, &options).unwrap());
    let mut make = || QueuePair::<Reliable, _>::new(&domain, &mut queue, shared.as_ref(), &options);
    let pair = make().unwrap();
    assert_eq!(make().err().unwrap().kind(), ErrorKind::Exhausted);
    let itself = pair.endpoint();
    let pair = pair.init(&path).unwrap().ready_to_receive(&path, itself).unwrap();
    let mut buffer = Buffer::new(8).unwrap();
    domain.register(&mut buffer, MemoryOptions::default()).unwrap();
    (queue, shared, pair.ready_to_send().unwrap(), buffer.lend())
}

#[test]
fn slots_and_buffers_come_free_only_by_a_poll() {
    isolated(Host::new("a"), || {
        let (mut queue, _, mut pair, mut buffer) = looped(false);
        let four = Burst::of(4).times(4);
        pair.receives().unwrap().post(&buffer, four.at(4)).unwrap();
        assert_eq!(pair.send(&buffer, four).unwrap(), 4);
        assert_eq!(pair.send(&buffer, Burst::of(4)).unwrap_err().kind(), ErrorKind::Exhausted);
        assert!(pair.sends_done() == 0 && buffer.borrow_back().is_err());
        let deadline = crate::deadline();
        while (pair.sends_done(), pair.receives().unwrap().done()) != (4, 4) {
            queue.poll(|done| assert!(done.receipt().is_none_or(|it| it.len == 4))).unwrap();
            assert!(std::time::Instant::now() < deadline);
        }
        assert!(buffer.reclaim().is_ok());
        let unregistered = Buffer::new(8).unwrap().lend();
        assert_eq!(pair.send(&unregistered, four).unwrap_err().kind(), ErrorKind::InvalidInput);
    })
    .assert_clean();
}

#[test]
fn a_posted_buffer_is_held_until_the_last_queue_that_could_fill_it_is_destroyed() {
    isolated(Host::new("a"), || {
        let (queue, mut shared, pair, mut buffer) = looped(true);
        shared.as_mut().unwrap().receives().post(&buffer, Burst::of(8)).unwrap();
        drop((queue, shared));
        assert!(buffer.borrow_back().is_err());
        drop(pair);
        assert!(buffer.reclaim().is_ok());

        let (_, _, mut pair, buffer) = looped(false);
        pair.receives().unwrap().post(&buffer, Burst::of(8)).unwrap();
        std::mem::forget(pair);
        assert!(buffer.reclaim().is_err());
    })
    .assert_clean();
}
