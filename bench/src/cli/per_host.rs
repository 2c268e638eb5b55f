//! Settings that may differ from host to host.

use crate::exit::Failure;
use fabbench_launch::Placement;
use fabbench_results::text;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

const HIGHEST_CPU: usize = rustix::thread::CpuSet::MAX_CPU - 1;

/// One use of a flag: `VALUE` for all hosts, or `a=VALUE,b=VALUE`. Values may hold commas.
#[derive(Clone, Debug, PartialEq)]
pub struct PerHost<T>(Vec<(Option<String>, T)>);

impl<T> PerHost<T> {
    /// The host's own value, or else the one for all hosts. The last given wins.
    pub fn get<'a>(uses: &'a [Self], host: &str) -> Option<&'a T> {
        let entries = || uses.iter().flat_map(|one| &one.0).rev();
        let own = entries()
            .find(|(name, _)| name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(host)));
        own.or_else(|| entries().find(|(name, _)| name.is_none())).map(|(_, value)| value)
    }

    pub fn values(uses: &[Self]) -> impl Iterator<Item = &T> {
        uses.iter().flat_map(|one| &one.0).map(|(_, value)| value)
    }

    /// Refuses a value for a host that is not in the job, if its hosts are known yet.
    pub fn check(uses: &[Self], flag: &str, placement: &Placement) -> Result<(), Failure> {
        if placement.is_joined() {
            return Ok(());
        }
        Self::check_among(uses, flag, &Vec::from_iter(placement.hosts()))
    }

    pub fn check_among(uses: &[Self], flag: &str, hosts: &[&str]) -> Result<(), Failure> {
        let mut names = uses.iter().flat_map(|one| &one.0).filter_map(|(name, _)| name.as_ref());
        match names.find(|name| !hosts.iter().any(|host| host.eq_ignore_ascii_case(name))) {
            Some(name) => Err(Failure::bad_input(format_args!(
                "{flag} names the host {name}, which is not in this job. Its hosts are {}",
                text::some_of(BTreeSet::from_iter(hosts), 4)
            ))),
            None => Ok(()),
        }
    }
}

impl<T: FromStr<Err: Display>> FromStr for PerHost<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut entries: Vec<(Option<String>, String)> = Vec::new();
        for item in text.split(',').map(str::trim) {
            match (item.split_once('='), entries.last_mut()) {
                (Some((host, value)), _) => entries.push((Some(host.to_owned()), value.to_owned())),
                (None, Some((_, value))) => *value = format!("{value},{item}"),
                (None, None) => entries.push((None, item.to_owned())),
            }
        }
        let parse = |(host, value): (_, String)| {
            Ok((host, value.parse().map_err(|error: T::Err| error.to_string())?))
        };
        entries.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

/// CPUs in the order that ranks take them. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpus(pub Vec<usize>);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut cpus = Vec::new();
        for item in list.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.parse::<usize>(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last && last <= HIGHEST_CPU => {
                    cpus.extend(first..=last)
                }
                _ => return Err(format!("expected CPUs from 0 to {HIGHEST_CPU}, such as 2,4-7")),
            }
        }
        Ok(Self(cpus))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Device;

    #[test]
    fn a_hosts_own_value_beats_the_general_one() {
        let uses: Vec<PerHost<Cpus>> =
            ["a=3,1-2,B=6", "0"].iter().map(|text| text.parse().unwrap()).collect();
        let cpus = |host| PerHost::get(&uses, host).unwrap().0.clone();
        assert_eq!([cpus("a"), cpus("b"), cpus("c")], [vec![3, 1, 2], vec![6], vec![0]]);
    }

    #[test]
    fn bad_values_are_refused() {
        for bad in ["", "3-1", "1024", "a=", "x"] {
            assert!(bad.parse::<PerHost<Cpus>>().is_err(), "{bad}");
        }
        for bad in ["", "mlx5_0:0", "mlx5_0:x", "mlx5_0,", "mlx5_[0-"] {
            assert!(bad.parse::<PerHost<Device>>().is_err(), "{bad}");
        }
    }
}
