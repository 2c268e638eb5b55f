//! Variables that ask a library for something that this host lacks.

use fabbench_inventory::{Kind, Stack};
use itertools::Itertools;

use super::HostChecks;
use crate::addresses::{FULL_MEMBER, gid_table, or_none, pkey_table};
use crate::{Probe, ProbeStatus};

/// What a setting needs and the host does not have, if anything.
type Missing = Option<String>;

/// libfabric's providers that need no hardware, and its layers over other providers.
const PORTABLE_PROVIDERS: &str = "tcp sockets udp shm sm2 net lnx psm3 rxm rxd mrail";

fn items(list: &str) -> impl Iterator<Item = &str> + Clone {
    list.split([',', ';']).map(str::trim).filter(|item| !item.is_empty())
}

fn number(text: &str) -> Option<u16> {
    text.strip_prefix("0x").map_or(text.parse(), |hex| u16::from_str_radix(hex, 16)).ok()
}

impl HostChecks<'_> {
    pub(super) fn environment(&mut self) {
        let variables = &self.inventory.environment;
        let before = self.checks.len();
        for (name, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
            if let Some(lack) = self.missing(name, value) {
                let remedy = format!("Unset {name}, or set it to something that this host has");
                self.fail("environment", format!("{name}={value} {lack}"), &remedy);
            }
        }
        if self.checks.len() == before && !self.no_provider() && !variables.is_empty() {
            let names = variables.keys().join(", ");
            self.pass("environment", format!("nothing that this host lacks is asked by {names}"));
        }
    }

    fn missing(&self, name: &str, value: &str) -> Missing {
        match name {
            "FI_PROVIDER" | "I_MPI_OFI_PROVIDER" => self.providers_missing(name, value),
            "FI_PROVIDER_PATH" => {
                let missing = &self.inventory.software.missing_provider_paths;
                // libfabric skips missing folders, and Intel MPI's vars.sh always adds one.
                let finds_providers = self.answer(&Probe::Discover(Stack::Libfabric)).is_some()
                    || value.split(':').any(|path| !path.is_empty() && !missing.contains(path));
                let path = missing.first().filter(|_| !finds_providers)?;
                Some(format!("names {path}, which is not a folder"))
            }
            "I_MPI_FABRICS" | "I_MPI_FABRICS_LIST" => {
                // A list is tried in turn; `shm:ofi` needs both.
                all_missing(items(value), |choice| {
                    choice.split(':').find_map(|f| self.fabric_missing(f))
                })
            }
            "UCX_TLS" if !value.starts_with('^') => self.ucx_transports_missing(value),
            "UCX_NET_DEVICES" if !value.starts_with('^') => {
                items(value).find_map(|device| self.ucx_device_missing(device))
            }
            "UCX_IB_GID_INDEX" | "FI_VERBS_GID_IDX" => self.gid_missing(number(value)?),
            "PSM2_PKEY" | "UCX_IB_PKEY" => self.pkey_missing(number(value)?),
            "PSM2_DEVICES" if value.contains("hfi") => self.hardware_missing(Kind::OmniPath),
            "PSM_DEVICES" if value.contains("ipath") => self.hardware_missing(Kind::TrueScale),
            "HFI_UNIT" => {
                let units =
                    self.inventory.devices.values().filter(|d| d.kind == Kind::OmniPath).count();
                (usize::from(number(value)?) >= units)
                    .then(|| format!("names a unit beyond this host's {units} Omni-Path adapters"))
            }
            "HFI_SYSFS_PATH" => {
                let name = value.trim_end_matches('/').strip_prefix("/sys/class/infiniband/")?;
                (!self.inventory.devices.contains_key(name)).then(|| "names no device".to_owned())
            }
            _ => None,
        }
    }

    fn hardware_missing(&self, kind: Kind) -> Missing {
        // An adapter that is present but broken has its own finding.
        (!self.inventory.has_kind(kind))
            .then(|| format!("needs {kind} hardware, and this host has no such PCI device"))
    }

    fn library_missing(&self, stack: Stack) -> Missing {
        (self.inventory.software.has(stack) == Some(false))
            .then(|| format!("needs {stack}, which is not installed: {}", stack.install_hint()))
    }

    fn rdma_missing(&self) -> Missing {
        (!self.inventory.has_hardware())
            .then(|| "needs an RDMA device, and this host has none".to_owned())
            .or_else(|| self.library_missing(Stack::Verbs))
    }

    fn provider_missing(&self, provider: &str) -> Missing {
        let provider = provider.to_lowercase();
        let is_plugin = self.inventory.software.libfabric_plugins.contains(&provider);
        match provider.trim_start_matches("ofi_") {
            "psm2" => {
                self.hardware_missing(Kind::OmniPath).or_else(|| self.library_missing(Stack::Psm2))
            }
            "opx" => self.hardware_missing(Kind::OmniPath),
            "psm" => {
                self.hardware_missing(Kind::TrueScale).or_else(|| self.library_missing(Stack::Psm))
            }
            "efa" => self.hardware_missing(Kind::Efa),
            "cxi" => self.hardware_missing(Kind::Slingshot),
            "verbs" => self.rdma_missing(),
            "mlx" | "ucx" => self.library_missing(Stack::Ucx),
            name if is_plugin || PORTABLE_PROVIDERS.split(' ').contains(&name) => None,
            _ => Some(format!("names {provider}, which is no known provider")),
        }
    }

    fn providers_missing(&self, variable: &str, value: &str) -> Missing {
        let filtered = self.result(&Probe::Discover(Stack::Libfabric)).map(|result| &result.status);
        let filtered = filtered.filter(|_| variable == "FI_PROVIDER");
        if matches!(filtered, Some(ProbeStatus::Succeeded(_))) {
            return None;
        }
        let choices = value.split(',').filter(|_| !value.starts_with('^'));
        let lack =
            all_missing(choices, |choice| items(choice).find_map(|p| self.provider_missing(p)));
        let Some(ProbeStatus::Failed(error)) = filtered else { return lack };
        let offered = self.answer(&Probe::AllProviders)?.names.join(", ");
        Some(format!(
            "{}, so libfabric finds no provider ({}); without it, libfabric offers {offered}",
            lack.as_deref().unwrap_or("excludes all that load"),
            error.message
        ))
    }

    /// Reports a libfabric that offers nothing although no setting excludes anything.
    fn no_provider(&mut self) -> bool {
        let status = self.result(&Probe::Discover(Stack::Libfabric)).map(|result| &result.status);
        let Some(ProbeStatus::Failed(error)) = status else { return false };
        self.fail(
            "provider",
            format!("libfabric loads no provider at all ({})", error.message),
            "Set FI_PROVIDER_PATH to the folder that holds its lib*-fi.so files (Intel MPI's \
             vars.sh does); FI_LOG_LEVEL=warn shows why one does not load",
        );
        true
    }

    /// Intel MPI brings its own libfabric, so `ofi` needs nothing from the host.
    fn fabric_missing(&self, fabric: &str) -> Missing {
        match &*fabric.to_lowercase() {
            "shm" | "tcp" | "ofi" => None,
            "dapl" => self.library_missing(Stack::Dapl).or_else(|| self.rdma_missing()),
            "ofa" => self.rdma_missing(),
            "tmi" => {
                self.hardware_missing(Kind::TrueScale).and(self.hardware_missing(Kind::OmniPath))
            }
            _ => Some(format!("names {fabric}, which is no Intel MPI fabric")),
        }
    }

    fn ucx_transports_missing(&self, value: &str) -> Missing {
        let is_rdma =
            |name: &str| ["rc", "ud", "dc", "ib"].iter().any(|kind| name.starts_with(kind));
        if !items(value).any(is_rdma) {
            return None;
        }
        let software = &self.inventory.software;
        let lacks_module = software.has(Stack::Ucx) == Some(true)
            && !software.ucx_modules.is_empty()
            && !software.ucx_modules.contains("ib");
        let module = "needs UCX's InfiniBand module (libuct_ib.so, in the RHEL package ucx-ib)";
        (self.rdma_missing().or_else(|| self.library_missing(Stack::Ucx)))
            .or_else(|| lacks_module.then(|| module.to_owned()))
    }

    fn ucx_device_missing(&self, device: &str) -> Missing {
        // A name without a port number is a network interface.
        let (name, port) = device.split_once(':')?;
        let port = port.parse().ok()?;
        let usable = self.inventory.usable_ports();
        let has_own_finding = usable.is_empty() && self.inventory.port(name, port).is_some();
        let mut names = usable.iter().map(|port| format!("{}:{}", port.device, port.port));
        (!has_own_finding && !names.clone().contains(device)).then(|| {
            format!("names {device}, but the active ports are: {}", or_none(names.join(", ")))
        })
    }

    fn best_port(&self) -> Option<&fabbench_inventory::Port> {
        self.usable.first().and_then(|best| self.inventory.port(&best.device, best.port))
    }

    fn gid_missing(&self, index: u16) -> Missing {
        let port = self.best_port().filter(|port| !port.gids.contains_key(&index))?;
        Some(format!("names an empty GID index; the valid ones are {}", gid_table(port)))
    }

    fn pkey_missing(&self, wanted: u16) -> Missing {
        let has_it = |key: &u16| *key == wanted | FULL_MEMBER;
        let port = self.best_port().filter(|port| !port.pkeys.values().any(has_it))?;
        Some(format!("names a partition without full membership here: {}", pkey_table(port)))
    }
}

/// What the first choice is missing, if every choice is missing something.
fn all_missing<'a>(
    choices: impl Iterator<Item = &'a str>,
    lack: impl Fn(&str) -> Missing,
) -> Missing {
    choices.map(lack).collect::<Option<Vec<_>>>()?.into_iter().next()
}
