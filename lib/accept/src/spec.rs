//! The spec: what was ordered, in a TOML file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

const MOST_BYTES: u64 = 1 << 20;

/// What a delivery must meet. Whatever is left out is judged as it is without a spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// The transport to test.
    #[serde(deserialize_with = "transport")]
    pub transport: Option<String>,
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
    /// The least sum of both directions of each link.
    #[serde(deserialize_with = "positive")]
    pub min_two_way_gbps: Option<f64>,
    /// The least total with all hosts sending across the middle of the host list.
    #[serde(deserialize_with = "positive")]
    pub min_bisection_gbps: Option<f64>,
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
}

impl Spec {
    /// Reads a file. The error names it, and the line.
    pub fn open(path: &Path) -> Result<Self, String> {
        let refuse = |why: &dyn std::fmt::Display| format!("--spec {}: {why}", path.display());
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(&error))?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(refuse(&"it exceeds 1 MiB, so it is no spec"));
        }
        let spec: Self = toml::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|error| refuse(&error.to_string().trim_end()))?;
        if spec == Self::default() {
            return Err(refuse(&"it demands nothing; fill it in, or leave --spec out"));
        }
        Ok(spec)
    }
}

fn transport<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    const KNOWN: &[&str] = &["rc", "psm2", "ofi", "tcp"];
    let name = String::deserialize(input)?.trim().to_ascii_lowercase();
    if KNOWN.contains(&&*name) { Ok(Some(name)) } else { Err(Error::unknown_variant(&name, KNOWN)) }
}

fn positive<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let valid = Some(f64::deserialize(input)?).filter(|value| value.is_finite() && *value > 0.0);
    valid.map(Some).ok_or_else(|| Error::custom("expected a number above zero"))
}

fn percent<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let valid = Some(f64::deserialize(input)?).filter(|value| (0.0..=100.0).contains(value));
    valid.map(Some).ok_or_else(|| Error::custom("expected a percentage from 0 to 100"))
}

fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a version in quotes, or a list of them")]
    enum Versions {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Versions::deserialize(input)? {
        Versions::One(version) => vec![version],
        Versions::Many(versions) => versions,
    })
}
