//! The kinds and states of a [`QueuePair`](super::QueuePair).

use fabbench_sys::verbs::ibv_qp_type;

/// Connected to one peer, with delivery in order (RC).
pub enum Reliable {}
/// Datagrams to and from any peer, which may be lost (UD).
pub enum Unreliable {}

/// Just made.
pub enum Reset {}
/// Bound to a port. Receives can be posted.
pub enum Init {}
/// Messages arrive.
pub enum ReadyToReceive {}
/// Sends can be posted.
pub enum ReadyToSend {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Reliable {}
    impl Sealed for super::Unreliable {}
}

/// [`Reliable`] or [`Unreliable`].
pub trait Kind: sealed::Sealed {
    /// The library's name for it.
    const TYPE: ibv_qp_type;
}

impl Kind for Reliable {
    const TYPE: ibv_qp_type = ibv_qp_type::IBV_QPT_RC;
}

impl Kind for Unreliable {
    const TYPE: ibv_qp_type = ibv_qp_type::IBV_QPT_UD;
}

/// The states in which receives can be posted.
pub trait Receiving {}
impl Receiving for Init {}
impl Receiving for ReadyToReceive {}
impl Receiving for ReadyToSend {}
