//! What sysfs says of network interfaces.

use std::fs::read_to_string;
use std::path::Path;

/// A number in the folder of an interface.
pub(crate) fn number(interface: &Path, file: &str) -> Option<u32> {
    read_to_string(interface.join(file)).ok()?.trim().parse().ok()
}

/// The bits per second of a physical interface. Virtual ones make up a speed.
pub(crate) fn line_rate(interface: &Path) -> Option<u64> {
    let is_physical = interface.join("device").exists();
    let megabits = number(interface, "speed").filter(|&speed| is_physical && speed > 0)?;
    Some(u64::from(megabits) * 1_000_000)
}

/// The same for the interface of an Ethernet adapter's port, given the adapter's folder.
///
/// The port's own codes are coarser: for drivers such as bnxt_re and irdma, older kernels give every
/// speed above 40 Gb/s as 100. A bond is not the adapter's own interface, and gives nothing.
pub(crate) fn line_rate_of_port(adapter: &Path, port: u8) -> Option<u64> {
    let name = read_to_string(adapter.join(format!("ports/{port}/gid_attrs/ndevs/0"))).ok()?;
    line_rate(&adapter.join("device/net").join(name.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_mockhost::MockHost;

    #[test]
    fn an_ethernet_port_has_the_speed_of_its_own_interface() {
        let host = MockHost::roce(1);
        let rate = || line_rate_of_port(&host.root().join("sys/class/infiniband/mlx5_0"), 1);
        host.device("device/net/eth0/device", "").device("device/net/eth0/speed", -1);
        assert_eq!(rate(), None);
        host.device("device/net/eth0/speed", 200_000);
        assert_eq!(rate(), Some(200_000_000_000));
        host.port("gid_attrs/ndevs/0", "bond0");
        assert_eq!(rate(), None);
    }
}
