use serde::{Deserialize, Serialize};

/// Something that a test may want to know happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// What happened.
    pub kind: Kind,
    /// The host whose process made the call or posted the request.
    pub host: String,
    /// The particulars, for a person.
    pub detail: String,
}

/// The sorts of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// The program broke a rule of the hardware.
    Broke(Rule),
    /// An RC request found no receive posted. Recorded once per request.
    ReceiverNotReady,
    /// A datagram found no receive posted.
    DatagramDropped,
    /// Memory was registered. The detail is its length in bytes.
    Registered { relaxed_ordering: bool, remote_write: bool },
    /// That memory was a GPU's.
    RegisteredOnGpu { dma_buf: bool },
    /// Memory was opened to peers. The detail is its length in bytes.
    Exposed,
    /// A [`Fault`](crate::Fault) took effect.
    FaultInjected,
}

/// What a real adapter demands of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rule {
    /// A transition has every required attribute, and none that it does not allow.
    AttributeMask,
    /// Attributes and capacities are within the device's and the protocol's ranges.
    AttributeValue,
    /// States are entered in order, and requests are posted only in states that take them.
    QueuePairState,
    /// A send slot is free only once a completion at or after it has been polled.
    SendQueueFull,
    /// A receive slot is free only once its completion has been polled.
    ReceiveQueueFull,
    /// Reads and atomics stay within the device's and the responder's limits.
    OutstandingReads,
    /// Inline data fits what was granted, and goes only with sends and writes.
    Inline,
    /// The opcode suits the queue pair and the device; the scatter list is short and has no empty entry.
    WorkRequest,
    /// A completion queue has room for every completion.
    CompletionOverrun,
    /// Local memory is inside a live region of the same protection domain.
    LocalKey,
    /// A remote key names a live region of the responder's protection domain.
    RemoteKey,
    /// Remote memory is inside its region.
    RemoteBounds,
    /// The region and the queue pair both allow the operation.
    AccessRights,
    /// An atomic covers 8 aligned bytes.
    AtomicShape,
    /// A message fits its receive buffer, the port's limit and, as a datagram, the MTU.
    MessageLength,
    /// Both ends use one path MTU, which their ports can carry.
    PathMtu,
    /// Each end names the other's LID and queue pair, and where a GRH is used, its GID of the same type.
    Addressing,
    /// The responder expects the sequence number that the requester starts from.
    SequenceNumber,
    /// Nothing is sent before the responder is ready to receive.
    PeerNotReady,
    /// Both ends are in one partition, and one is a full member.
    PartitionKey,
    /// A datagram carries its receiver's queue key.
    QueueKey,
    /// Nothing is destroyed while something else still uses it.
    StillInUse,
    /// Events are acknowledged before their object is destroyed.
    UnacknowledgedEvents,
}
