//! Looks up host names, with the deadline that the system's resolver lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

/// An unknown name has no addresses.
pub(super) fn look_up(name: &str) -> Vec<IpAddr> {
    (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}

/// What `look_up` says of each name, for those that it reaches within `wait`.
///
/// A late look-up cannot be stopped. Its thread ends when it returns.
pub(super) fn resolve(
    names: &BTreeSet<&str>,
    wait: Duration,
    look_up: fn(&str) -> Vec<IpAddr>,
) -> BTreeMap<String, Vec<IpAddr>> {
    let (deadline, (answer, answers)) = (Instant::now() + wait, channel());
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    if names.is_empty() {
        return BTreeMap::new();
    }
    // Without a thread no answer comes, as with a resolver that is late.
    let _ = std::thread::Builder::new().spawn(move || {
        names.iter().try_for_each(|name| answer.send((name.clone(), look_up(name))))
    });
    let next = || answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[test]
    fn a_silent_resolver_is_not_waited_for() {
        let names = BTreeSet::from(["127.0.0.1"]);
        let prompt = resolve(&names, Duration::from_secs(60), look_up);
        assert_eq!(prompt["127.0.0.1"], [Ipv4Addr::LOCALHOST]);
        let silent = |_: &str| {
            std::thread::sleep(Duration::from_secs(60));
            Vec::new()
        };
        assert!(resolve(&names, Duration::from_millis(10), silent).is_empty());
    }
}
