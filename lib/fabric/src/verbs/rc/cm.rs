//! Connects queue pairs through librdmacm.
//!
//! The queue pairs stay this library's own, so they are the same however they are connected. The
//! connection manager only supplies the attributes of each state. The higher rank of a link is the active side.

use super::connect::Unconnected;
use crate::mailbox::{Token, new_token};
use crate::verbs::Port;
use crate::verbs::adapter::Adapter;
use crate::verbs::adapters::Adapters;
use crate::verbs::device::text;
use crate::verbs::handle::{Handle, invalid, readable, status, unsupported};
use crate::verbs::path::mtu_bytes;
use crate::verbs::queue_pair::{RETRIES, RNR_TIMER};
use crate::verbs::send_backlog::ReadyPair;
use crate::verbs::state::Reliable;
use crate::{Error, ErrorKind, Mailbox, Result, allgather};
use fabbench_sys::rdmacm::{rdma_cm_event_type as Kind, *};
use fabbench_sys::verbs::{ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use libc::c_int;
use socket2::SockAddr;
use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::{Duration, Instant};

type Id = Handle<rdma_cm_id>;

/// How long one attempt to resolve an address or a route may take. If ARP fails once, the kernel
/// does not ask again within an attempt, so several short ones do better than a long one.
const RESOLVE_MS: c_int = 2000;

/// The connections, which end when this is dropped.
pub(super) struct Connections {
    _ids: Vec<Option<Id>>,
}

/// The private data of a request to connect: the listener's token, and the number of the queue pair that it wants.
type PrivateData = [u8; 20];

fn request_data(token: &Token, queue_pair: u32) -> PrivateData {
    let mut request_data = PrivateData::default();
    request_data[..16].copy_from_slice(token);
    request_data[16..].copy_from_slice(&queue_pair.to_le_bytes());
    request_data
}

const CHECK_PING: &str = "Check that the hosts' RDMA interfaces can ping each other";

fn failed(action: &str, error: std::io::Error) -> Error {
    Error::os(ErrorKind::Connect, action, error).advise(
        "rdma_cm needs the rdma_ucm module, and IP addresses on the RDMA interfaces that reach each other",
    )
}

fn check(action: &str, code: c_int) -> Result<()> {
    status(code).map_err(|error| failed(action, error))
}

struct Channel {
    cm: &'static RdmaCm,
    raw: *mut rdma_event_channel,
}

/// An event, copied so that it can be acknowledged at once.
struct Event {
    kind: Kind,
    status: c_int,
    id: *mut rdma_cm_id,
    request_data: Option<PrivateData>,
}

impl Channel {
    fn open() -> Result<Rc<Self>> {
        let cm = RdmaCm::load().map_err(|error| {
            Error::new(
                ErrorKind::Unavailable,
                format_args!("rdma_cm cannot load librdmacm: {error}"),
            )
            .advise("Install librdmacm")
        })?;
        // SAFETY: no preconditions.
        let raw = unsafe { (cm.rdma_create_event_channel)() };
        if raw.is_null() {
            return Err(failed("rdma_create_event_channel", std::io::Error::last_os_error()));
        }
        Ok(Rc::new(Self { cm, raw }))
    }

    /// # Safety
    /// `raw` must be a new id on this channel.
    unsafe fn own(self: &Rc<Self>, raw: *mut rdma_cm_id) -> Result<Id> {
        // SAFETY: the caller's promise.
        unsafe { Handle::new(raw, self.cm.rdma_destroy_id, Rc::clone(self)) }
            .map_err(|error| failed("rdma_create_id", error))
    }

    /// An id whose connections have that type of service.
    fn id(self: &Rc<Self>, traffic_class: Option<u8>) -> Result<Id> {
        let (cm, mut raw) = (self.cm, null_mut());
        // SAFETY: the channel is live, and the option is one byte long.
        unsafe {
            let space = rdma_port_space::RDMA_PS_TCP;
            check("rdma_create_id", (cm.rdma_create_id)(self.raw, &mut raw, null_mut(), space))?;
            let id = self.own(raw)?;
            if let Some(mut class) = traffic_class {
                let value = (&raw mut class).cast();
                let code = (cm.rdma_set_option)(raw, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1);
                check("rdma_set_option for the traffic class", code)?;
            }
            Ok(id)
        }
    }

    /// An id that is bound to `ip`, if that is an address of `port`.
    fn bind(
        self: &Rc<Self>,
        ip: IpAddr,
        port: &Port,
        traffic_class: Option<u8>,
    ) -> Result<Option<Id>> {
        let (id, address) = (self.id(traffic_class)?, SockAddr::from(SocketAddr::new(ip, 0)));
        // SAFETY: the id is live, and a device that it is bound to stays open.
        let is_on_port = unsafe {
            let raw = id.raw();
            (self.cm.rdma_bind_addr)(raw, address.as_ptr().cast_mut().cast()) == 0
                && !(*raw).verbs.is_null()
                && (*raw).port_num == port.number
                && text(&(*(*(*raw).verbs).device).name) == port.device
        };
        Ok(is_on_port.then_some(id))
    }

    /// Listens on an IP address of the adapter's port, which is found by binding to each in turn.
    fn listen(self: &Rc<Self>, adapter: &Adapter, backlog: usize) -> Result<(Id, SocketAddr)> {
        let (cm, port) = (self.cm, &adapter.port);
        for ip in addresses(adapter.paths.values().find_map(|path| Some(path.gids?.0.ip())))? {
            let Some(id) = self.bind(ip, port, adapter.config.traffic_class)? else { continue };
            // SAFETY: the id is live and bound.
            let number = unsafe {
                let backlog = backlog.try_into().unwrap_or(c_int::MAX);
                check("rdma_listen", (cm.rdma_listen)(id.raw(), backlog))?;
                u16::from_be((cm.rdma_get_src_port)(id.raw()))
            };
            return Ok((id, SocketAddr::new(ip, number)));
        }
        Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("rdma_cm finds no IP address on port {port}"),
        )
        .advise("Give its network interface (IPoIB on InfiniBand) an address"))
    }

    /// The next event, unless the deadline comes first.
    fn next(&self, deadline: Instant) -> Result<Option<Event>> {
        // SAFETY: the channel is live, and the event and its data are until acknowledged.
        unsafe {
            while !readable((*self.raw).fd, deadline.saturating_duration_since(Instant::now())) {
                if Instant::now() >= deadline {
                    return Ok(None);
                }
            }
            let mut raw = null_mut();
            check("rdma_get_cm_event", (self.cm.rdma_get_cm_event)(self.raw, &mut raw))?;
            let rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let has_data = kind == Kind::RDMA_CM_EVENT_CONNECT_REQUEST
                && usize::from(param.conn.private_data_len) >= size_of::<PrivateData>();
            let request_data =
                has_data.then(|| param.conn.private_data.cast::<PrivateData>().read());
            (self.cm.rdma_ack_cm_event)(raw);
            Ok(Some(Event { kind, status, id, request_data }))
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every id keeps its channel alive, so none is left.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw) };
    }
}

/// The routable addresses of a port. None if rdma_cm does not work, which connecting reports.
pub(in crate::verbs) fn addresses_of(port: &Port) -> Vec<IpAddr> {
    let (Ok(channel), Ok(mut all)) = (Channel::open(), addresses(None)) else { return Vec::new() };
    all.retain(|&ip| matches!(channel.bind(ip, port, None), Ok(Some(_))));
    all
}

/// This host's routable addresses: that of the negotiated GID, then IPv4 before IPv6.
fn addresses(negotiated: Option<IpAddr>) -> Result<Vec<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs().map_err(|error| failed("getifaddrs", error))?;
    let usable = interfaces.iter().filter(|one| !one.is_loopback() && !one.is_link_local());
    let mut addresses: Vec<_> = usable.map(if_addrs::Interface::ip).collect();
    addresses.sort_by_key(|&ip| (Some(ip) != negotiated, ip.is_ipv6()));
    Ok(addresses)
}

struct Session<'a> {
    adapters: &'a mut Adapters,
    channel: Rc<Channel>,
    token: Token,
    /// For each queue pair: where its peer listens, with which token, and its own id.
    listeners: Vec<(SocketAddr, Token)>,
    pairs: Vec<Unconnected>,
    ids: Vec<Option<Id>>,
    /// Where each of this rank's ports listens.
    addresses: Vec<SocketAddr>,
    /// For each queue pair, the step that it waits for. A connected one has none.
    waiting_for: Vec<Option<&'static str>>,
}

pub(super) fn connect(
    adapters: &mut Adapters,
    mailbox: &mut dyn Mailbox,
    mut pairs: Vec<Unconnected>,
) -> Result<(Vec<ReadyPair<Reliable>>, Connections)> {
    let (rank, channel, token) = (mailbox.rank(), Channel::open()?, new_token()?);
    let ranks: Vec<_> = pairs.iter().map(|one| one.rank).collect();
    if ranks.contains(&rank) {
        return Err(invalid("rdma_cm cannot connect a rank to itself"));
    }
    let listening = adapters.iter().map(|adapter| channel.listen(adapter, pairs.len()));
    let (_listening, addresses): (Vec<_>, Vec<_>) = listening.collect::<Result<_>>()?;
    adapters.first.record("address", addresses[0].ip());
    let offers = allgather(mailbox, &ranks, &(addresses.clone(), token))?;
    let mut listeners = Vec::new();
    for (one, (addresses, token)) in pairs.iter_mut().zip(offers) {
        one.pair.set_peer(&adapters.to(one.rank).paths[&one.rank], one.peer);
        listeners.push((addresses[one.far_port], token));
    }
    let deadline = Instant::now() + mailbox.patience().min(Duration::from_secs(3600));
    let waiting_for = vec![Some("its request to connect"); pairs.len()];
    let ids = pairs.iter().map(|_| None).collect();
    let mut session =
        Session { adapters, channel, token, listeners, pairs, ids, addresses, waiting_for };
    for index in (0..ranks.len()).filter(|&index| ranks[index] < rank) {
        session.resolve_address(index)?;
    }
    let mut left = ranks.len();
    while left > 0 {
        let event = session.channel.next(deadline)?.ok_or_else(|| session.timed_out())?;
        left -= usize::from(session.handle(event)?);
    }
    let pairs = session.pairs.into_iter().map(|one| one.pair.into_state()).collect();
    Ok((pairs, Connections { _ids: session.ids }))
}

impl Session<'_> {
    fn resolve_address(&mut self, index: usize) -> Result<()> {
        let adapter = self.adapters.to(self.pairs[index].rank);
        let id = self.channel.id(adapter.config.traffic_class)?;
        let own = self.addresses[adapter.domain.place].ip();
        let ends = [SocketAddr::new(own, 0), self.listeners[index].0].map(SockAddr::from);
        let [from, to] = ends.each_ref().map(|end| end.as_ptr().cast_mut().cast());
        // SAFETY: the id and both addresses are live.
        let code = unsafe { (self.channel.cm.rdma_resolve_addr)(id.raw(), from, to, RESOLVE_MS) };
        self.ids[index] = Some(id);
        self.waiting_for[index] = Some("its address to resolve");
        check(&format!("rdma_resolve_addr of {}", self.listeners[index].0.ip()), code)
    }

    fn timed_out(&self) -> Error {
        let waiting = self.waiting_for.iter().zip(&self.pairs).zip(&self.listeners);
        let mut steps = waiting.filter_map(|((step, pair), (address, _))| {
            step.map(|step| {
                format!(" to rank {} at {}: it waited for {step}", pair.rank, address.ip())
            })
        });
        let cause = format!("rdma_cm did not connect in time{}", steps.next().unwrap_or_default());
        Error::new(ErrorKind::TimedOut, cause).advise(CHECK_PING)
    }

    /// Takes a connection one step on, and says whether that completed it.
    fn handle(&mut self, event: Event) -> Result<bool> {
        if event.kind == Kind::RDMA_CM_EVENT_CONNECT_REQUEST {
            return self.accept_or_reject(&event).map(|()| false);
        }
        let (cm, id) = (self.channel.cm, event.id);
        let is_its = |own: &Option<Id>| own.as_ref().is_some_and(|own| own.raw() == id);
        let Some(index) = self.ids.iter().position(is_its) else { return Ok(false) };
        // SAFETY: the id is one of the session's, and the parameters outlive the call.
        unsafe {
            match event.kind {
                Kind::RDMA_CM_EVENT_ADDR_RESOLVED => {
                    check("rdma_resolve_route", (cm.rdma_resolve_route)(id, RESOLVE_MS))?;
                    self.waiting_for[index] = Some("a route to it");
                }
                Kind::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    self.enter(index, id, &[State::IBV_QPS_INIT])?;
                    let request_data =
                        request_data(&self.listeners[index].1, self.pairs[index].peer.number);
                    check(
                        "rdma_connect",
                        (cm.rdma_connect)(id, &mut self.parameters(index, &request_data)),
                    )?;
                    self.waiting_for[index] = Some("its reply");
                }
                Kind::RDMA_CM_EVENT_ADDR_ERROR | Kind::RDMA_CM_EVENT_ROUTE_ERROR
                    if event.status == -libc::ETIMEDOUT =>
                {
                    self.resolve_address(index)?;
                }
                Kind::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                    self.enter(index, id, &[State::IBV_QPS_RTR, State::IBV_QPS_RTS])?;
                    check("rdma_establish", cm.rdma_establish.ok_or_else(too_old)?(id))?;
                    return Ok(self.waiting_for[index].take().is_some());
                }
                Kind::RDMA_CM_EVENT_ESTABLISHED => {
                    return Ok(self.waiting_for[index].take().is_some());
                }
                kind => {
                    let name = CStr::from_ptr((cm.rdma_event_str)(kind)).to_string_lossy();
                    let (rank, address) = (self.pairs[index].rank, self.listeners[index].0);
                    let cause = format!(
                        "{name} (status {}) on the way to rank {rank} at {address}",
                        event.status
                    );
                    return Err(Error::new(ErrorKind::Connect, cause).advise(CHECK_PING));
                }
            }
        }
        Ok(false)
    }

    /// Accepts a request that has the token and names a free queue pair, and rejects any other.
    fn accept_or_reject(&mut self, event: &Event) -> Result<()> {
        let cm = self.channel.cm;
        let wanted = (0..self.pairs.len()).find(|&index| {
            let number = self.pairs[index].pair.endpoint().number;
            self.ids[index].is_none()
                && event.request_data == Some(request_data(&self.token, number))
        });
        // SAFETY: a request comes with a new id, which is the receiver's to destroy.
        unsafe {
            let id = self.channel.own(event.id)?;
            let Some(index) = wanted else {
                (cm.rdma_reject)(id.raw(), std::ptr::null(), 0);
                return Ok(());
            };
            self.ids[index] = Some(id);
            self.waiting_for[index] = Some("its confirmation");
            self.enter(
                index,
                event.id,
                &[State::IBV_QPS_INIT, State::IBV_QPS_RTR, State::IBV_QPS_RTS],
            )?;
            check("rdma_accept", (cm.rdma_accept)(event.id, &mut self.parameters(index, &[])))
        }
    }

    fn parameters(&self, index: usize, data: &[u8]) -> rdma_conn_param {
        let pair = &self.pairs[index].pair;
        rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len() as u8,
            responder_resources: pair.endpoint().reads.min(self.pairs[index].peer.reads),
            initiator_depth: pair.outstanding_reads(),
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            srq: self.adapters.first.config.shared_receive_queue.into(),
            qp_num: pair.endpoint().number,
        }
    }

    /// Moves a queue pair through `states`, with the attributes of its connection.
    ///
    /// # Safety
    /// `id` must be live.
    unsafe fn enter(&mut self, index: usize, id: *mut rdma_cm_id, states: &[State]) -> Result<()> {
        let fetch = self.channel.cm.rdma_init_qp_attr.ok_or_else(too_old)?;
        let Unconnected { pair, rank, .. } = &self.pairs[index];
        let adapter = self.adapters.to(*rank);
        for &qp_state in states {
            let (mut attributes, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
            // SAFETY: the caller's promise, and both results are written through valid pointers.
            check("rdma_init_qp_attr", unsafe { fetch(id, &mut attributes, &mut mask) })?;
            let mask = Mask(mask as u32);
            let Some(mut attributes) = attributes_for_step(attributes, mask) else { continue };
            attributes.qp_state = qp_state;
            attributes.qp_access_flags = adapter.domain.remote_access().0;
            attributes.max_dest_rd_atomic = pair.endpoint().reads;
            attributes.max_rd_atomic = pair.outstanding_reads();
            if mask & Mask::IBV_QP_PATH_MTU != Mask(0) {
                attributes.path_mtu.0 = attributes.path_mtu.0.min(adapter.paths[rank].mtu_code().0);
                let recorded = &mut adapter.description.mtu;
                *recorded = (*recorded).min(Some(mtu_bytes(attributes.path_mtu)));
            }
            pair.modify(attributes, mask, format_args!("rdma_cm's route to rank {rank}"))?;
        }
        Ok(())
    }
}

/// The connection manager's attributes for a step, unless the step is not this end's to take.
///
/// On iWARP the driver enters RTS itself once it has a socket, and refuses to before; the kernel
/// then names the port but no state. Elsewhere it offers the longest RNR wait, 655 ms.
fn attributes_for_step(offered: ibv_qp_attr, mask: Mask) -> Option<ibv_qp_attr> {
    (mask & Mask::IBV_QP_STATE != Mask(0))
        .then_some(ibv_qp_attr { min_rnr_timer: RNR_TIMER, ..offered })
}

fn too_old() -> Error {
    unsupported("rdma_cm needs librdmacm from rdma-core 23 or later")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iwarp_is_left_its_last_step_and_a_missing_receive_costs_the_usual_wait() {
        let offered = ibv_qp_attr { port_num: 1, min_rnr_timer: 0, ..Default::default() };
        assert!(attributes_for_step(offered, Mask::IBV_QP_PORT).is_none());
        let taken =
            attributes_for_step(offered, Mask::IBV_QP_STATE | Mask::IBV_QP_MIN_RNR_TIMER).unwrap();
        assert_eq!((taken.port_num, taken.min_rnr_timer), (1, RNR_TIMER));
    }
}
