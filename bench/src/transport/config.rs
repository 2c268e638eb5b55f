//! From the user's options to a transport's settings, and from those to its type.

use super::{Device, Options, TransportName};
use crate::exit::Failure;
use fabbench_doctor::ProbePort;
use fabbench_fabric::collective::Executor;
use fabbench_fabric::gpu::GpuId;
use fabbench_fabric::psm2::{Devices, Environment};
use fabbench_fabric::{
    Datagram, Error, ErrorKind, Messaging, Result, Rma, mpi, nccl, ofi, psm2, shm, tcp, verbs,
};
use fabbench_inventory::Interface;
use serde::{Deserialize, Serialize};

/// Room in shared memory for the small buffers that every test has, and for rounding to pages.
const SHM_SLACK: usize = 64 << 20;

/// One rank's transport and its settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Config {
    Rc(verbs::Config),
    Ud(verbs::Config),
    Psm2(psm2::Config),
    Ofi(ofi::Config),
    Mpi(mpi::Config),
    Nccl(nccl::Config),
    Shm(shm::Config),
    Tcp(tcp::Config),
}

/// Code that is compiled for each transport, by the most capable trait that the transport has.
pub trait Visitor: Sized {
    type Output;

    fn messaging<T: Messaging<Config: Clone> + 'static>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output>;

    fn rma<T: Rma<Config: Clone> + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        self.messaging::<T>(config)
    }

    /// For a library that has collectives of its own, which `E` calls.
    fn library<T: Messaging<Config: Clone> + 'static, E: Executor<T>>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output> {
        self.messaging::<T>(config)
    }

    /// For a library that was set up for one-sided operations, and that queues early messages itself.
    fn library_rma<T: Rma<Config: Clone> + 'static>(self, _: &T::Config) -> Result<Self::Output> {
        Err(Error::new(ErrorKind::Unsupported, "this test has no one-sided operations"))
    }

    /// For a library that has nothing but its collectives.
    fn collectives_only<T: Messaging + 'static, E: Executor<T>>(
        self,
        _: &T::Config,
    ) -> Result<Self::Output> {
        Err(Error::new(ErrorKind::Unsupported, "this transport has only collectives"))
    }

    fn datagram<T: Datagram + 'static>(self, _: &T::Config) -> Result<Self::Output> {
        Err(Error::new(ErrorKind::Unsupported, "this test needs a reliable transport"))
    }
}

/// What one rank of a test needs from its transport.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// All its buffers together.
    pub buffer_bytes: usize,
    /// The most messages that it has in flight on one link.
    pub in_flight: u64,
}

impl Needs {
    pub fn shm(self) -> shm::Config {
        shm::Config { capacity: self.buffer_bytes.saturating_add(SHM_SLACK) }
    }
}

impl Config {
    /// The only place that turns a transport's name into its type.
    pub fn dispatch<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        match self {
            Self::Rc(config) => visitor.rma::<verbs::RcTransport>(config),
            Self::Ud(config) => visitor.datagram::<verbs::UdTransport>(config),
            Self::Psm2(config) => visitor.messaging::<psm2::Psm2>(config),
            Self::Ofi(config) => visitor.messaging::<ofi::Ofi>(config),
            Self::Mpi(config) if config.window_bytes.is_some() => {
                visitor.library_rma::<mpi::Mpi>(config)
            }
            Self::Mpi(config) => visitor.library::<mpi::Mpi, mpi::Collectives>(config),
            Self::Nccl(config) => visitor.collectives_only::<nccl::Nccl, nccl::Collectives>(config),
            Self::Shm(config) => visitor.messaging::<shm::Shm>(config),
            Self::Tcp(config) => visitor.messaging::<tcp::Tcp>(config),
        }
    }

    /// The settings that a job's ranks have in common, such as its key.
    pub fn for_job(
        transport: TransportName,
        options: &Options,
        one_host: bool,
    ) -> Result<Self, Failure> {
        let sockets = || if one_host { tcp::Config::loopback() } else { tcp::Config::default() };
        Ok(match transport {
            TransportName::Auto | TransportName::Rc => Self::Rc(options.verbs_config()),
            TransportName::Ud => Self::Ud(options.verbs_config()),
            TransportName::Psm2 => {
                let devices = match (one_host, options.devices.is_empty()) {
                    (true, true) => Devices::SharedMemory,
                    (true, false) => Devices::Adapter,
                    (false, _) => Devices::Both,
                };
                Self::Psm2(psm2::Config::new(devices).map_err(Failure::incomplete)?)
            }
            TransportName::Ofi => Self::Ofi(ofi::Config {
                provider: options.provider.clone(),
                one_host,
                refuse_sockets: options.refuse_sockets && options.provider.is_none(),
                ..ofi::Config::new().map_err(Failure::incomplete)?
            }),
            TransportName::Mpi => Self::Mpi(mpi::Config::default()),
            TransportName::Nccl => {
                Self::Nccl(nccl::Config { control: sockets(), ..nccl::Config::default() })
            }
            TransportName::Shm => Self::Shm(shm::Config::default()),
            TransportName::Tcp => {
                let config = sockets();
                Self::Tcp(tcp::Config { batch: options.batch.unwrap_or(config.batch), ..config })
            }
        })
    }

    /// Adds the settings of one rank, on the host that the user called `host`.
    pub fn for_rank(
        &self,
        host: &str,
        device: Option<&Device>,
        gid_index: Option<u8>,
        needs: Needs,
    ) -> Self {
        let name = device.map(|device| device.name.clone());
        let port = device.and_then(|device| device.port);
        let mut own = self.clone();
        match &mut own {
            Self::Rc(config) | Self::Ud(config) => {
                (config.device, config.port, config.gid_index) = (name, port, gid_index);
                config.in_flight = Some(needs.in_flight as usize);
            }
            Self::Psm2(config) => {
                (config.unit, config.port) = (device.and_then(Device::hfi_unit), port);
            }
            Self::Ofi(config) => config.domain = name,
            Self::Mpi(config) => config.window_bytes = Some(needs.buffer_bytes),
            Self::Shm(config) => *config = needs.shm(),
            Self::Tcp(config) | Self::Nccl(nccl::Config { control: config, .. }) => {
                config.interface = name.or(config.interface.take());
                // An ssh destination may be USER@HOST.
                config.host_name = host.rsplit('@').next().map(str::to_owned);
            }
        }
        own
    }

    /// Puts the messages of one of a job's `ranks` on a GPU. The table says which transports allow that.
    pub fn on_gpu(mut self, gpu: Option<GpuId>, ranks: usize) -> Self {
        match &mut self {
            Self::Rc(config) => config.gpu = gpu,
            Self::Ofi(config) => config.gpu = gpu,
            Self::Nccl(config) => (config.gpu, config.ranks) = (gpu, ranks),
            _ => assert!(gpu.is_none(), "the job has checked the transport"),
        }
        self
    }

    /// The settings of one end of `doctor`'s transfer.
    pub fn for_probe(port: &ProbePort, job_key: [u8; 16]) -> Self {
        match port.interface {
            Interface::Verbs => Self::Rc(verbs::Config {
                device: port.all_ports.clone().or(Some(format!("{}:{}", port.device, port.port))),
                gid_index: port.gid_index,
                pkey: port.pkey,
                ..Default::default()
            }),
            Interface::Psm2 => Self::Psm2(psm2::Config {
                job_key,
                devices: Devices::Adapter,
                unit: port.unit,
                port: None,
            }),
            Interface::Ofi => Self::Ofi(ofi::Config {
                domain: Some(port.device.clone()),
                refuse_sockets: true,
                job_key: Some(job_key),
                ..Default::default()
            }),
        }
    }

    /// The same, with the calls that an MPI program would make for a test, and a window only if it
    /// is `one_sided`.
    pub fn with_mpi_calls(&self, calls: mpi::Calls, one_sided: bool) -> Self {
        let mut own = self.clone();
        if let Self::Mpi(config) = &mut own {
            config.calls = calls;
            config.window_bytes.take_if(|_| !one_sided);
        }
        own
    }

    pub fn verbs_mut(&mut self) -> Option<&mut verbs::Config> {
        match self {
            Self::Rc(config) | Self::Ud(config) => Some(config),
            _ => None,
        }
    }

    /// Whether each rank takes one of an Omni-Path adapter's hardware contexts.
    pub fn takes_hfi_context(&self) -> bool {
        matches!(self, Self::Psm2(config) if config.devices != Devices::SharedMemory)
    }

    /// The variables that the transport's library reads when it loads.
    pub fn environment(&self, local_rank: usize, local_ranks: usize, ranks: usize) -> Environment {
        match self {
            Self::Psm2(config) => config.environment(local_rank, local_ranks),
            Self::Ofi(config) => config.environment(local_rank, local_ranks, ranks),
            Self::Rc(_) | Self::Ud(_) => verbs::Config::environment(),
            _ => Environment::new(),
        }
    }

    /// The starts of the paths that its library leaves behind if this process is killed.
    pub fn leftover_prefixes(&self) -> Vec<String> {
        match self {
            Self::Psm2(_) | Self::Ofi(_) => ofi::leftover_prefixes(),
            _ => Vec::new(),
        }
    }
}
