//! What an endpoint of either library offers.

use crate::gpu::Gpu;
use crate::{Buffer, Burst, Description, GpuBuffer, Lent, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

/// A connection, which has meaning only on the endpoint that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer(pub(crate) usize);

/// Bytes to send, or room to receive into.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Where the bytes lie. The endpoint holds it until the post completes.
    pub buffer: &'a Lent,
    /// Where in the buffer they start.
    pub offset: usize,
    /// How many there are.
    pub len: usize,
    /// A send meets the oldest receive with the same tag.
    pub tag: u32,
    /// Comes back from [`MatchedQueue::poll`].
    pub id: u64,
}

impl Message<'_> {
    /// The first of `len` bytes that lie within the buffer, and in host memory.
    #[inline]
    pub(crate) fn address(&self) -> Result<*mut u8> {
        self.address_within(self.buffer.host_len())
    }

    /// The same for a library that can reach `capacity` bytes of the buffer.
    #[inline]
    pub(crate) fn address_within(&self, capacity: usize) -> Result<*mut u8> {
        Burst::of(self.len).at(self.offset).check(capacity)?;
        Ok(self.buffer.address().wrapping_add(self.offset))
    }
}

/// What became of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// The library has copied the bytes, and will report nothing more.
    Complete,
    /// [`MatchedQueue::poll`] will report it.
    Pending,
    /// There is no room. Poll, then post it again.
    Refused,
}

/// An endpoint whose library matches sends to receives by tag.
///
/// # Safety
/// A post must not be reported complete while the library can still use its bytes.
pub unsafe trait MatchedQueue: Sized {
    /// The endpoint's settings.
    type Config;
    /// What a peer needs in order to connect.
    type Address: Serialize + DeserializeOwned + Clone;

    /// Settings to use in place of `config`, if the ranks must try their networks to choose one.
    fn discover(
        _config: &Self::Config,
        _mailbox: &mut dyn crate::Mailbox,
        _peers: &[usize],
    ) -> Result<Option<Self::Config>> {
        Ok(None)
    }

    /// Opens an endpoint with room for at least `links` sends and as many receives.
    fn open(config: &Self::Config, links: usize, timeout: Duration) -> Result<Self>;

    /// This endpoint's address.
    fn address(&self) -> Self::Address;

    /// Connects to distinct endpoints, each of which must be connecting or polling meanwhile.
    fn connect(&mut self, addresses: &[Self::Address], timeout: Duration) -> Result<Vec<Peer>>;

    /// Removes the endpoint's file from `/dev/shm`, so that no way of dying can leave it there.
    /// Only peers that have already exchanged a message with this endpoint can still reach it.
    fn remove_shm_file(&mut self);

    /// What the endpoint runs on.
    fn describe(&self) -> Description;

    /// How many sends can be pending at once, and how many receives.
    fn capacity(&self) -> usize;

    /// Makes a buffer fit for posting.
    fn register(&mut self, buffer: &mut Buffer) -> Result<()>;

    /// The GPU that the endpoint was set up for.
    fn gpu(&self) -> Option<&Gpu> {
        None
    }

    /// Makes a buffer on that GPU fit for posting.
    fn register_gpu(&mut self, _: &mut GpuBuffer) -> Result<()> {
        Err(crate::transport::no_gpu_memory())
    }

    /// Fails if no message of `len` bytes in `buffer` could be posted.
    fn check_message(&self, buffer: &Lent, len: usize) -> Result<()>;

    /// Starts a send.
    fn send(&mut self, to: Peer, message: Message<'_>) -> Result<Posted>;

    /// Posts a receive for a message of exactly this length, from any peer.
    fn recv(&mut self, message: Message<'_>) -> Result<Posted>;

    /// Lets the library work, and returns the `id` of a post that has completed. They come in any order.
    fn poll(&mut self) -> Result<Option<u64>>;
}
