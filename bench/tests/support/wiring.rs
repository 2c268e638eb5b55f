//! Hosts of the adapter model that are cabled in a given way.

use fabbench_model::{Fabric, Host, Speed};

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

/// Their fabric, and the arguments that make fabbench run on them.
pub fn join(hosts: Vec<Host>) -> (Fabric, [String; 4]) {
    let mut fabric = Fabric::new();
    let names = Vec::from_iter(hosts.into_iter().map(|host| fabric.add(host).host.name));
    let arguments = ["--hosts".into(), names.join(","), "--ssh".into(), fabric.ssh()];
    (fabric, arguments)
}

pub fn wired(networks: &[&str]) -> (Fabric, [String; 4]) {
    join(hosts(networks))
}
