//! From the command line's settings to a transport's, and from those to its type.

pub mod select;

use crate::cli::{Device, PerHost, Site, TransportName};
use crate::control::Rank;
use crate::exit::Failure;
use crate::job::Host;
use fabbench_fabric::psm2::{Devices, Environment};
use fabbench_fabric::{Datagram, Messaging, Result, Rma, ofi, psm2, shm, tcp, verbs};
use serde::{Deserialize, Serialize};

/// Room in shared memory for the small buffers that every test has, and for rounding to pages.
const SHM_SLACK: usize = 64 << 20;

/// One rank's transport and its settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fabric {
    Rc(verbs::Config),
    Ud(verbs::Config),
    Psm2(psm2::Config),
    Ofi(ofi::Config),
    Shm(shm::Config),
    Tcp(tcp::Config),
}

/// Work that is compiled for each kind of transport.
pub trait Task: Sized {
    fn messaging<T: Messaging<Config: Clone>>(
        self,
        rank: &mut Rank,
        config: &T::Config,
    ) -> Result<()>;
    fn rma<T: Rma<Config: Clone>>(self, rank: &mut Rank, config: &T::Config) -> Result<()>;
    fn datagram<T: Datagram>(self, rank: &mut Rank, config: &T::Config) -> Result<()>;
}

impl Fabric {
    pub fn run(&self, rank: &mut Rank, task: impl Task) -> Result<()> {
        if matches!(self, Self::Psm2(_) | Self::Ofi(_)) {
            ofi::leftover_prefixes().iter().try_for_each(|prefix| rank.remove_on_exit(prefix))?;
        }
        match self {
            Self::Rc(config) => task.rma::<verbs::RcTransport>(rank, config),
            Self::Ud(config) => task.datagram::<verbs::UdTransport>(rank, config),
            Self::Psm2(config) => task.messaging::<psm2::Psm2>(rank, config),
            Self::Ofi(config) => task.messaging::<ofi::Ofi>(rank, config),
            Self::Shm(config) => task.messaging::<shm::Shm>(rank, config),
            Self::Tcp(config) => task.messaging::<tcp::Tcp>(rank, config),
        }
    }

    /// The variables that the transport's library reads when it loads.
    pub fn environment(&self, local_rank: usize, local_ranks: usize, ranks: usize) -> Environment {
        match self {
            Self::Psm2(config) => config.environment(local_rank, local_ranks),
            Self::Ofi(config) => config.environment(local_rank, local_ranks, ranks),
            Self::Rc(_) | Self::Ud(_) => verbs::Config::environment(),
            Self::Shm(_) | Self::Tcp(_) => Environment::new(),
        }
    }
}

/// What one rank of a test asks of its transport.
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

/// The settings that a job's ranks have in common, such as its key.
pub struct Common(Fabric);

impl Common {
    pub fn new(site: &Site, transport: TransportName, hosts: &[Host]) -> Result<Self, Failure> {
        let one_host = hosts.len() == 1;
        site.check_options(transport)?;
        Ok(Self(match transport {
            TransportName::Auto | TransportName::Rc => Fabric::Rc(site.verbs.config(site.batch)),
            TransportName::Ud => Fabric::Ud(site.verbs.config(site.batch)),
            TransportName::Psm2 => {
                let devices = match (one_host, site.device.is_empty()) {
                    (true, true) => Devices::SharedMemory,
                    (true, false) => Devices::Adapter,
                    (false, _) => Devices::Both,
                };
                Fabric::Psm2(psm2::Config::new(devices).map_err(Failure::incomplete)?)
            }
            TransportName::Ofi => Fabric::Ofi(ofi::Config {
                provider: site.provider.clone(),
                one_host,
                refuse_sockets: site.transport == TransportName::Auto && site.provider.is_none(),
                ..ofi::Config::new().map_err(Failure::incomplete)?
            }),
            TransportName::Shm if !one_host => {
                let (one, other) = (&hosts[0].name, &hosts[1].name);
                return Err(Failure::bad_input(format_args!(
                    "shm needs all ranks on one host, and {one} and {other} are two"
                )));
            }
            TransportName::Shm => Fabric::Shm(shm::Config::default()),
            TransportName::Tcp => {
                let config =
                    if one_host { tcp::Config::loopback() } else { tcp::Config::default() };
                Fabric::Tcp(tcp::Config { batch: site.batch.unwrap_or(config.batch), ..config })
            }
        }))
    }

    /// The settings of one rank, on the host that the user called `label`.
    pub fn fabric(
        &self,
        site: &Site,
        label: &str,
        device: Option<&Device>,
        needs: Needs,
    ) -> Fabric {
        let (name, port) =
            (device.map(|device| device.name.clone()), device.and_then(|device| device.port));
        let for_verbs = |config| {
            let gid_index = PerHost::get(&site.verbs.gid_index, label).copied();
            let in_flight = Some(needs.in_flight as usize);
            verbs::Config { device: name.clone(), port, gid_index, in_flight, ..config }
        };
        match self.0.clone() {
            Fabric::Rc(config) => Fabric::Rc(for_verbs(config)),
            Fabric::Ud(config) => Fabric::Ud(for_verbs(config)),
            Fabric::Psm2(config) => Fabric::Psm2(psm2::Config {
                unit: device.and_then(Device::hfi_unit),
                port,
                ..config
            }),
            Fabric::Ofi(config) => Fabric::Ofi(ofi::Config { domain: name, ..config }),
            Fabric::Shm(_) => Fabric::Shm(needs.shm()),
            Fabric::Tcp(config) => {
                // An ssh destination may be USER@HOST.
                let host_name = label.rsplit('@').next().map(str::to_owned);
                Fabric::Tcp(tcp::Config {
                    interface: name.or(config.interface),
                    host_name,
                    ..config
                })
            }
        }
    }
}
