//! The value of `--device`.

use fabbench_inventory::PortFilter;
use std::str::FromStr;

/// An adapter or network interface, and perhaps one of its ports; or a list of ports to choose from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// One name, or the text of a [`PortFilter`].
    pub name: String,
    pub port: Option<u8>,
}

impl Device {
    /// The N of Omni-Path's `hfi1_N`.
    pub fn hfi_unit(&self) -> Option<u8> {
        self.name.strip_prefix("hfi1_")?.parse().ok()
    }

    /// Whether it is a list, a pattern or an exclusion.
    pub fn is_list(&self) -> bool {
        self.name.parse().is_ok_and(|filter: PortFilter| filter.single().is_none())
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let filter: PortFilter = text.parse()?;
        let (name, port) = filter.single().unwrap_or((text, None));
        Ok(Self { name: name.to_owned(), port })
    }
}
