//! A host's made-up `sys`, `dev` and `proc`, which agree with what its devices report.

use std::os::unix::fs::symlink;
use std::path::Path;

use fabbench_mockhost::Tree;
use fabbench_model_spec::{Host, Link, Port, Speed};

const FURTHER_COUNTERS: [&str; 11] = [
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
    let tree = Tree(root.to_owned());
    tree.write("proc/sys/kernel/hostname", &host.name)
        .write("sys/class/infiniband_verbs/abi_version", 6);
    // The processes run on this kernel and these CPUs, under these limits.
    for real in [
        "sys/devices/system",
        "proc/self",
        "proc/cpuinfo",
        "proc/cmdline",
        "proc/sys/kernel/osrelease",
        "proc/sys/kernel/random",
    ] {
        symlink(Path::new("/").join(real), tree.place(real)).expect("a link in the made-up tree");
    }
    for (unit, device) in host.devices.iter().enumerate() {
        let folder = format!("sys/class/infiniband/{}", device.name);
        tree.add_device(&folder, &device.name, unit, &device.firmware, device.guid());
        tree.write(&format!("{folder}/hca_type"), "adapter model")
            .write(&format!("{folder}/board_id"), "MODEL");
        for (number, port) in (1..).zip(&device.ports) {
            write_port(&tree, &format!("{folder}/ports/{number}"), port);
        }
    }
}

fn write_port(tree: &Tree, folder: &str, port: &Port) {
    tree.add_port(folder, "InfiniBand", &rate(port), port.guid(), port.lid);
    let put = |file: &str, text: &str| tree.write(&format!("{folder}/{file}"), text);
    for (file, text) in port.link.sysfs_states() {
        put(file, text);
    }
    if port.link != Link::Active {
        put("lid", "0x0");
        put("sm_lid", "0x0");
    }
    put("gid_attrs/types/0", "IB/RoCE v1");
    for (slot, pkey) in port.pkeys.iter().enumerate() {
        put(&format!("pkeys/{slot}"), &format!("{pkey:#06x}"));
    }
    for counter in FURTHER_COUNTERS {
        put(&format!("counters/{counter}"), "0");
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
