//! Adapters: finding, opening and querying them.

use super::handle::{Handle, readable, status, unsupported};
use super::path::mtu_bytes;
use super::port::{PARTITION, line_rate};
use super::provider::Provider;
use super::{Event, Gid, Network, Port, PortState, pcie};
use crate::error::listed;
use crate::{Error, ErrorKind, Result, interface};
use fabbench_sys::verbs::*;
use libc::c_char;
use std::ffi::CStr;
use std::mem::offset_of;
use std::net::Ipv6Addr;
use std::rc::Rc;
use std::time::Duration;

/// An open adapter. Clones share it, and everything made from it keeps it open.
#[derive(Clone)]
pub struct Device(Rc<Context>);

struct Context {
    verbs: &'static Verbs,
    handle: Handle<ibv_context>,
    name: String,
    sysfs: String,
    transport: ibv_transport_type,
    attributes: ibv_device_attr,
}

/// An entry of the provider's extended table, if the table reaches that far back and has it.
macro_rules! extended_verb {
    ($device:expr, $verb:ident) => {
        $device.extended(std::mem::offset_of!(verbs_context, $verb)).and_then(|table| {
            // SAFETY: `extended` has checked that the provider's table includes this entry.
            unsafe { (*table).$verb }
        })
    };
}
pub(super) use extended_verb;

/// Every port of every InfiniBand, RoCE or iWARP adapter that can be opened. It takes milliseconds
/// and locks no memory.
///
/// [`Port::choose`] says which one a transport would take.
pub fn ports() -> Result<Vec<Port>> {
    let (mut ports, mut first_error) = (Vec::new(), None);
    for name in Device::names()? {
        match Device::open(&name).and_then(|device| device.ports()) {
            Ok(more) => ports.extend(more),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.filter(|_| ports.is_empty()).map_or(Ok(ports), Err)
}

/// Shows `visit` the library's devices with their names. They are valid until it returns.
fn with_devices<R>(
    visit: impl FnOnce(&'static Verbs, Vec<(String, *mut ibv_device)>) -> Result<R>,
) -> Result<R> {
    let verbs = Verbs::load().map_err(|error| {
        Error::new(ErrorKind::Unavailable, format_args!("cannot load libibverbs: {error}"))
            .advise("Install rdma-core (libibverbs1 and ibverbs-providers on Debian)")
    })?;
    let mut count = 0;
    // SAFETY: the count is written through a valid pointer.
    let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        let error = std::io::Error::last_os_error();
        return Err(Error::os(ErrorKind::Unavailable, "ibv_get_device_list", error)
            .advise("Load the kernel's ib_uverbs module and the adapter's driver"));
    }
    // SAFETY: the list has `count` devices, each with a name, and is freed after its last use.
    unsafe {
        let devices = (0..count.max(0) as usize).map(|index| *list.add(index));
        let result = visit(verbs, devices.map(|device| (text(&(*device).name), device)).collect());
        (verbs.ibv_free_device_list)(list);
        result
    }
}

/// EFA and usNIC are listed too, and would pass for InfiniBand or RoCE by their link layers.
fn network(device: &str, transport: ibv_transport_type, link_layer: u8) -> Result<Network> {
    let ethernet = u32::from(link_layer) == IBV_LINK_LAYER_ETHERNET.0;
    match transport {
        ibv_transport_type::IBV_TRANSPORT_IWARP => Ok(Network::Iwarp),
        ibv_transport_type::IBV_TRANSPORT_IB if ethernet => Ok(Network::Roce),
        ibv_transport_type::IBV_TRANSPORT_IB => Ok(Network::InfiniBand),
        _ => Err(unsupported(format_args!("{device} is not InfiniBand, RoCE or iWARP"))
            .advise("Reach it through libfabric, with `--transport ofi`")),
    }
}

pub(super) fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|byte| byte.to_ne_bytes()[0]).chain([0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

impl Device {
    /// The names of this host's adapters.
    pub fn names() -> Result<Vec<String>> {
        with_devices(|_, devices| Ok(devices.into_iter().map(|(name, _)| name).collect()))
    }

    /// Opens the adapter of that name.
    pub fn open(name: &str) -> Result<Self> {
        with_devices(|verbs, devices| {
            let Some(&(_, device)) = devices.iter().find(|(known, _)| known == name) else {
                let known = listed(devices.iter().map(|(name, _)| name));
                return Err(Error::new(ErrorKind::Unavailable, format_args!("no device {name}"))
                    .advise(format_args!("Choose one of: {known}")));
            };
            let failed = |verb: &str, error| {
                Error::os(ErrorKind::Unavailable, format_args!("{verb} on {name}"), error)
                    .advise("Check that this user may read and write /dev/infiniband/uverbs*")
            };
            let mut attributes = ibv_device_attr::default();
            // SAFETY: the device is from the live list, and the context is new.
            unsafe {
                let handle =
                    Handle::new((verbs.ibv_open_device)(device), verbs.ibv_close_device, ())
                        .map_err(|error| failed("ibv_open_device", error))?;
                status((verbs.ibv_query_device)(handle.raw(), &mut attributes))
                    .map_err(|error| failed("ibv_query_device", error))?;
                let transport = (*device).transport_type;
                let (name, sysfs) = (name.to_owned(), text(&(*device).ibdev_path));
                Ok(Self(Rc::new(Context { verbs, handle, name, sysfs, transport, attributes })))
            }
        })
    }

    /// The adapter's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The firmware's version, if it has one.
    pub fn firmware(&self) -> Option<String> {
        Some(text(&self.0.attributes.fw_ver)).filter(|version| !version.is_empty())
    }

    /// The adapter's limits and capabilities.
    pub fn attributes(&self) -> &ibv_device_attr {
        &self.0.attributes
    }

    /// All its ports.
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.0.attributes.phys_port_cnt).map(|number| self.port(number)).collect()
    }

    /// The port of that number, from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        let (port, speed) = self.query_port(number)?;
        let network = network(self.name(), self.0.transport, port.link_layer)?;
        let state = match port.state {
            ibv_port_state::IBV_PORT_ACTIVE | ibv_port_state::IBV_PORT_ACTIVE_DEFER => {
                PortState::Active
            }
            ibv_port_state::IBV_PORT_INIT | ibv_port_state::IBV_PORT_ARMED => PortState::Unmanaged,
            _ if port.phys_state == 3 => PortState::Disabled,
            _ => PortState::Down,
        };
        let software = self.provider().is_software();
        let of_interface = (network != Network::InfiniBand)
            .then(|| interface::line_rate_of_port(self.0.sysfs.as_ref(), number));
        let rate = of_interface.flatten().or(line_rate(network, port.active_width, speed));
        let gid_slots = (0..=u8::MAX).take(port.gid_tbl_len.max(0) as usize);
        Ok(Port {
            device: self.0.name.clone(),
            number,
            network,
            state,
            software,
            line_rate: rate.filter(|_| !software),
            mtu: mtu_bytes(port.active_mtu),
            max_message: port.max_msg_sz.min(1 << 31) as usize,
            lid: port.lid,
            needs_grh: port.flags & IBV_QPF_GRH_REQUIRED != 0,
            gids: gid_slots.filter_map(|index| self.gid(number, index)).collect(),
            pkeys: (0..port.pkey_tbl_len).filter_map(|index| self.pkey(number, index)).collect(),
        })
    }

    /// A port's attributes and its speed code.
    fn query_port(&self, number: u8) -> Result<(ibv_port_attr, u32)> {
        /// Newer releases append a speed that does not fit in a byte.
        #[repr(C)]
        #[derive(Default)]
        struct Extended(ibv_port_attr, u32);
        let mut port = Extended::default();
        let out = (&raw mut port).cast();
        let query = extended_verb!(self, query_port);
        // SAFETY: the context is open, and `port` is as large as either call writes.
        status(unsafe {
            match query {
                Some(query) => query(self.raw(), number, out, size_of::<Extended>()),
                None => (self.verbs().ibv_query_port)(self.raw(), number, out),
            }
        })
        .map_err(|error| {
            let action = format_args!("ibv_query_port on {}:{number}", self.name());
            Error::os(ErrorKind::Unavailable, action, error)
        })?;
        Ok((port.0, port.1.max(port.0.active_speed.into())))
    }

    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut entry = ibv_gid_entry::default();
        let size = size_of::<ibv_gid_entry>();
        // SAFETY: the context is open, and `entry` has the size given.
        let code = self.verbs()._ibv_query_gid_ex.map(|query| unsafe {
            query(self.raw(), port.into(), index.into(), &mut entry, 0, size)
        });
        let roce_v2 = match code {
            Some(0) => entry.gid_type == ibv_gid_type::IBV_GID_TYPE_ROCE_V2.0,
            Some(libc::ENODATA) => return None,
            _ => {
                let query = self.verbs().ibv_query_gid;
                // SAFETY: the context is open, and the GID is written through a valid pointer.
                status(unsafe { query(self.raw(), port, index.into(), &mut entry.gid) }).ok()?;
                let file = format!("{}/ports/{port}/gid_attrs/types/{index}", self.0.sysfs);
                std::fs::read_to_string(file).is_ok_and(|kind| kind.trim() == "RoCE v2")
            }
        };
        // SAFETY: any 16 bytes are a GID.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        // An unused slot may hold the subnet prefix alone. In slot 0 that means a missing GUID.
        let unused = address.is_unspecified() || (index > 0 && address.to_bits() as u64 == 0);
        (!unused).then_some(Gid { index, address, roce_v2 })
    }

    fn pkey(&self, port: u8, index: u16) -> Option<(u16, u16)> {
        let mut pkey = 0;
        // SAFETY: the context is open, and the key is written through a valid pointer.
        status(unsafe { (self.verbs().ibv_query_pkey)(self.raw(), port, index.into(), &mut pkey) })
            .ok()?;
        Some((index, u16::from_be(pkey))).filter(|(_, pkey)| pkey & PARTITION != 0)
    }

    /// Which operations can use on-demand paging, for RC and for UD.
    pub(super) fn paging_capabilities(&self) -> (u32, u32) {
        let Some(query) = extended_verb!(self, query_device_ex) else { return (0, 0) };
        let mut attributes = ibv_device_attr_ex::default();
        let size = size_of::<ibv_device_attr_ex>();
        // SAFETY: the context is open, and `attributes` has the size given.
        let code = unsafe { query(self.raw(), std::ptr::null(), &mut attributes, size) };
        let ibv_odp_caps { general_caps, per_transport_caps: each } = attributes.odp_caps;
        let supported = general_caps & u64::from(ibv_odp_general_caps::IBV_ODP_SUPPORT.0) != 0;
        if code == 0 && supported { (each.rc_odp_caps, each.ud_odp_caps) } else { (0, 0) }
    }

    /// The next asynchronous event, if one is waiting. Polling a completion queue takes them too.
    pub fn next_event(&self) -> Option<Event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open. The event is acknowledged at once, so no destruction waits.
        unsafe {
            if !readable((*self.raw()).async_fd, Duration::ZERO) {
                return None;
            }
            status((self.verbs().ibv_get_async_event)(self.raw(), &mut event)).ok()?;
            let seen = Event::new(event.event_type, event.element.port_num);
            (self.verbs().ibv_ack_async_event)(&mut event);
            Some(seen)
        }
    }

    pub(super) fn provider(&self) -> Provider {
        Provider::of_vendor(self.0.attributes.vendor_id)
    }

    /// Whether its library copies small received payloads with the CPU, with no way to turn that off.
    pub(super) fn always_scatters(&self) -> bool {
        self.0.attributes.vendor_id == super::provider::HNS
    }

    /// Whether relaxed ordering can be asked for, and does no harm on this host.
    pub(super) fn suits_relaxed_ordering(&self) -> bool {
        self.verbs().ibv_reg_mr_iova2.is_some()
            && !pcie::is_slow_with_relaxed_ordering(self.0.sysfs.as_ref())
    }

    pub(super) fn has_atomics(&self) -> bool {
        self.0.attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.0.transport == ibv_transport_type::IBV_TRANSPORT_IWARP
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn verbs(&self) -> &'static Verbs {
        self.0.verbs
    }

    pub(super) fn raw(&self) -> *mut ibv_context {
        self.0.handle.raw()
    }

    /// One of the provider's functions for posting and polling.
    pub(super) fn operation<F>(
        &self,
        name: &str,
        pick: impl FnOnce(ibv_context_ops) -> Option<F>,
    ) -> Result<F> {
        // SAFETY: the context is open, and its table never changes.
        pick(unsafe { (*self.raw()).ops })
            .ok_or_else(|| unsupported(format_args!("{} lacks {name}", self.name())))
    }

    /// The table that precedes an extended context, if it reaches back to `offset`.
    pub(super) fn extended(&self, offset: usize) -> Option<*const verbs_context> {
        let table = self.raw().wrapping_byte_sub(offset_of!(verbs_context, context));
        let table = table.cast::<verbs_context>().cast_const();
        // SAFETY: the context is open, and an extended one is always preceded by its table's size.
        unsafe {
            ((*self.raw()).abi_compat as usize == VERBS_ABI_IS_EXTENDED
                && (*table).sz >= size_of::<verbs_context>() - offset)
                .then_some(table)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efa_is_not_taken_for_infiniband() {
        let on = |transport| network("efa_0", transport, 0);
        assert_eq!(on(ibv_transport_type::IBV_TRANSPORT_IB).unwrap(), Network::InfiniBand);
        let refusal = on(ibv_transport_type::IBV_TRANSPORT_UNSPECIFIED).unwrap_err();
        assert!(refusal.to_string().contains("--transport ofi"), "{refusal}");
    }
}
