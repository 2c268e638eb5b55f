//! The spec: what was ordered, in a TOML file.

use std::collections::BTreeMap;
use std::path::Path;

use fabbench_inventory::PortFilter;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Port;
use crate::input::read_text;

const MOST_MEBIBYTES: u64 = 1;

/// What a delivery must meet. Whatever is left out is judged as it is without a spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// The transport to test.
    #[serde(deserialize_with = "transport")]
    pub transport: Option<String>,
    /// The ports to test or, in a class, the ports that its terms are for.
    #[serde(deserialize_with = "devices")]
    pub devices: PortFilter,
    /// The least number of active ports on each host.
    pub ports_per_host: Option<usize>,
    /// The least nominal rate of each port.
    #[serde(deserialize_with = "positive")]
    pub rate_gbps: Option<f64>,
    /// The firmware versions that are allowed.
    #[serde(deserialize_with = "one_or_many")]
    pub firmware: Vec<String>,
    /// The least one-way bandwidth of each link.
    #[serde(deserialize_with = "positive")]
    pub min_bandwidth_gbps: Option<f64>,
    /// The least bandwidth from and into the GPU of each port.
    #[serde(deserialize_with = "positive")]
    pub min_gpu_bandwidth_gbps: Option<f64>,
    /// The least sum of both directions of each link.
    #[serde(deserialize_with = "positive")]
    pub min_two_way_gbps: Option<f64>,
    /// The least total with all hosts sending across the middle of the host list.
    #[serde(deserialize_with = "positive")]
    pub min_bisection_gbps: Option<f64>,
    /// The least bus bandwidth of NCCL's all-reduce on all GPUs, in GB/s.
    #[serde(deserialize_with = "positive")]
    pub min_nccl_bus_gb_s: Option<f64>,
    /// The size of that all-reduce.
    pub nccl_size_mib: Option<std::num::NonZeroU16>,
    /// The greatest median of half a round trip.
    #[serde(deserialize_with = "positive")]
    pub max_median_us: Option<f64>,
    /// The greatest 99th percentile of half a round trip.
    #[serde(deserialize_with = "positive")]
    pub max_p99_us: Option<f64>,
    /// Replaces the share of the expected rate that a link must reach.
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_expected: Option<f64>,
    /// Replaces the margin by which a link may trail the others.
    #[serde(deserialize_with = "percent")]
    pub max_percent_below_peers: Option<f64>,
    /// How much a port's counters may grow in an hour, by their names.
    pub max_per_hour: BTreeMap<String, u64>,
    /// Ports with terms of their own, in place of those above.
    #[serde(deserialize_with = "classes")]
    pub class: Vec<Spec>,
}

impl Spec {
    /// Reads a file. The error names it, and the line.
    pub fn open(path: &Path) -> Result<Self, String> {
        let refuse = |why: &dyn std::fmt::Display| format!("--spec {}: {why}", path.display());
        let text = read_text(path, MOST_MEBIBYTES).map_err(|error| refuse(&error))?;
        let spec: Self =
            toml::from_str(&text).map_err(|error| refuse(&error.to_string().trim_end()))?;
        if spec == Self::default() {
            return Err(refuse(&"it demands nothing; fill it in, or leave --spec out"));
        }
        if spec.nccl_size_mib.is_some() && spec.min_nccl_bus_gb_s.is_none() {
            return Err(refuse(&"nccl_size_mib does nothing without min_nccl_bus_gb_s"));
        }
        Ok(spec)
    }

    /// The first class that names a port.
    pub(crate) fn class_of(&self, device: &str, port: u8) -> Option<usize> {
        self.class.iter().position(|class| class.devices.allows(device, port))
    }

    pub(crate) fn terms_of(&self, port: &Port) -> &Self {
        self.terms(self.class_of(&port.device, port.number))
    }

    /// How a port misses these terms, and which of them it gives no means to judge.
    pub(crate) fn hold(&self, port: &Port) -> (Vec<String>, Vec<&'static str>) {
        let (mut breaches, mut unknown) = (Vec::new(), Vec::new());
        match (self.rate_gbps, port.nominal_gbps()) {
            (Some(least), Some(gbps)) if gbps < least => breaches.push(format!(
                "its rate is {}, and the spec asks for {least} Gb/s",
                port.rate_text()
            )),
            (Some(_), None) => unknown.push("the spec names a rate, but the port shows none"),
            _ => {}
        }
        if !self.firmware.is_empty() && port.firmware.is_empty() {
            unknown.push("the spec names a firmware, but the adapter shows none");
        } else if !self.firmware.is_empty() && !self.firmware.contains(&port.firmware) {
            let allowed = self.firmware.join(" or ");
            breaches.push(format!(
                "its firmware is {}, and the spec asks for {allowed}",
                port.firmware
            ));
        }
        (breaches, unknown)
    }

    /// The terms of a class, or those for the ports that are in none.
    pub(crate) fn terms(&self, class: Option<usize>) -> &Self {
        class.and_then(|class| self.class.get(class)).unwrap_or(self)
    }
}

fn devices<'de, D: Deserializer<'de>>(input: D) -> Result<PortFilter, D::Error> {
    // The filter takes everything after a ^ for an exclusion, so exclusions go last.
    let mut items = one_or_many(input)?;
    items.sort_by_key(|item| item.trim_start().starts_with('^'));
    PortFilter::try_from(items.join(",")).map_err(Error::custom)
}

fn classes<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Spec>, D::Error> {
    let classes = Vec::<Spec>::deserialize(input)?;
    for class in &classes {
        if !class.devices.names_ports() {
            return Err(Error::custom("each class needs `devices`, such as \"mlx5_[8-9]\""));
        }
        if class.transport.is_some()
            || class.min_bisection_gbps.or(class.min_nccl_bus_gb_s).is_some()
            || class.nccl_size_mib.is_some()
            || !class.class.is_empty()
        {
            return Err(Error::custom(
                "a class cannot have transport, min_bisection_gbps, NCCL's terms or classes; put them above the first [[class]]",
            ));
        }
    }
    Ok(classes)
}

fn transport<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    const KNOWN: &[&str] = &["rc", "psm2", "ofi", "tcp"];
    let Some(name) = Option::<String>::deserialize(input)? else { return Ok(None) };
    let name = name.trim().to_ascii_lowercase();
    if KNOWN.contains(&&*name) { Ok(Some(name)) } else { Err(Error::unknown_variant(&name, KNOWN)) }
}

fn positive<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match Option::<f64>::deserialize(input)? {
        Some(value) if !value.is_finite() || value <= 0.0 => {
            Err(Error::custom("expected a number above zero"))
        }
        valid => Ok(valid),
    }
}

fn percent<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match Option::<f64>::deserialize(input)? {
        Some(value) if !(0.0..=100.0).contains(&value) => {
            Err(Error::custom("expected a percentage from 0 to 100"))
        }
        valid => Ok(valid),
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such texts")]
    enum Texts {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Texts::deserialize(input)? {
        Texts::One(text) => vec![text],
        Texts::Many(texts) => texts,
    })
}
