// A queue pair sends itself a datagram through this host's best port.

use fabbench_fabric::verbs::{self, state::Unreliable, *};
use fabbench_fabric::{Buffer, Burst, Result};
use std::time::{Duration, Instant};

pub fn main() -> Result<()> {
    let port = Port::choose(&verbs::ports()?, &Config::default())?;
    let path = Path::between(&port, &port, true)?;
    let device = Device::open(&port.device)?;
    let domain = ProtectionDomain::new(&device)?;
    let mut completions = CompletionQueue::new(&device, 1024)?;
    let pair =
        QueuePair::<Unreliable, _>::new(&domain, &mut completions, None, &Default::default())?;
    let mut pair = pair.init(&path)?.ready_to_receive()?.ready_to_send()?;
    let itself = pair.add_destination(AddressHandle::new(&domain, &path)?, pair.endpoint())?;

    let mut buffer = Buffer::new(128)?;
    domain.register(&mut buffer, MemoryOptions::default())?;
    buffer[64..69].copy_from_slice(b"hello");
    let mut buffer = buffer.lend();
    pair.receives().unwrap().post(&buffer, Burst::of(GRH_LEN + 5))?;
    pair.send_to(itself, &buffer, Burst::of(5).at(64), 7)?;

    let deadline = Instant::now() + Duration::from_secs(60);
    while (pair.sends_done(), pair.receives().unwrap().done()) != (1, 1) {
        completions
            .poll(|done| assert!(done.receipt().is_none_or(|it| it.immediate == Some(7))))?;
        assert!(Instant::now() < deadline);
    }
    assert_eq!(&buffer.borrow_back()?[GRH_LEN..][..5], b"hello");
    Ok(())
}
