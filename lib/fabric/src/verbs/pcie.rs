//! What the PCIe bridges above an adapter mean for its settings.

use std::fs::read_to_string;
use std::path::Path;

const INTEL: u16 = 0x8086;

/// Whether the adapter with this sysfs folder sits behind a root port of a Haswell or Broadwell
/// Xeon. Those run short of flow-control credits under relaxed ordering, and become very slow.
pub(super) fn is_slow_with_relaxed_ordering(adapter: &Path) -> bool {
    let id = |folder: &Path, file| {
        let text = read_to_string(folder.join(file)).ok()?;
        u16::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
    };
    adapter.join("device").canonicalize().unwrap_or_default().ancestors().any(|bridge| {
        id(bridge, "vendor") == Some(INTEL)
            && matches!(id(bridge, "device"), Some(0x2f01..=0x2f0e | 0x6f01..=0x6f0e))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{create_dir_all, write};

    fn is_slow_behind(vendor: &str, device: &str) -> bool {
        let root = tempfile::tempdir().unwrap();
        let (port, adapter) = (root.path().join("0000:00:02.0"), root.path().join("mlx5_0"));
        let card = port.join("0000:01:00.0/0000:02:08.0/0000:03:00.0");
        [&card, &adapter].into_iter().try_for_each(create_dir_all).unwrap();
        std::os::unix::fs::symlink(card, adapter.join("device")).unwrap();
        write(port.join("vendor"), format!("{vendor}\n")).unwrap();
        write(port.join("device"), format!("{device}\n")).unwrap();
        is_slow_with_relaxed_ordering(&adapter)
    }

    #[test]
    fn only_haswell_and_broadwell_root_ports_are_slow() {
        assert!(is_slow_behind("0x8086", "0x6f04"));
        assert!(is_slow_behind("0x8086", "0x2f08"));
        assert!(!is_slow_behind("0x8086", "0x2030"));
        assert!(!is_slow_behind("0x1022", "0x6f04"));
    }
}
