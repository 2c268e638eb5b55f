//! Sends and receives the datagrams that prove a path.

use crate::verbs::state::{ReadyToSend, Unreliable};
use crate::verbs::{
    AddressHandle, CompletionQueue, Device, Endpoint, GRH_LEN, MemoryOptions, Path,
    ProtectionDomain, QueueOptions, QueuePair,
};
use crate::{Buffer, Burst, Error, ErrorKind, Lent, Result};
use std::time::{Duration, Instant};

/// Each probe is sent this often, so that one lost packet does not rule a path out.
pub(super) const COPIES: usize = 2;
const PROBE_BYTES: usize = 8;
const MAX_RECEIVES: usize = 4096;
pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// A UD queue pair on one port, in one partition.
pub(super) struct Prober {
    pair: QueuePair<Unreliable, ReadyToSend>,
    completions: CompletionQueue,
    domain: ProtectionDomain,
    buffer: Lent,
}

/// A datagram to send. The receiver learns only its number.
pub(super) struct Probe<'a> {
    pub(super) path: &'a Path,
    pub(super) to: Endpoint,
    pub(super) number: u32,
}

impl Prober {
    /// Opens the port and partition of `path`, ready to receive `expected` probes.
    pub(super) fn open(device: &str, path: &Path, expected: usize) -> Result<Self> {
        let device = Device::open(device)?;
        let domain = ProtectionDomain::new(&device)?;
        let options = QueueOptions {
            send_depth: COPIES,
            receive_depth: (COPIES * expected).clamp(1, MAX_RECEIVES),
            batch: 1,
            signal_every: 1,
            inline: Some(0),
            classic_posting: true,
            label: format!("a test message on {}:{}", device.name(), path.port),
            ..QueueOptions::default()
        };
        let mut completions = CompletionQueue::new(&device, COPIES + options.receive_depth)?;
        completions.watch_port(path.port);
        let pair = QueuePair::<Unreliable, _>::new(&domain, &mut completions, None, &options)?;
        let pair = pair.init(path)?.ready_to_receive()?.ready_to_send()?;
        let mut buffer = Buffer::new(GRH_LEN + 2 * PROBE_BYTES)?;
        domain.register(&mut buffer, MemoryOptions::default())?;
        let mut prober = Self { pair, completions, domain, buffer: buffer.lend() };
        prober.receive(|_| {})?;
        Ok(prober)
    }

    pub(super) fn endpoint(&self) -> Endpoint {
        self.pair.endpoint()
    }

    /// Shows `sink` the numbers of the probes that have arrived, and makes room for more.
    pub(super) fn receive(&mut self, mut sink: impl FnMut(u32)) -> Result<()> {
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            self.completions.poll(|completion| {
                has_more = true;
                completion.receipt().and_then(|receipt| receipt.immediate).map(&mut sink);
            })?;
        }
        let Some(queue) = self.pair.receives() else { return Ok(()) };
        let room = queue.room();
        queue.post(&self.buffer, Burst::of(GRH_LEN + PROBE_BYTES).times(room)).map(drop)
    }

    /// On RoCE this can block for a second, while the kernel asks for an address that nobody has.
    pub(super) fn send(&mut self, probe: &Probe, timeout: Duration) -> Result<()> {
        let address = AddressHandle::new(&self.domain, probe.path)?;
        let to = self.pair.add_destination(address, probe.to)?;
        let (payload, mut posted) = (Burst::of(PROBE_BYTES).at(GRH_LEN + PROBE_BYTES), 0);
        for _ in 0..COPIES {
            posted = self.pair.send_to(to, &self.buffer, payload, probe.number)?;
        }
        let deadline = Instant::now() + timeout;
        loop {
            self.completions.poll(|_| {})?;
            if self.pair.sends_done() == posted {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(Error::new(ErrorKind::TimedOut, "the adapter did not send a datagram"));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Sends probes that share a source address, in order, until `deadline`. Returns the first error.
pub(super) fn send_all(device: &str, probes: &[Probe], deadline: Instant) -> Option<Error> {
    let mut prober = match Prober::open(device, probes.first()?.path, 0) {
        Ok(prober) => prober,
        Err(error) => return Some(error),
    };
    let mut first_error = None;
    for (index, probe) in probes.iter().enumerate() {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() && index > 0 {
            break;
        }
        first_error = first_error.or(prober.send(probe, left.max(Duration::from_secs(1))).err());
    }
    first_error
}
