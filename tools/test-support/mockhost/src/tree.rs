//! What every made-up host has, whether a test reads it or the adapter model runs on it.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;

/// The folder that holds a host's `sys`, `dev` and `proc`. Paths are relative to it.
pub struct Tree(pub PathBuf);

impl Tree {
    /// The full path, once its folder exists.
    pub fn place(&self, path: &str) -> PathBuf {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().expect("a path under the root")).expect("a new folder");
        path
    }

    /// Writes one line to a file.
    pub fn write(&self, path: &str, line: impl Display) -> &Self {
        fs::write(self.place(path), format!("{line}\n")).expect("a new file");
        self
    }

    /// Links one path to another, relatively, as sysfs does.
    pub fn link(&self, path: &str, target: &str) -> &Self {
        let target = "../".repeat(path.matches('/').count()) + target;
        std::os::unix::fs::symlink(target, self.place(path)).expect("a new link");
        self
    }

    /// Describes a channel adapter in `folder`, and gives it the device node `uverbs<unit>`.
    pub fn add_device(&self, folder: &str, name: &str, unit: usize, firmware: &str, guid: u64) {
        self.write(&format!("{folder}/node_type"), "1: CA")
            .write(&format!("{folder}/fw_ver"), firmware)
            .write(&format!("{folder}/node_guid"), colon_groups(guid))
            .write(&format!("sys/class/infiniband_verbs/uverbs{unit}/ibdev"), name)
            .write(&format!("dev/infiniband/uverbs{unit}"), "");
    }

    /// Describes an active port in `folder`. Its LID shows on any link layer but Ethernet.
    pub fn add_port(&self, folder: &str, link_layer: &str, rate: &str, guid: u64, lid: u16) {
        let put = |file: &str, text: &str| self.write(&format!("{folder}/{file}"), text);
        put("state", "4: ACTIVE");
        put("phys_state", "5: LinkUp");
        put("link_layer", link_layer);
        put("rate", rate);
        put("pkeys/0", "0xffff");
        put("counters/symbol_error", "0");
        put("gids/0", &link_local(guid));
        if link_layer != "Ethernet" {
            put("lid", &format!("{lid:#x}"));
            put("sm_lid", "0x1");
        }
    }
}

/// A port's GID under the default subnet prefix.
pub(crate) fn link_local(guid: u64) -> String {
    format!("fe80:0000:0000:0000:{}", colon_groups(guid))
}

fn colon_groups(guid: u64) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":")
}
