//! The kernel's software RDMA drivers.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

/// The driver of the guests' RDMA device, which is named after it: `rxe0` or `siw0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    /// Soft-RoCE.
    #[default]
    Rxe,
    /// Soft-iWARP. It is built for Linux 6.1 only.
    Siw,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        })
    }
}

impl FromStr for Driver {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Rxe, Self::Siw].into_iter().find(|driver| driver.to_string() == text);
        known.context("the lab's drivers are rxe and siw")
    }
}
