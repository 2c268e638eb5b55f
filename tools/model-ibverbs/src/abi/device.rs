//! Listing, opening and querying devices, and their asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::{MaybeUninit, offset_of};
use std::ptr;
use std::sync::OnceLock;

use fabbench_model_spec::{Device, Link, Port};
use fabbench_sys::verbs::*;

use super::completion::MAX_COMPLETIONS;
use super::{Handle, Home, completion, costless, or_null, post, status, zero_or_minus_one};
use crate::adapter::adapter;
use crate::queues::{MAX_REQUESTS, MAX_SGE};
use crate::signal::Pipe;
use crate::transition::MAX_READS;
use crate::world::{Errno, INVALID, configured, world};

pub(super) type Context = Handle<ibv_context, Pipe>;

#[repr(C)]
struct Listed {
    c: ibv_device,
    spec: &'static Device,
}

/// The devices, and a null.
static LIST: OnceLock<Vec<Option<&'static Listed>>> = OnceLock::new();

fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|at| {
        text.as_bytes().get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as c_char)
    })
}

fn list((index, spec): (usize, &'static Device)) -> &'static Listed {
    let c = ibv_device {
        node_type: ibv_node_type::IBV_NODE_CA,
        transport_type: ibv_transport_type::IBV_TRANSPORT_IB,
        name: c_text(&spec.name),
        dev_name: c_text(&format!("uverbs{index}")),
        ibdev_path: c_text(&world().host.sysfs(spec).unwrap_or_default().to_string_lossy()),
        ..Default::default()
    };
    Box::leak(Box::new(Listed { c, spec }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(
    count: Option<&mut MaybeUninit<c_int>>,
) -> *mut Option<&'static Listed> {
    or_null(|| {
        let world = configured()
            .inspect_err(|why| eprintln!("adapter model: {why}"))
            .or(Err(Errno(libc::ENOSYS)))?;
        let devices = &world.host.devices;
        count.map(|count| count.write(devices.len() as c_int));
        let listed = LIST
            .get_or_init(|| devices.iter().enumerate().map(list).map(Some).chain([None]).collect());
        Ok(listed.as_ptr().cast_mut())
    })
}

/// There is one list, for the life of the process.
#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: *mut *mut ibv_device) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &Listed) -> *const c_char {
    device.c.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: &Listed) -> u64 {
    device.spec.guid().to_be()
}

/// Nothing is pinned, so a fork has no pages to take away.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: &'static Listed) -> *mut Context {
    or_null(|| {
        let events = Pipe::create()?;
        adapter().open(events.id, device.spec)?;
        let mut ops = ibv_context_ops {
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            post_srq_recv: Some(post::post_srq_recv),
            poll_cq: Some(completion::poll_cq),
            req_notify_cq: Some(completion::req_notify_cq),
            ..Default::default()
        };
        if world().host.costs_nothing {
            costless::install(&mut ops);
        }
        let c = ibv_context {
            device: ptr::from_ref(device).cast_mut().cast(),
            ops,
            cmd_fd: -1,
            async_fd: events.fd(),
            num_comp_vectors: 1,
            ..Default::default()
        };
        let home = Home { context: events.id, device: device.spec };
        Ok(Handle { c, id: events.id, home, extra: events }.publish(vec![]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    -unsafe { Handle::destroy(context, |_, _| ()) }.signum()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: &Context, out: &mut MaybeUninit<ibv_device_attr>) -> c_int {
    const PLENTY: c_int = 1 << 16;
    let device = context.home.device;
    let (requests, entries, reads) = (MAX_REQUESTS as c_int, MAX_SGE as c_int, MAX_READS.into());
    out.write(ibv_device_attr {
        fw_ver: c_text(&device.firmware),
        node_guid: device.guid().to_be(),
        sys_image_guid: device.guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        device_cap_flags: ibv_device_cap_flags::IBV_DEVICE_RC_RNR_NAK_GEN.0,
        max_qp: PLENTY,
        max_cq: PLENTY,
        max_mr: PLENTY,
        max_pd: PLENTY,
        max_ah: PLENTY,
        max_srq: PLENTY,
        max_qp_wr: requests,
        max_srq_wr: requests,
        max_sge: entries,
        max_sge_rd: entries,
        max_srq_sge: entries,
        max_cqe: MAX_COMPLETIONS,
        max_qp_rd_atom: reads,
        max_qp_init_rd_atom: reads,
        max_res_rd_atom: reads * PLENTY,
        atomic_cap: if device.atomics {
            ibv_atomic_cap::IBV_ATOMIC_HCA
        } else {
            ibv_atomic_cap::IBV_ATOMIC_NONE
        },
        max_pkeys: device.ports.iter().map(|port| port.pkeys.len() as u16).max().unwrap_or(0),
        phys_port_cnt: device.ports.len() as u8,
        ..Default::default()
    });
    0
}

fn port_of(context: &Context, number: u32) -> Result<&'static Port, Errno> {
    context.home.device.ports.get(number.wrapping_sub(1) as usize).ok_or(INVALID)
}

fn describe(port: &Port, device: &Device) -> ibv_port_attr {
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    const LANES_BY_BIT: [u8; 5] = [1, 4, 8, 12, 2];
    let (state, phys_state, lid) = match adapter().ports[&port.lid].link() {
        Link::Active => (ibv_port_state::IBV_PORT_ACTIVE, LINK_UP, port.lid),
        Link::NoSubnetManager => (ibv_port_state::IBV_PORT_INIT, LINK_UP, 0),
        Link::Down => (ibv_port_state::IBV_PORT_DOWN, POLLING, 0),
    };
    ibv_port_attr {
        state,
        phys_state,
        lid,
        sm_lid: lid.min(1),
        max_mtu: ibv_mtu::IBV_MTU_4096,
        active_mtu: ibv_mtu(port.mtu.clamp(256, 4096).ilog2() - 7),
        gid_tbl_len: 1,
        pkey_tbl_len: port.pkeys.len() as u16,
        max_msg_sz: device.max_message,
        max_vl_num: 1,
        active_width: LANES_BY_BIT
            .iter()
            .position(|&lanes| lanes == port.lanes)
            .map_or(0, |bit| 1 << bit),
        active_speed: port.speed as u8,
        link_layer: IBV_LINK_LAYER_INFINIBAND.0 as u8,
        flags: if port.grh_required { IBV_QPF_GRH_REQUIRED } else { 0 },
        ..Default::default()
    }
}

/// The exported function fills only the fields that the struct had when it was first released.
type OldPortAttr = [u8; offset_of!(ibv_port_attr, port_cap_flags2)];

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(
    context: &Context,
    number: u8,
    out: &mut MaybeUninit<OldPortAttr>,
) -> c_int {
    status(port_of(context, number.into()).map(|port| {
        // SAFETY: the source is the longer type, and has no padding in the part that is copied.
        out.write(unsafe { std::mem::transmute_copy(&describe(port, context.home.device)) });
    }))
}

fn gid_entry(context: &Context, port_num: u32, gid_index: u32) -> Result<ibv_gid_entry, Errno> {
    let gid = ibv_gid { raw: port_of(context, port_num)?.gid() };
    let gid_type = ibv_gid_type::IBV_GID_TYPE_IB.0;
    (gid_index == 0)
        .then_some(ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 })
        .ok_or(INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<ibv_gid>,
) -> c_int {
    zero_or_minus_one(gid_entry(context, port.into(), index).map(|entry| _ = out.write(entry.gid)))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    out: &mut MaybeUninit<ibv_gid_entry>,
    _flags: u32,
    _size: usize,
) -> c_int {
    status(gid_entry(context, port, index).map(|entry| _ = out.write(entry)))
}

/// Private to rdma-core, whose `ibv_devinfo -v` calls it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u32>,
) -> c_int {
    zero_or_minus_one(
        gid_entry(context, port.into(), index).map(|entry| _ = out.write(entry.gid_type)),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u16>,
) -> c_int {
    let pkey = port_of(context, port.into())
        .and_then(|port| port.pkeys.get(index as usize).ok_or(INVALID));
    zero_or_minus_one(pkey.map(|pkey| _ = out.write(pkey.to_be())))
}

fn is_about_port(event: ibv_event_type) -> bool {
    event == ibv_event_type::IBV_EVENT_PORT_ERR
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: &Context,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let mut next = || loop {
        let (kind, object) = context.extra.receive()?;
        let mut event = ibv_async_event { event_type: ibv_event_type(kind), ..Default::default() };
        if is_about_port(event.event_type) {
            event.element.port_num = object as c_int;
        } else if let Some(address) = adapter().hand_out_event(object) {
            // The union's pointers all start at the same place.
            event.element.qp = ptr::with_exposed_provenance_mut(address);
        } else {
            continue;
        }
        out.write(event);
        return Ok(());
    };
    zero_or_minus_one(next())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: the type says which pointer is set, and an object outlives its unacknowledged events.
    let id = unsafe {
        match event.event_type {
            kind if is_about_port(kind) => return,
            ibv_event_type::IBV_EVENT_CQ_ERR => (*event.element.cq).handle,
            ibv_event_type::IBV_EVENT_SRQ_LIMIT_REACHED => (*event.element.srq).handle,
            _ => (*event.element.qp).handle,
        }
    };
    adapter().acknowledge(id, 1);
}
