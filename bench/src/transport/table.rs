//! The table of transports, and the options that each takes.

use super::Device;
use crate::exit::{Failure, refuse_if};
use clap::ValueEnum;
use fabbench_doctor::Requirements;
use fabbench_fabric::verbs;
use fabbench_inventory::{Interface, PortFilter};
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum TransportName {
    /// The best RDMA transport that all hosts have; shm on one host; tcp if no host has RDMA
    #[default]
    Auto,
    /// Verbs, reliable connected
    Rc,
    /// Verbs, unreliable datagram
    Ud,
    /// Omni-Path's PSM2
    Psm2,
    /// libfabric
    Ofi,
    /// The site's MPI library, under its mpirun or srun
    Mpi,
    /// The site's NCCL, with a rank for each GPU; for coll
    Nccl,
    /// Shared memory
    Shm,
    /// Sockets
    Tcp,
}

#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// How it reaches an RDMA adapter, if it uses one.
    pub interface: Option<Interface>,
    /// It may lose messages, and carries at most one MTU in each.
    pub datagrams: bool,
    pub one_sided: bool,
    /// It copies between the ranks of one host, and cannot leave that host.
    pub shared_memory: bool,
    /// The kernel moves its data, on the rank's CPU.
    pub sockets: bool,
    /// A receive must be posted before its message arrives.
    pub needs_posted_receives: bool,
    /// It hands several messages over in one call.
    pub batches: bool,
    /// It can spread the messages of one burst over a page.
    pub steps_addresses: bool,
    /// Its devices have no ports, and have names that the inventory may not know.
    pub own_device_names: bool,
    /// Its library has collectives of its own, and chooses the path between any two ranks itself.
    pub own_collectives: bool,
    /// MPI's launcher must start the ranks, and they must start and end MPI together.
    pub needs_mpi: bool,
    /// Its messages may be on a GPU.
    pub gpu_memory: bool,
    /// It has nothing but its own collectives, on GPUs. It chooses its adapters, and has threads that
    /// need CPUs beside the rank's.
    pub gpu_collectives: bool,
}

impl TransportName {
    /// `auto` allows everything that a transport which it may choose can do.
    pub fn capabilities(self) -> Capabilities {
        let none = Capabilities::default();
        let verbs = Capabilities {
            interface: Some(Interface::Verbs),
            batches: true,
            steps_addresses: true,
            ..none
        };
        match self {
            Self::Auto => Capabilities { one_sided: true, gpu_memory: true, ..none },
            Self::Rc => Capabilities {
                one_sided: true,
                needs_posted_receives: true,
                gpu_memory: true,
                ..verbs
            },
            Self::Ud => Capabilities { datagrams: true, ..verbs },
            Self::Psm2 => Capabilities { interface: Some(Interface::Psm2), ..none },
            Self::Ofi => Capabilities {
                interface: Some(Interface::Ofi),
                own_device_names: true,
                gpu_memory: true,
                ..none
            },
            Self::Mpi => {
                Capabilities { one_sided: true, own_collectives: true, needs_mpi: true, ..none }
            }
            Self::Nccl => Capabilities {
                own_collectives: true,
                gpu_memory: true,
                gpu_collectives: true,
                ..none
            },
            Self::Shm => Capabilities { shared_memory: true, ..none },
            Self::Tcp => {
                Capabilities { sockets: true, batches: true, own_device_names: true, ..none }
            }
        }
    }

    pub fn uses(self, interface: Interface) -> bool {
        self.capabilities().interface == Some(interface)
    }

    /// What `doctor` must find on a host for this transport and `--device`.
    pub fn requirements(self, device: Option<&Device>) -> Requirements {
        let filter = |device: &Device| PortFilter::new(Some(&device.name), device.port).ok();
        Requirements {
            interface: self.capabilities().interface,
            devices: device.and_then(filter).unwrap_or_default(),
            ..Requirements::default()
        }
    }
}

impl fmt::Display for TransportName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// The user's options that only some transports take.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Every value of `--device`, for whichever host.
    pub devices: Vec<Device>,
    pub provider: Option<String>,
    /// Whether libfabric must not fall back to sockets, unless `provider` names them.
    pub refuse_sockets: bool,
    /// Whether `auto` takes an adapter even for ranks on one host.
    pub needs_adapter: bool,
    /// Whether `--memory` names a GPU.
    pub gpu_memory: bool,
    pub batch: Option<usize>,
    pub names_mpi_library: bool,
    /// Present if any verbs option was given.
    pub verbs: Option<verbs::Config>,
}

impl Options {
    pub fn verbs_config(&self) -> verbs::Config {
        verbs::Config { batch: self.batch, ..self.verbs.clone().unwrap_or_default() }
    }

    /// The transport that an option belongs to, which `auto` then takes, and that option.
    pub fn implied_transport(&self) -> Option<(TransportName, &'static str)> {
        let provider = self.provider.is_some().then_some((TransportName::Ofi, "--provider"));
        let mpi = self.names_mpi_library.then_some((TransportName::Mpi, "--mpi-library"));
        provider.or(mpi).or(self.verbs.is_some().then_some((TransportName::Rc, "a verbs option")))
    }

    /// Refuses an option that `transport` would ignore.
    pub fn check(&self, transport: TransportName) -> Result<(), Failure> {
        let (can, on_verbs) = (transport.capabilities(), transport.uses(Interface::Verbs));
        if on_verbs {
            let config = self.verbs_config();
            let checked = if can.datagrams { config.check_for_datagrams() } else { config.check() };
            checked.map_err(Failure::bad_input)?;
            if self.gpu_memory {
                config.check_for_gpu().map_err(Failure::bad_input)?;
            }
        }
        let names_port = self.devices.iter().any(|device| device.port.is_some());
        let names_other = self.devices.iter().any(|device| device.hfi_unit().is_none());
        let ignored = [
            (self.verbs.is_some() && !on_verbs, "a verbs option"),
            (self.gpu_memory && !can.gpu_memory, "GPU memory"),
            (self.provider.is_some() && !transport.uses(Interface::Ofi), "--provider"),
            (self.batch > Some(1) && !can.batches, "--batch above 1"),
            (!self.devices.is_empty() && (can.shared_memory || can.own_collectives), "--device"),
            (self.names_mpi_library && !can.needs_mpi, "--mpi-library"),
            (self.devices.iter().any(Device::is_list) && !on_verbs, "a list in --device"),
            (names_port && can.own_device_names, "a port in --device"),
            (names_other && transport.uses(Interface::Psm2), "a --device other than hfi1_N"),
        ];
        ignored.into_iter().try_for_each(|(given, option)| {
            let remedy = "Leave it out, or name another --transport";
            refuse_if(given, format_args!("{option} does not apply to {transport}. {remedy}"))
        })
    }
}
