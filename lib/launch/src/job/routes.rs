//! Works out where each agent listens for mail, and where it sends mail.
//!
//! A host is reached at the address that its connection to the launcher uses, so mail stays on the
//! network that carries the other control messages.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::Identity;
use crate::mail::{MailRoute, RankList};
use crate::wire::Hello;

/// Up to this many ranks, the launcher forwards the mail, and no agent opens a port.
const SMALL_JOB_RANKS: usize = 16;

/// What one agent is told.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AgentRoutes {
    pub listen_at: Option<SocketAddr>,
    /// Whether it gets [`Routes::between_hosts`] before its own.
    pub is_relay: bool,
    pub own: Vec<MailRoute>,
}

#[derive(Debug, Default)]
pub struct Routes {
    /// The same for every relay, so it is encoded once.
    pub between_hosts: Vec<MailRoute>,
    /// By each agent's lowest rank.
    pub agents: BTreeMap<usize, AgentRoutes>,
}

impl Routes {
    /// `agents` has each agent's ranks, which are not empty. `launcher_ip` is how other hosts reach
    /// the launcher's.
    pub fn new(agents: &[(&Hello, &[usize])], launcher_ip: Option<IpAddr>) -> Self {
        let size = agents.iter().map(|(_, ranks)| ranks.len()).sum();
        let route = |ranks: &[usize], address| MailRoute {
            agent: ranks[0],
            address,
            ranks: ranks.iter().copied().collect(),
        };
        if size <= SMALL_JOB_RANKS || agents.len() == 1 {
            let relay = || AgentRoutes { is_relay: true, ..AgentRoutes::default() };
            return Self {
                between_hosts: agents.iter().map(|(_, ranks)| route(ranks, None)).collect(),
                agents: agents.iter().map(|(_, ranks)| (ranks[0], relay())).collect(),
            };
        }
        let mut hosts = HashMap::<&Identity, Vec<_>>::new();
        agents.iter().for_each(|agent| hosts.entry(&agent.0.identity).or_default().push(agent));
        let (mut routes, here) = (Self::default(), Identity::here());
        // Containers with different names may still share one loopback interface.
        let networks = hosts.keys().map(|host| (&host.boot_id, &host.network_namespace));
        let only_loopback = HashSet::<_>::from_iter(networks).len() == 1;
        for (identity, on_host) in hosts {
            let ((relay, relay_ranks), others) = (on_host[0], &on_host[1..]);
            let ip = if *identity == here { launcher_ip } else { relay.own_ip };
            let ip = ip.filter(|ip| !only_loopback && !ip.is_loopback());
            let address = |hello: &Hello, ip: Option<IpAddr>| {
                Some(SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), hello.mail_port?))
            };
            let listen_at = address(relay, ip);
            let all = Vec::from_iter(on_host.iter().flat_map(|(_, ranks)| *ranks).copied());
            routes
                .between_hosts
                .push(route(&all, listen_at.filter(|_| only_loopback || ip.is_some())));
            let own = others.iter().map(|(hello, ranks)| route(ranks, address(hello, None)));
            let told = AgentRoutes { listen_at, is_relay: true, own: own.collect() };
            routes.agents.insert(relay_ranks[0], told);
            let to_relay = MailRoute {
                agent: relay_ranks[0],
                address: listen_at,
                ranks: RankList::below(size),
            };
            for (hello, ranks) in others {
                let (listen_at, own) = (address(hello, None), vec![to_relay.clone()]);
                routes.agents.insert(ranks[0], AgentRoutes { listen_at, is_relay: false, own });
            }
        }
        routes
    }
}

/// The first address of this host that an agent on another host has seen. Through a jump host or
/// address translation, agents see an address that is not this host's.
pub fn launcher_ip<'a>(agents: impl Iterator<Item = &'a Hello>) -> Option<IpAddr> {
    let mut seen = agents.filter_map(|hello| hello.launcher_ip).filter(|ip| !ip.is_loopback());
    let interfaces = if_addrs::get_if_addrs().ok()?;
    seen.find(|ip| interfaces.iter().any(|interface| interface.ip() == *ip))
}
