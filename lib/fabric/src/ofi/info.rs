//! Asking libfabric what it offers.

use crate::foreign::text;
use crate::psm2::{hardware_fault, has_device_node};
use crate::{Error, ErrorKind, Result};
use fabbench_sys::ofi::{self as sys, *};
use std::ffi::{CString, c_int};
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};

/// The first release whose structures have all the fields of ours.
const OLDEST: u32 = 1 << 16 | 9;
/// The interface that is asked for, where the library has it. Below 1.18, EFA's provider leaves
/// device RDMA off on its first two generations. The structures of 1.18 are those of 1.17.
const NEWEST: u32 = 1 << 16 | 18;

/// The loaded library.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub(super) calls: &'static sys::Ofi,
    version: u32,
    /// Whether offers must take a device's memory.
    pub(super) needs_hmem: bool,
}

/// A list of `fi_info`, freed on drop.
struct Infos(Library, *mut fi_info);

/// One way to open a reliable endpoint with ordered, tagged messages.
pub(super) struct Offer {
    info: Infos,
    /// The core provider, then any that are layered on it: `verbs;ofi_rxm`.
    pub(super) provider: String,
    pub(super) fabric: String,
    pub(super) domain: String,
}

pub(super) fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

impl Library {
    pub(super) fn load() -> Result<Self> {
        let calls = sys::Ofi::load().map_err(|error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot load libfabric: {error}"))
                .advise("Install libfabric1 (Debian, Ubuntu) or libfabric (RHEL, Rocky)")
        })?;
        // SAFETY: the call has no preconditions.
        let this = Self { calls, version: unsafe { (calls.fi_version)() }, needs_hmem: false };
        if this.version < OLDEST {
            let cause = format!("libfabric {} is too old", this.version());
            return Err(Error::new(ErrorKind::Unsupported, cause)
                .advise(format_args!("Install {} or later", dotted(OLDEST))));
        }
        Ok(this)
    }

    pub(super) fn version(self) -> String {
        dotted(self.version)
    }

    /// The version of the interface that providers are asked for.
    pub(super) fn api_version(self) -> u32 {
        self.version.min(NEWEST)
    }

    /// The name and version of every provider that loaded. No hardware is probed.
    pub(super) fn loaded(self) -> Result<Vec<(String, String)>> {
        let infos = self.query(FI_PROV_ATTR_ONLY, null())?;
        // SAFETY: in this mode the fabric's attributes are filled in.
        let name = |info: &fi_info| unsafe {
            (text((*info.fabric_attr).prov_name), dotted((*info.fabric_attr).prov_version))
        };
        Ok(infos.iter().map(name).collect())
    }

    /// What `provider`, or else any provider, offers, best first. `remote` asks to reach other hosts.
    pub(super) fn offers(self, provider: Option<&str>, remote: bool) -> Result<Vec<Offer>> {
        let root = Path::new("/");
        let name = match provider {
            _ if has_device_node(root) => provider,
            // Old releases of libpsm2 wait 15 s for the adapter when this provider is probed.
            None => Some("^psm2"),
            Some(name) if name.eq_ignore_ascii_case("psm2") => {
                return hardware_fault(root).map_or(Ok(Vec::new()), Err);
            }
            name => name,
        };
        self.probe(name, remote)
    }

    /// The same, without guarding against a wait.
    pub(super) fn probe(self, provider: Option<&str>, remote: bool) -> Result<Vec<Offer>> {
        let hints = self.hints(provider, remote)?;
        self.query(0, hints.1)?.iter().map(|info| self.offer(info)).collect()
    }

    fn hints(self, provider: Option<&str>, remote: bool) -> Result<Infos> {
        let provider = provider.map(CString::new).transpose();
        let provider = provider.map_err(|error| Error::new(ErrorKind::InvalidInput, error))?;
        let hints = self.copy(null())?;
        // SAFETY: a copy of nothing is zeroed and has all its attribute structures. The name comes
        // from `malloc`, as `fi_freeinfo` expects.
        unsafe {
            let info = &mut *hints.1;
            // Remote alone would turn off a provider's own shared memory between neighbours.
            info.caps =
                u64::from(FI_TAGGED) | if remote { FI_LOCAL_COMM | FI_REMOTE_COMM } else { 0 };
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).type_ = fi_ep_type::FI_EP_RDM;
            (*info.tx_attr).msg_order = FI_ORDER_SAS.into();
            (*info.rx_attr).msg_order = FI_ORDER_SAS.into();
            let domain = &mut *info.domain_attr;
            domain.threading = fi_threading::FI_THREAD_DOMAIN;
            // Ranks poll without pause, so a progress thread could only compete with them.
            domain.data_progress = fi_progress::FI_PROGRESS_MANUAL;
            domain.resource_mgmt = fi_resource_mgmt::FI_RM_ENABLED;
            domain.mr_mode =
                (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
                    as c_int;
            if self.needs_hmem {
                info.caps |= FI_HMEM;
                domain.mr_mode |= FI_MR_HMEM as c_int;
            }
            (*info.fabric_attr).prov_name =
                provider.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
        }
        Ok(hints)
    }

    /// No match gives an empty list.
    fn query(self, flags: u64, hints: *const fi_info) -> Result<Infos> {
        let (mut first, version) = (null_mut(), self.api_version());
        // SAFETY: callers pass null or live hints.
        match unsafe { (self.calls.fi_getinfo)(version, null(), null(), flags, hints, &mut first) }
        {
            code if code == -libc::ENODATA => Ok(Infos(self, null_mut())),
            code => self.check("fi_getinfo", code).map(|()| Infos(self, first)),
        }
    }

    fn copy(self, info: *const fi_info) -> Result<Infos> {
        // SAFETY: callers pass null or a live entry.
        let copy = NonNull::new(unsafe { (self.calls.fi_dupinfo)(info) });
        let copy = copy.ok_or_else(|| self.failure("fi_dupinfo", libc::ENOMEM))?;
        Ok(Infos(self, copy.as_ptr()))
    }

    fn offer(self, info: &fi_info) -> Result<Offer> {
        // SAFETY: a match has all its attribute structures, whose names are C strings.
        let [provider, fabric, domain] = unsafe {
            let fabric = &*info.fabric_attr;
            [fabric.prov_name, fabric.name, (*info.domain_attr).name].map(|name| text(name))
        };
        Ok(Offer { info: self.copy(info)?, provider, fabric, domain })
    }

    pub(super) fn check(self, call: &str, code: c_int) -> Result<()> {
        if code < 0 { Err(self.failure(call, -code)) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn failure(self, call: &str, errno: c_int) -> Error {
        // SAFETY: the library has a static text for any number.
        let message = unsafe { text((self.calls.fi_strerror)(errno)) };
        let (kind, remedy) = super::explain::meaning(errno);
        Error::new(kind, format_args!("{call} failed with error -{errno}: {message}"))
            .with_errno(errno)
            .advise(remedy)
    }
}

impl Infos {
    fn iter(&self) -> impl Iterator<Item = &fi_info> {
        // SAFETY: the list is this value's own, and ends in null.
        std::iter::successors(unsafe { self.1.as_ref() }, |info| unsafe { info.next.as_ref() })
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        // SAFETY: the list is this value's own, and may be empty.
        unsafe { (self.0.calls.fi_freeinfo)(self.1) };
    }
}

/// The parts of an offer that decide how it must be used.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub(super) inject_size: usize,
    pub(super) max_message: usize,
    pub(super) queue_size: usize,
    pub(super) mr_mode: u32,
    pub(super) mode: u64,
    pub(super) progress: fi_progress,
    pub(super) av_type: fi_av_type,
    pub(super) address_format: u32,
    pub(super) provider_version: u32,
}

impl Offer {
    pub(super) fn library(&self) -> Library {
        self.info.0
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.info.1
    }

    /// The provider that talks to the hardware.
    pub(super) fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub(super) fn uses_sockets(&self) -> bool {
        // psm3 can run on either, and tells by its fabric's name.
        ["tcp", "udp", "sockets", "net"].contains(&self.core())
            || ["TCP-", "UDP-"].iter().any(|protocol| self.fabric.starts_with(protocol))
    }

    pub(super) fn rules(&self) -> Rules {
        // SAFETY: a match has all its attribute structures.
        unsafe {
            let info = &*self.raw();
            let (sends, domain) = (&*info.tx_attr, &*info.domain_attr);
            Rules {
                inject_size: sends.inject_size,
                max_message: (*info.ep_attr).max_msg_size.min(isize::MAX as usize),
                queue_size: sends.size.min((*info.rx_attr).size),
                mr_mode: domain.mr_mode as u32,
                mode: info.mode,
                progress: domain.data_progress,
                av_type: domain.av_type,
                address_format: info.addr_format,
                provider_version: (*info.fabric_attr).prov_version,
            }
        }
    }

    /// The adapter's firmware and its link's MTU, where the provider tells.
    pub(super) fn adapter(&self) -> (Option<String>, Option<usize>) {
        // SAFETY: each of these pointers is null or belongs to the entry.
        unsafe {
            let Some(nic) = (*self.raw()).nic.as_ref() else { return (None, None) };
            let firmware = nic.device_attr.as_ref().map(|device| text(device.firmware));
            let mtu = nic.link_attr.as_ref().map(|link| link.mtu);
            (firmware.filter(|text| !text.is_empty()), mtu.filter(|&mtu| mtu > 0))
        }
    }

    /// The link's bits per second, where the provider tells. A figure too low for any adapter is
    /// in another unit.
    pub(super) fn line_rate(&self) -> Option<u64> {
        // SAFETY: each of these pointers is null or belongs to the entry.
        let link = unsafe { (*self.raw()).nic.as_ref()?.link_attr.as_ref()? };
        Some(link.speed as u64).filter(|&bits| bits >= 1_000_000_000 && !self.uses_sockets())
    }
}
