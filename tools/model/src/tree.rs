//! A host's made-up `sys`, `dev` and `proc`, laid out as the kernel's sysfs documentation says.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use fabbench_model_spec::{Device, Host, Link, Port, Speed};

const COUNTERS: [&str; 12] = [
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_rcv_constraint_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
    "port_xmit_wait",
];

pub(crate) fn write(root: &Path, host: &Host) {
    put(root, "proc/sys/kernel/hostname", &host.name);
    put(root, "sys/class/infiniband_verbs/abi_version", 6);
    // The processes run on this kernel and these CPUs, under these limits.
    for real in [
        "sys/devices/system",
        "proc/self",
        "proc/cpuinfo",
        "proc/cmdline",
        "proc/sys/kernel/osrelease",
        "proc/sys/kernel/random",
    ] {
        symlink(Path::new("/").join(real), place(root, real)).expect("a link in the made-up tree");
    }
    for (index, device) in host.devices.iter().enumerate() {
        put(root, &format!("dev/infiniband/uverbs{index}"), "");
        put(root, &format!("sys/class/infiniband_verbs/uverbs{index}/ibdev"), &device.name);
        write_device(&host.sysfs(device).expect("the host has a root"), device);
    }
}

fn write_device(folder: &Path, device: &Device) {
    put(folder, "node_type", "1: CA");
    put(folder, "fw_ver", &device.firmware);
    put(folder, "hca_type", "adapter model");
    put(folder, "board_id", "MODEL");
    put(folder, "node_guid", colon_groups(&device.guid().to_be_bytes()));
    put(folder, "sys_image_guid", colon_groups(&device.guid().to_be_bytes()));
    for (number, port) in (1..).zip(&device.ports) {
        write_port(&folder.join(format!("ports/{number}")), port);
    }
}

fn write_port(folder: &Path, port: &Port) {
    for (file, text) in port.link.sysfs_states() {
        put(folder, file, text);
    }
    let active = port.link == Link::Active;
    put(folder, "lid", format!("{:#x}", if active { port.lid } else { 0 }));
    put(folder, "sm_lid", format!("{:#x}", u8::from(active)));
    put(folder, "link_layer", "InfiniBand");
    put(folder, "rate", rate(port));
    put(folder, "gids/0", colon_groups(&port.gid()));
    put(folder, "gid_attrs/types/0", "IB/RoCE v1");
    for (slot, pkey) in port.pkeys.iter().enumerate() {
        put(folder, &format!("pkeys/{slot}"), format!("{pkey:#06x}"));
    }
    for counter in COUNTERS {
        put(folder, &format!("counters/{counter}"), 0);
    }
}

fn rate(port: &Port) -> String {
    let (lane_gbit, name) = match port.speed {
        Speed::Sdr => (2.5, "SDR"),
        Speed::Ddr => (5.0, "DDR"),
        Speed::Qdr => (10.0, "QDR"),
        Speed::Fdr => (14.0, "FDR"),
        Speed::Edr => (25.0, "EDR"),
        Speed::Hdr => (50.0, "HDR"),
        Speed::Ndr => (100.0, "NDR"),
    };
    format!("{} Gb/sec ({}X {name})", lane_gbit * f64::from(port.lanes), port.lanes)
}

fn colon_groups(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

fn put(folder: &Path, file: &str, line: impl Display) {
    fs::write(place(folder, file), format!("{line}\n")).expect("a file in the made-up tree");
}

/// The file's path, once its folder exists.
fn place(folder: &Path, file: &str) -> PathBuf {
    let path = folder.join(file);
    fs::create_dir_all(path.parent().expect("a file has a folder"))
        .expect("a folder in the made-up tree");
    path
}
