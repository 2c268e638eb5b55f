//! The payload rate that a port and its PCIe link allow.

use fabbench_inventory::{Kind, PcieLink, Rate};

/// The share of the expected rate that one direction must reach, in percent.
pub const LEAST_PERCENT: f64 = 90.0;
/// The share of a nominal rate that is taken for payload where the packets' headers are not known.
pub const UNKNOWN_FRAMING: f64 = 0.9;

/// Payload in Gb/s, one way, after line coding and each packet's headers.
///
/// `None` where the framing is not public, or the protocol and not the wire sets the limit.
pub fn wire_gbps(kind: Kind, rate: &Rate, mtu: u32) -> Option<f64> {
    let overhead = match kind {
        // Routing 8, transport 12, checksums 6, delimiters 4.
        Kind::InfiniBand => 30.0,
        // Preamble and gap 20, Ethernet 18, IPv4 20, UDP 8, transport 12, checksum 4.
        Kind::Roce => 82.0,
        // Routing 8, transport 12, PSM2's own 36, checksum and tail 8.
        Kind::OmniPath => 64.0,
        _ => return None,
    };
    // Of the 64b/66b speeds, only FDR is named after its rate before coding.
    let is_fdr = kind == Kind::InfiniBand && rate.speed.as_deref() == Some("FDR");
    let data = rate.data_gbps(kind) * if is_fdr { 64.0 / 66.0 } else { 1.0 };
    Some(data * f64::from(mtu) / (f64::from(mtu) + overhead))
}

/// Payload in Gb/s, one way, with PCIe's smallest packets: 128 bytes under 24 of headers.
pub fn pcie_gbps(link: PcieLink) -> f64 {
    link.gbps() * 128.0 / 152.0
}
