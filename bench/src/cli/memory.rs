//! The value of `--memory`.

use fabbench_fabric::gpu::Api;
use std::str::FromStr;

/// Where a host's ranks keep their messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    /// Without an ordinal, the PCI tree decides.
    Gpu {
        api: Api,
        ordinal: Option<u32>,
    },
}

impl Memory {
    pub fn api(self) -> Option<Api> {
        if let Self::Gpu { api, .. } = self { Some(api) } else { None }
    }

    pub fn names_one_gpu(&self) -> bool {
        matches!(self, Self::Gpu { ordinal: Some(_), .. })
    }
}

impl FromStr for Memory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected host, cuda, or cuda:N with a GPU's number";
        let text = text.trim().to_lowercase();
        let (kind, number) = text.split_once(':').map_or((&*text, None), |(a, b)| (a, Some(b)));
        let ordinal = number.map(str::parse).transpose().or(Err(EXPECTED))?;
        match kind {
            "host" if ordinal.is_none() => Ok(Self::Host),
            "cuda" => Ok(Self::Gpu { api: Api::Cuda, ordinal }),
            "rocm" | "hip" => Err("AMD's GPUs are not supported; expected host, cuda or cuda:N"),
            _ => Err(EXPECTED),
        }
    }
}
