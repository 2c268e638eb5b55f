//! Choosing a provider, or saying why none fits.

use super::Config;
use super::info::{Library, Offer};
use super::quirks;
use crate::error::listed;
use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub(super) const WITH_CUDA: &str =
    "Use a libfabric that was built with CUDA, and put libcudart.so in LD_LIBRARY_PATH";

/// What libfabric has on this host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Providers {
    /// libfabric's major and minor version.
    pub version: String,
    /// The name and version of every provider that loaded, with or without hardware.
    pub loaded: Vec<(String, String)>,
    /// Those that offer an endpoint here and that `FI_PROVIDER` lets through, best first.
    pub usable: Vec<Usable>,
}

/// A provider on one of its domains.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usable {
    /// The core provider, then any that are layered on it: `verbs;ofi_rxm`.
    pub provider: String,
    /// The adapter or network interface.
    pub domain: String,
    /// Whether it runs on the kernel's sockets.
    pub sockets: bool,
}

/// Loads libfabric and lists its providers.
///
/// All of them probe for hardware, as they do for MPI, and some may stall. So call this in a process
/// that has a deadline. Where libfabric answers -61, `usable` is empty.
pub fn providers() -> Result<Providers> {
    let library = Library::load()?;
    summarize(library, library.probe(None, false)?)
}

fn summarize(library: Library, offers: Vec<Offer>) -> Result<Providers> {
    let mut usable = Vec::new();
    for offer in offers {
        let sockets = offer.uses_sockets();
        let entry = Usable { provider: offer.provider, domain: offer.domain, sockets };
        if !usable.contains(&entry) {
            usable.push(entry);
        }
    }
    Ok(Providers { version: library.version(), loaded: library.loaded()?, usable })
}

pub(super) fn choose(config: &Config) -> Result<Offer> {
    Ok(ranked_offers(config)?.swap_remove(0))
}

/// The interfaces that the best provider offers, best first. None unless it runs on sockets.
pub(super) fn socket_interfaces(config: &Config) -> Result<Vec<String>> {
    let offers = ranked_offers(config)?;
    let alike = offers.iter().filter(|offer| offer.provider == offers[0].provider);
    Ok(alike.filter(|offer| offer.uses_sockets()).map(|offer| offer.domain.clone()).collect())
}

/// The offers that `config` allows, best first. Never empty.
fn ranked_offers(config: &Config) -> Result<Vec<Offer>> {
    let library = Library::load()?;
    let provider = config.provider.as_deref().map(|name| name.trim().to_lowercase());
    let mut offers = library.offers(provider.as_deref(), !config.one_host)?;
    if offers.is_empty() {
        let found = summarize(library, library.offers(None, false)?)?;
        return Err(no_match(config, &found, std::env::var("FI_PROVIDER").ok()));
    }
    if config.gpu.is_some() {
        let (found, mut library) = (list(offers.iter().map(Offer::core)), library);
        library.needs_hmem = true;
        offers = library.offers(provider.as_deref(), !config.one_host)?;
        if offers.is_empty() {
            let cause = format!("libfabric cannot carry GPU memory: FI_HMEM is in none of {found}");
            return Err(Error::new(ErrorKind::Unavailable, cause).advise(WITH_CUDA));
        }
    }
    if config.refuse_sockets {
        let found = list(offers.iter().map(Offer::core));
        offers.retain(|offer| !offer.uses_sockets());
        if offers.is_empty() {
            let cause = format!("libfabric found no RDMA hardware, only sockets ({found})");
            return Err(Error::new(ErrorKind::Unavailable, cause).advise(
                "Check FI_PROVIDER, and that libfabric was built for this adapter (`fi_info -l`); \
                 to measure sockets, use `--transport ofi --provider tcp`",
            ));
        }
    }
    let domains = list(offers.iter().map(|offer| offer.domain.as_str()));
    let named = |offer: &Offer| config.domain.as_ref().is_none_or(|name| is_on(offer, name));
    // Among equals, libfabric's own order decides.
    let rank = |offer: &Offer| {
        let sockets = offer.uses_sockets();
        (sockets, sockets && (offer.domain == "lo") != config.one_host)
    };
    offers.retain(named);
    offers.sort_by_key(rank);
    Some(offers).filter(|offers| !offers.is_empty()).ok_or_else(|| {
        let name = config.domain.as_deref().unwrap_or_default();
        Error::new(ErrorKind::Unavailable, format_args!("libfabric offers no device {name:?}"))
            .advise(format_args!("Choose one of: {domains}"))
    })
}

/// Some providers add the kind of endpoint to the device's name, as in `efa_0-rdm`.
fn is_on(offer: &Offer, device: &str) -> bool {
    offer.domain.strip_prefix(device).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        || quirks::is_selected_by_variable(offer.core(), device)
}

/// `filter` is the value of `FI_PROVIDER`.
fn no_match(config: &Config, found: &Providers, filter: Option<String>) -> Error {
    let usable = || found.usable.iter().filter_map(|usable| usable.provider.split(';').next());
    let loaded = || found.loaded.iter().map(|(name, _)| name.as_str());
    let wanted = config.provider.as_deref().and_then(|name| name.trim().split(';').next());
    let is_wanted = |name: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    let shown = wanted.map_or("any provider".into(), |name| format!("provider {name:?}"));
    let (why, remedy) = match filter.filter(|filter| !filter.is_empty()) {
        _ if usable().any(is_wanted) => {
            ("it cannot reach other hosts".into(), "Choose another with --provider")
        }
        Some(filter) if wanted.is_none_or(|name| excludes(&filter, name)) => (
            format!("FI_PROVIDER={filter} excludes it"),
            "Unset FI_PROVIDER, or make it name a provider that works here",
        ),
        _ if loaded().any(is_wanted) => (
            "it found no hardware with reliable, tagged messages".into(),
            "Check that the port is up and has an IP address; FI_LOG_LEVEL=info shows the search",
        ),
        _ => (
            "it did not load, because it lacks hardware or is not in this libfabric".into(),
            "Check the name, the adapter and FI_PROVIDER_PATH, or choose another with --provider",
        ),
    };
    let cause = format!(
        "libfabric has no match (-61) for {shown}: {why}. Usable here: {}. Loaded: {}",
        list(usable()),
        list(loaded().filter(|name| !name.starts_with("ofi_")))
    );
    Error::new(ErrorKind::Unavailable, cause).advise(remedy)
}

/// `FI_PROVIDER` lists the providers to keep or, after `^`, those to drop.
fn excludes(filter: &str, provider: &str) -> bool {
    let names = filter.strip_prefix('^').unwrap_or(filter);
    names.split([',', ';']).any(|name| name.eq_ignore_ascii_case(provider))
        == filter.starts_with('^')
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    listed(BTreeSet::from_iter(names))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_for_no_match_is_told_apart() {
        let found = Providers {
            version: "1.17".into(),
            loaded: ["shm", "verbs", "tcp"].map(|name| (name.into(), "117.0".into())).into(),
            usable: vec![Usable { provider: "shm".into(), domain: "shm".into(), sockets: false }],
        };
        for (provider, filter, reason) in [
            (Some("SHM"), None, "cannot reach other hosts"),
            (Some("tcp"), Some("shm,verbs"), "FI_PROVIDER=shm,verbs excludes it"),
            (Some("tcp;ofi_rxm"), Some("^tcp"), "FI_PROVIDER=^tcp excludes it"),
            (Some("verbs"), Some("^tcp"), "found no hardware"),
            (Some("cxi"), None, "did not load"),
        ] {
            let config = Config { provider: provider.map(Into::into), ..Config::default() };
            let error = no_match(&config, &found, filter.map(Into::into)).to_string();
            assert!(error.contains(reason) && error.contains("Usable here: shm."), "{error}");
        }
    }
}
