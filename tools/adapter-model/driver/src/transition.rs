//! The rules of `ibv_modify_qp`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fabbench_model_spec::{Device, Fault, GidType, Kind, LinkLayer, Port, Rule, Stage};
use fabbench_sys::verbs::*;

use crate::endpoint::{Attachment, Endpoint, MAX_GIDS, gid_address};
use crate::process::{Errno, INVALID, broke, record, require};

pub const MAX_READS: u8 = 16;
const MAX_24_BITS: u32 = 0xff_ffff;

macro_rules! mask {
    ($($name:ident)|*) => { 0 $(| ibv_qp_attr_mask::$name.0)* };
}

/// The attributes that a transition requires, and the further ones that it allows. Alternate paths
/// and the drained state are left out, since the device offers neither.
fn masks(datagram: bool, from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    use ibv_qp_state as State;
    let rights = if datagram { mask!(IBV_QP_QKEY) } else { mask!(IBV_QP_ACCESS_FLAGS) };
    let connected = |bits| if datagram { 0 } else { bits };
    let init = mask!(IBV_QP_PKEY_INDEX | IBV_QP_PORT) | rights;
    let path = mask!(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN);
    let responder = mask!(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    let requester =
        mask!(IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
    let running = mask!(IBV_QP_CUR_STATE) | rights | connected(mask!(IBV_QP_MIN_RNR_TIMER));
    Some(match (from, to) {
        (State::IBV_QPS_RESET, State::IBV_QPS_INIT) => (init, 0),
        (State::IBV_QPS_INIT, State::IBV_QPS_INIT) => (0, init),
        (State::IBV_QPS_INIT, State::IBV_QPS_RTR) => {
            (connected(path | responder), mask!(IBV_QP_PKEY_INDEX) | rights)
        }
        (State::IBV_QPS_RTR, State::IBV_QPS_RTS) => {
            (mask!(IBV_QP_SQ_PSN) | connected(requester), running)
        }
        (State::IBV_QPS_RTS, State::IBV_QPS_RTS) => (0, running),
        (State::IBV_QPS_RESET, State::IBV_QPS_ERR) => return None,
        (_, State::IBV_QPS_RESET | State::IBV_QPS_ERR) => (0, 0),
        _ => return None,
    })
}

/// The endpoint as it would be after the call.
pub fn apply(
    device: &Device,
    old: &Endpoint,
    given: &ibv_qp_attr,
    mask: u32,
) -> Result<Endpoint, Errno> {
    let mut new = Endpoint { attr: merge(old.attr, given, mask), ..*old };
    let (from, to) = (old.attr.qp_state, new.attr.qp_state);
    let step = format!("state {} to {}", from.0, to.0);
    let (required, optional) = masks(old.datagram, from, to)
        .ok_or_else(|| broke(Rule::QueuePairState, INVALID, format!("no step from {step}")))?;
    let (missing, extra) = (required & !mask, mask & !(required | optional | mask!(IBV_QP_STATE)));
    require!(
        missing | extra == 0,
        AttributeMask,
        INVALID,
        "{step}: missing bits {missing:#x}, extra bits {extra:#x}"
    );
    let stage = match to {
        ibv_qp_state::IBV_QPS_INIT => Stage::Init,
        ibv_qp_state::IBV_QPS_RTR => Stage::ReadyToReceive,
        ibv_qp_state::IBV_QPS_RTS => Stage::ReadyToSend,
        ibv_qp_state::IBV_QPS_ERR => return Ok(new),
        _ => {
            return Ok(Endpoint {
                attr: ibv_qp_attr { cap: old.attr.cap, ..Default::default() },
                ..new
            });
        }
    };
    let port = port_of(device, new.attr.port_num)?;
    new.port = attach(port, new.attr.pkey_index)?;
    check_ranges(&new.attr)?;
    if mask & mask!(IBV_QP_AV) != 0 {
        check_path(device, &new)?;
    }
    if port.faults.contains(&Fault::RefuseTransition(stage)) {
        record(Kind::FaultInjected, format_args!("refused {step}"));
        return Err(INVALID);
    }
    Ok(new)
}

fn merge(mut attr: ibv_qp_attr, given: &ibv_qp_attr, mask: u32) -> ibv_qp_attr {
    macro_rules! copy {
        ($($bit:ident $field:ident,)*) => { $(if mask & mask!($bit) != 0 { attr.$field = given.$field; })* };
    }
    copy! {
        IBV_QP_STATE qp_state,
        IBV_QP_ACCESS_FLAGS qp_access_flags,
        IBV_QP_PKEY_INDEX pkey_index,
        IBV_QP_PORT port_num,
        IBV_QP_QKEY qkey,
        IBV_QP_AV ah_attr,
        IBV_QP_PATH_MTU path_mtu,
        IBV_QP_TIMEOUT timeout,
        IBV_QP_RETRY_CNT retry_cnt,
        IBV_QP_RNR_RETRY rnr_retry,
        IBV_QP_RQ_PSN rq_psn,
        IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic,
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER min_rnr_timer,
        IBV_QP_DEST_QPN dest_qp_num,
    }
    if attr.rq_psn.max(attr.sq_psn) > MAX_24_BITS {
        // The kernel warns, and keeps the low bits.
        broke(Rule::AttributeValue, (), "a PSN has more than 24 bits");
        attr.rq_psn &= MAX_24_BITS;
        attr.sq_psn &= MAX_24_BITS;
    }
    attr
}

fn port_of(device: &Device, number: u8) -> Result<&Port, Errno> {
    device.port(number).ok_or_else(|| {
        broke(Rule::AttributeValue, INVALID, format!("{} has no port {number}", device.name))
    })
}

fn attach(port: &Port, pkey_index: u16) -> Result<Attachment, Errno> {
    let pkey = port.pkeys.get(usize::from(pkey_index));
    let &pkey = pkey.ok_or_else(|| {
        broke(Rule::AttributeValue, INVALID, format!("no pkey slot {pkey_index}"))
    })?;
    let mut filled =
        (0..=u8::MAX).zip(&port.gids).filter_map(|(index, gid)| Some((index, (*gid)?)));
    let gids = [(); MAX_GIDS].map(|()| filled.next());
    assert!(filled.next().is_none(), "a port of the model has at most {MAX_GIDS} GIDs");
    Ok(Attachment {
        id: port.id,
        network: BuildHasherDefault::<DefaultHasher>::new().hash_one(&port.network),
        ethernet: port.link_layer == LinkLayer::Ethernet,
        lid: port.lid,
        gids,
        pkey,
        mtu: port.mtu.into(),
        grh_required: port.needs_grh(),
    })
}

fn check_ranges(attr: &ibv_qp_attr) -> Result<(), Errno> {
    let reads = attr.max_rd_atomic.max(attr.max_dest_rd_atomic);
    require!(
        reads <= MAX_READS,
        OutstandingReads,
        INVALID,
        "{reads} outstanding reads; the device has {MAX_READS}"
    );
    let limits = [
        ("timeout", attr.timeout.into(), 31),
        ("min_rnr_timer", attr.min_rnr_timer.into(), 31),
        ("retry_cnt", attr.retry_cnt.into(), 7),
        ("rnr_retry", attr.rnr_retry.into(), 7),
        ("dest_qp_num", attr.dest_qp_num, MAX_24_BITS),
        ("qkey", attr.qkey, u32::MAX >> 1),
    ];
    for (name, value, most) in limits {
        require!(value <= most, AttributeValue, INVALID, "{name} is {value}, above {most}");
    }
    Ok(())
}

fn check_path(device: &Device, endpoint: &Endpoint) -> Result<(), Errno> {
    let attr = &endpoint.attr;
    require!(
        (1..=5).contains(&attr.path_mtu.0),
        AttributeValue,
        INVALID,
        "path_mtu {} is no MTU code",
        attr.path_mtu.0
    );
    check_address(device, &attr.ah_attr)?;
    require!(
        attr.ah_attr.port_num == attr.port_num,
        AttributeValue,
        INVALID,
        "ah_attr names another port"
    );
    if endpoint.path_mtu() > endpoint.port.mtu {
        // Accepted, as on hardware, where it shows only when a packet is too long for the link.
        broke(
            Rule::PathMtu,
            (),
            format_args!("path MTU {} on a port of MTU {}", endpoint.path_mtu(), endpoint.port.mtu),
        );
    }
    Ok(())
}

/// The rules for an address, in a queue pair or a handle.
pub fn check_address(device: &Device, address: &ibv_ah_attr) -> Result<(), Errno> {
    let port = port_of(device, address.port_num)?;
    let global = address.is_global != 0;
    require!(global || !port.needs_grh(), Addressing, INVALID, "the port requires a GRH");
    if global {
        let (index, destination) = (address.grh.sgid_index, gid_address(&address.grh.dgid));
        let source = port.gids.get(usize::from(index)).copied().flatten();
        let source = source.ok_or_else(|| {
            broke(Rule::AttributeValue, INVALID, format!("no GID in slot {index}"))
        })?;
        let [from_ipv4, to_ipv4] =
            [source.address, destination].map(|gid| gid.to_ipv4_mapped().is_some());
        let routable = from_ipv4 == to_ipv4 || source.kind == GidType::Infiniband;
        require!(routable, Addressing, INVALID, "{} cannot send to {destination}", source.address);
    }
    require!(address.sl < 16, AttributeValue, INVALID, "service level {} is above 15", address.sl);
    Ok(())
}
