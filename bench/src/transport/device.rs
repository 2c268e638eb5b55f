//! The value of `--device`.

use std::str::FromStr;

/// An adapter or network interface, and perhaps one of its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    pub port: Option<u8>,
}

impl Device {
    /// The N of Omni-Path's `hfi1_N`.
    pub fn hfi_unit(&self) -> Option<u8> {
        self.name.strip_prefix("hfi1_")?.parse().ok()
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, port) =
            text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        if name.is_empty() || name.contains(',') {
            return Err(
                "expected one device, such as mlx5_0:1, or one per host, such as a=mlx5_0,b=mlx5_1",
            );
        }
        let number = |port: &str| {
            port.parse().ok().filter(|&port| port > 0).ok_or("ports are numbered from 1 to 255")
        };
        Ok(Self { name: name.to_owned(), port: port.map(number).transpose()? })
    }
}
