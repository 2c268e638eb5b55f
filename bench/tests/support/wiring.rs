//! Hosts of the adapter model that are cabled in a given way.

use fabbench_model::{Fabric, Gid, GidType, Host, Speed, UNROUTED};
use std::net::Ipv4Addr;

/// Hosts `a`, `b` and so on, each given by the networks of its ports. Those in capitals are slow.
pub fn hosts(networks: &[&str]) -> Vec<Host> {
    let host = |(name, networks): (char, &&str)| {
        let mut host = Host::new(&name.to_string()).rails(networks.split(' ').count());
        for (port, network) in host.ports_mut().zip(networks.split(' ')) {
            port.network = network.into();
            port.speed =
                if network.starts_with(char::is_uppercase) { Speed::Edr } else { Speed::Hdr };
        }
        host
    };
    ('a'..).zip(networks).map(host).collect()
}

/// Only the slow first port shares a subnet with its peers. Of the fast port's addresses, the first
/// leads nowhere, and the second is routed. Their indexes differ by host.
pub fn routed_roce(count: usize) -> Vec<Host> {
    let gid = |ip| Gid { address: Ipv4Addr::from(ip).to_ipv6_mapped(), kind: GidType::RoceV2 };
    let address = |(mut host, number): (Host, u8)| {
        let [a, b, c] = UNROUTED;
        let lists = [&[[192, 168, 0, number]][..], &[[a, b, c, number], [10, 100, number, 1]]];
        for (port, list) in host.ports_mut().zip(lists) {
            port.gids = vec![None; number.into()];
            port.gids.extend(list.iter().copied().map(gid).map(Some));
        }
        host.roce()
    };
    hosts(&vec!["Management x"; count]).into_iter().zip(1..).map(address).collect()
}

/// The hosts' fabric, and the arguments that make fabbench run on them.
pub fn join(hosts: Vec<Host>) -> (Fabric, [String; 4]) {
    let mut fabric = Fabric::new();
    let names = Vec::from_iter(hosts.into_iter().map(|host| fabric.add(host).host.name));
    let arguments = ["--hosts".into(), names.join(","), "--ssh".into(), fabric.ssh()];
    (fabric, arguments)
}

pub fn wired(networks: &[&str]) -> (Fabric, [String; 4]) {
    join(hosts(networks))
}
