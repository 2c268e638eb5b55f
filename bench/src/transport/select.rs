//! What `--transport auto` means on these hosts.

use super::{Options, TransportName};
use crate::exit::Failure;
use fabbench_inventory::{Interface, Readiness};
use fabbench_results::text;

/// The most hosts that a message names.
const SHOWN: usize = 8;

/// A transport, and the sentence that says why.
#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    pub transport: TransportName,
    pub reason: String,
}

/// Chooses for hosts given by name. It never measures a fallback in place of broken hardware.
pub fn choose(
    hosts: &[(&str, Readiness)],
    one_sided: bool,
    options: &Options,
) -> Result<Choice, Failure> {
    let chosen = |transport, why: &str| {
        Ok(Choice { transport, reason: format!("chose {transport} because {why}") })
    };
    let for_operation = one_sided.then_some((TransportName::Rc, "a one-sided operation"));
    if let Some((transport, option)) = for_operation.or(options.implied_transport()) {
        return chosen(transport, &format!("{option} needs it"));
    }
    if hosts.len() == 1 && !options.needs_adapter {
        return chosen(TransportName::Shm, "all ranks share a host");
    }
    let (mut without, mut offers) = (Vec::new(), Vec::new());
    for (host, readiness) in hosts {
        match readiness {
            Readiness::NoHardware => without.push(*host),
            Readiness::Usable(ports) => offers.push((*host, ports)),
            Readiness::Unusable(fault) => {
                return Err(refusal(format!(
                    "{host} has RDMA hardware that cannot be used: {fault}"
                )));
            }
        }
    }
    let Some((first, ports)) = offers.first() else {
        return chosen(TransportName::Tcp, "no host has RDMA hardware");
    };
    if !without.is_empty() {
        return Err(refusal(format!(
            "{first} has RDMA hardware, but none was found on {}.",
            text::some_of(without, SHOWN)
        )));
    }
    let on_all = |interface: &&Interface| {
        offers.iter().all(|(_, ports)| ports.iter().any(|port| port.interfaces.contains(interface)))
    };
    match ports.iter().flat_map(|port| &port.interfaces).find(on_all) {
        Some(Interface::Verbs) => chosen(TransportName::Rc, "every host has an active verbs port"),
        Some(Interface::Psm2) => {
            chosen(TransportName::Psm2, "every host has an active Omni-Path port")
        }
        Some(Interface::Ofi) => {
            chosen(TransportName::Ofi, "the hosts' adapters work best through libfabric")
        }
        None => {
            let devices =
                offers.iter().map(|(host, ports)| format!("{host} has {}", ports[0].device));
            Err(refusal(format!(
                "the hosts have no RDMA transport in common: {}.",
                text::some_of(devices, SHOWN)
            )))
        }
    }
}

fn refusal(cause: String) -> Failure {
    Failure::incomplete(format_args!(
        "{cause}\n`fabbench doctor` on these hosts shows the details. To measure sockets instead, pass --transport tcp"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_inventory::{Kind, UsablePort};

    fn with(interfaces: &[Interface]) -> Readiness {
        let (device, interfaces) = ("dev0".to_owned(), interfaces.to_vec());
        Readiness::Usable(vec![UsablePort {
            device,
            port: 1,
            kind: Kind::OmniPath,
            software: false,
            gbps: None,
            interfaces,
        }])
    }

    fn between(a: Readiness, b: Readiness) -> Result<TransportName, String> {
        choose(&[("a", a), ("b", b)], false, &Options::default())
            .map(|choice| choice.transport)
            .map_err(|failure| failure.message)
    }

    #[test]
    fn the_best_transport_that_all_hosts_have_wins() {
        use Interface::{Ofi, Psm2, Verbs};
        assert_eq!(between(with(&[Psm2, Verbs]), with(&[Psm2, Verbs])), Ok(TransportName::Psm2));
        assert_eq!(between(with(&[Psm2, Verbs]), with(&[Verbs])), Ok(TransportName::Rc));
        assert_eq!(between(with(&[Ofi]), with(&[Ofi])), Ok(TransportName::Ofi));
        assert_eq!(between(Readiness::NoHardware, Readiness::NoHardware), Ok(TransportName::Tcp));
        assert_eq!(
            choose(&[("a", with(&[Verbs]))], false, &Options::default()).unwrap().transport,
            TransportName::Shm
        );
    }

    #[test]
    fn hosts_that_differ_are_an_error_and_not_a_fallback() {
        assert!(
            between(with(&[Interface::Verbs]), Readiness::NoHardware)
                .unwrap_err()
                .contains("none was found on b")
        );
        assert!(
            between(with(&[Interface::Verbs]), with(&[Interface::Ofi]))
                .unwrap_err()
                .contains("in common")
        );
    }
}
