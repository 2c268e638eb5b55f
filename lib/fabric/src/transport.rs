//! What transports can do. Benchmarks are generic over these traits, so no call is dynamic.

use crate::gpu::Gpu;
use crate::{Buffer, Burst, Error, ErrorKind, Exposed, GpuBuffer, Lent, Mailbox, Remote, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Instant;

/// Stands for a posted send or one-sided operation, and for all earlier ones on its link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sent {
    /// The link that it was posted on.
    pub link: usize,
    /// The messages posted on that link so far, this burst's included.
    pub count: u64,
}

/// Stands for a posted receive, and for all earlier ones on its link.
///
/// To wait for part of a burst, lower `count`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// The link that it was posted on.
    pub link: usize,
    /// The receives posted on that link so far, this burst's included.
    pub count: u64,
}

/// What a connected transport runs on, and what it chose.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The adapter, network interface or provider.
    pub device: Option<String>,
    /// The adapter's port.
    pub port: Option<u8>,
    /// The adapter's firmware version.
    pub firmware: Option<String>,
    /// The port's data rate in bits per second, after line encoding.
    pub line_rate: Option<u64>,
    /// The path's MTU in bytes.
    pub mtu: Option<usize>,
    /// The largest message in bytes.
    pub max_message: usize,
    /// How many messages a link's queues hold in each direction, if they have a limit.
    pub max_in_flight: Option<u64>,
    /// How many reads and atomics the adapters keep in flight on a link, if they have a limit.
    pub max_reads: Option<u64>,
    /// Every other setting that can change a figure, by name.
    pub settings: BTreeMap<String, String>,
    /// Choices that need a reason, as sentences.
    pub notes: Vec<String>,
}

impl Description {
    /// The kernel's name for [`device`](Self::device). libfabric's `efa/efa_0-rdm` gives `efa_0`.
    pub fn adapter(&self) -> Option<&str> {
        let device = self.device.as_deref()?;
        Some(match device.split_once('/') {
            Some((_, domain)) => crate::ofi::adapter_of_domain(domain),
            None => device,
        })
    }
}

/// This rank's end of a set of links.
pub trait Transport: Sized {
    /// The transport's settings. Every rank of a job passes matching ones.
    type Config;

    /// Makes one link to each rank in `peers`; a link's number is its place in that list.
    ///
    /// Each peer must list this rank in turn. A rank may be listed several times, which gives
    /// independent links, paired in order. When this returns, the peers are ready for posts.
    fn connect(config: &Self::Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self>;

    /// What the links run on.
    fn describe(&self) -> Description;

    /// Makes a buffer that can be posted.
    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = self.allocate_unregistered(len)?;
        self.register(&mut buffer)?;
        Ok(buffer)
    }

    /// Makes a buffer on the kind of pages that the transport was set up for.
    fn allocate_unregistered(&mut self, len: usize) -> Result<Buffer> {
        Buffer::new(len)
    }

    /// Makes a buffer from elsewhere fit for posting here too. Of several transports of one kind,
    /// only the last to register it can post it.
    fn register(&mut self, buffer: &mut Buffer) -> Result<()>;

    /// The GPU that the transport was set up for.
    fn gpu(&self) -> Option<&Gpu> {
        None
    }

    /// Makes a buffer on that GPU fit for posting.
    fn register_gpu(&mut self, _: &mut GpuBuffer) -> Result<()> {
        Err(no_gpu_memory())
    }

    /// Makes a buffer that can be posted: on the transport's GPU if it has one, else on the host.
    fn allocate_payload(&mut self, len: usize) -> Result<Lent> {
        let Some(gpu) = self.gpu() else { return self.allocate(len).map(Buffer::lend) };
        let mut buffer = GpuBuffer::new(gpu, len)?;
        self.register_gpu(&mut buffer).map(|()| buffer.lend())
    }

    /// Moves every link along, without blocking.
    fn progress(&mut self) -> Result<()>;

    /// Whether the posts up to `sent` are complete, so that their buffers are free. If not yet,
    /// moves every link along first.
    ///
    /// A complete send may still be on its way. A complete one-sided operation has reached the peer,
    /// but see [`Rma::complete_writes_have_arrived`].
    fn poll_sent(&mut self, sent: Sent) -> Result<bool>;

    /// Polls until `sent` is complete.
    fn wait_sent(&mut self, sent: Sent, deadline: Instant) -> Result<()> {
        poll_until(deadline, "a send", || self.poll_sent(sent))
    }
}

/// The MPI calls that make up an [exchange](Messaging::exchange). They differ in speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeCalls {
    /// `MPI_Sendrecv`, for one message each way.
    Sendrecv,
    /// The same with `MPI_Sendrecv_replace`, which sends from the place that it receives into.
    SendrecvReplace,
    /// `MPI_Send` or `MPI_Recv`, for messages that go one way.
    Blocking,
    /// `MPI_Isend`, `MPI_Recv` and a wait.
    BlockingReceive,
    /// `MPI_Irecv`, `MPI_Send` and a wait.
    BlockingSend,
    /// `MPI_Irecv`, `MPI_Isend` and a wait.
    NonBlocking,
}

impl ExchangeCalls {
    #[inline]
    pub(crate) fn sends_block(self) -> bool {
        matches!(self, Self::Blocking | Self::BlockingSend)
    }

    #[inline]
    pub(crate) fn receives_block(self) -> bool {
        matches!(self, Self::Blocking | Self::BlockingReceive)
    }
}

/// Reliable messages, matched to receives in order on each link. There are no tags.
///
/// A receive must name the exact length of its message. Posts never fail for lack of room: what
/// does not fit in a queue waits, and starts as polling frees the queue.
///
/// # Safety
/// A post must not be reported complete while anything can still read or write its bytes.
/// Collectives work on one part of a buffer while other parts are in flight, and rely on that.
pub unsafe trait Messaging: Transport {
    /// Whether it has [`exchange`](Self::exchange).
    const HAS_EXCHANGE: bool = false;

    /// Posts messages from `buffer`.
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent>;

    /// Posts receives into `buffer`. On RC, post them before the peer sends, or it must retry.
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received>;

    /// Whether the messages up to `received` have arrived. If not yet, moves every link along first.
    fn poll_received(&mut self, received: Received) -> Result<bool>;

    /// Sends a message on each link of `to`, receives one on each link of `from`, and blocks until
    /// all are complete. In each of the two buffers, message `i` lies where it does in `places`.
    ///
    /// Only a transport with [`HAS_EXCHANGE`](Self::HAS_EXCHANGE) can do this.
    fn exchange(
        &mut self,
        _calls: ExchangeCalls,
        _to: (&[usize], &Lent),
        _from: (&[usize], &Lent),
        _places: Burst,
    ) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this transport has no blocking exchange"))
    }

    /// Lets messages on `link` be shorter than their receives, if the transport can, and returns
    /// whether it can. Nothing then says how long a message was.
    fn allow_short_messages(&mut self, _link: usize) -> Result<bool> {
        Ok(false)
    }

    /// Polls until `received` is complete.
    fn wait_received(&mut self, received: Received, deadline: Instant) -> Result<()> {
        poll_until(deadline, "a receive", || self.poll_received(received))
    }
}

/// A one-sided operation.
///
/// Reads and writes use the same offsets in both buffers. Atomics are 8 bytes long, and each leaves
/// its word's former value in its own local place. They all act on the remote buffer's first word,
/// unless the burst has a cycle: then they too use the same offsets in both buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Copies to the peer, which is not told.
    Write,
    /// Copies to the peer, where each message completes a receive of length 0.
    WriteNotify,
    /// Copies from the peer.
    Read,
    /// Adds to the word.
    FetchAdd(u64),
    /// Replaces the word by `new` if it is `expected`. Both grow by one with each message of a
    /// burst, or with each whole cycle, so that a chain of swaps can succeed.
    CompareSwap {
        /// What the first message expects.
        expected: u64,
        /// What the first message stores.
        new: u64,
    },
}

/// Access to a peer's memory without its help.
pub trait Rma: Messaging {
    /// Opens a buffer to peers. It need not be registered.
    fn expose(&mut self, buffer: Buffer) -> Result<Exposed>;

    /// The same for a buffer on the transport's GPU.
    fn expose_gpu(&mut self, _: GpuBuffer) -> Result<Exposed> {
        Err(no_gpu_memory())
    }

    /// Makes a buffer that is open to peers: on the transport's GPU if it has one, else on the host.
    fn expose_payload(&mut self, len: usize) -> Result<Exposed> {
        match self.gpu() {
            Some(gpu) => GpuBuffer::new(gpu, len).and_then(|buffer| self.expose_gpu(buffer)),
            None => self.allocate_unregistered(len).and_then(|buffer| self.expose(buffer)),
        }
    }

    /// Posts one-sided operations. They are counted with the link's sends.
    fn access(
        &mut self,
        link: usize,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Sent>;

    /// Whether a write's completion proves that it has reached the peer. On iWARP it does not, and
    /// only a [notice](Access::WriteNotify) at the peer does.
    fn complete_writes_have_arrived(&self) -> bool;

    /// Whether operations may stall unless their target keeps calling [`Transport::progress`].
    fn target_must_poll(&self) -> bool {
        false
    }

    /// Like [`expose`](Self::expose), for a buffer that this rank will poll. It may be slower.
    fn expose_for_polling(&mut self, buffer: Buffer) -> Result<Exposed> {
        self.expose(buffer)
    }

    /// The longest write on `link`, to the start of such a buffer, whose last byte proves that the
    /// rest has arrived.
    fn longest_polled_write(&self, link: usize) -> usize;
}

/// A datagram that has arrived, still in the registered memory where it landed.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// The number that its sender gave it.
    pub number: u32,
    /// Its payload.
    pub payload: &'a [u8],
}

/// Numbered messages that may be lost or reordered. The transport keeps its own receives posted.
pub trait Datagram: Transport {
    /// Posts datagrams, numbered from `first` and wrapping.
    fn send_datagrams(
        &mut self,
        link: usize,
        buffer: &Lent,
        burst: Burst,
        first: u32,
    ) -> Result<Sent>;

    /// Moves every link along, and shows `sink` the datagrams that have arrived from peers.
    fn poll_datagrams(&mut self, sink: impl FnMut(Arrival<'_>)) -> Result<()>;
}

#[cold]
pub(crate) fn no_gpu_memory() -> Error {
    Error::new(ErrorKind::Unsupported, "this transport cannot carry GPU memory")
}

/// Polls until `ready`, giving up the CPU in between, since the peer may need it.
pub(crate) fn poll_until(
    deadline: Instant,
    what: &str,
    mut ready: impl FnMut() -> Result<bool>,
) -> Result<()> {
    while !ready()? {
        if Instant::now() > deadline {
            return Err(Error::new(
                ErrorKind::TimedOut,
                format_args!("{what} did not complete in time"),
            ));
        }
        std::thread::yield_now();
    }
    Ok(())
}
