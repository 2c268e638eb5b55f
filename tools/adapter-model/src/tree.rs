//! A host's made-up `sys`, `dev` and `proc`, which agree with what its devices report.

use std::net::Ipv6Addr;
use std::os::unix::fs::symlink;
use std::path::Path;

use fabbench_mockhost::Tree;
use fabbench_model_spec::{GidType, Gpu, Host, Link, LinkLayer, Port, Speed};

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

/// The PCI identifiers of a ConnectX-7, by which libibverbs chooses libmlx5.
const MODALIAS: &str = "pci:v000015B3d00001021sv000015B3sd00000041bc02sc07i00";
const CONNECTX_7: [&str; 3] = ["15b3", "1021", "0207"];
/// The number of `/dev/full`, which the model opens in place of each device's own file.
const DEVICE_NUMBER: &str = "1:7";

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
    for (place, gpu) in host.gpus.iter().enumerate() {
        tree.add_gpu(&below_switch(place, 1), gpu.bar1_bytes);
    }
    if host.peer_memory {
        tree.write("sys/module/nvidia_peermem/version", "1.0");
    }
    for (unit, device) in host.devices.iter().enumerate() {
        let folder = format!("sys/class/infiniband/{}", device.name);
        if !host.gpus.is_empty() {
            let function = tree.add_pci_function(&below_switch(unit, 0), CONNECTX_7);
            tree.link(&format!("{folder}/device"), &function);
        }
        tree.add_device(&folder, &device.name, unit, &device.firmware, device.guid());
        tree.write(&format!("{folder}/hca_type"), "adapter model")
            .write(&format!("{folder}/board_id"), "MODEL")
            .write(&format!("{folder}/device/modalias"), MODALIAS)
            .write(&format!("sys/class/infiniband_verbs/uverbs{unit}/dev"), DEVICE_NUMBER)
            .write(&format!("sys/class/infiniband_verbs/uverbs{unit}/abi_version"), 1);
        for (number, port) in (1..).zip(&device.ports) {
            // Without data, nothing is counted. Otherwise the driver fills these as they are opened.
            for counter in ["port_xmit_data", "port_rcv_data"].iter().filter(|_| host.moves_data) {
                tree.write(&format!("{folder}/ports/{number}/counters/{counter}"), 0);
            }
            write_port(
                &tree,
                &format!("{folder}/ports/{number}"),
                &format!("eth{unit}p{number}"),
                port,
            );
        }
    }
}

/// The addresses from the nth switch's root port down to its adapter (0) or its GPU (1).
fn below_switch(n: usize, port: usize) -> [String; 4] {
    let at = |bus, slot| format!("0000:{:02x}:{slot:02x}.0", 0x18 + 8 * n + bus);
    [at(0, 0), at(1, 0), at(2, port), if port == 0 { at(3, 0) } else { Gpu::pci_address(n) }]
}

fn write_port(tree: &Tree, folder: &str, netdev: &str, port: &Port) {
    let ethernet = port.link_layer == LinkLayer::Ethernet;
    tree.add_port(
        folder,
        if ethernet { "Ethernet" } else { "InfiniBand" },
        &rate(port),
        port.guid(),
        port.lid,
    );
    let put = |file: &str, text: &str| tree.write(&format!("{folder}/{file}"), text);
    for (file, text) in port.link.sysfs_states() {
        put(file, text);
    }
    if port.link != Link::Active {
        put("lid", "0x0");
        put("sm_lid", "0x0");
    }
    for (slot, gid) in port.gids.iter().enumerate() {
        let groups = gid.map_or(Ipv6Addr::UNSPECIFIED, |gid| gid.address).segments();
        put(&format!("gids/{slot}"), &groups.map(|group| format!("{group:04x}")).join(":"));
        let Some(gid) = gid else { continue };
        let kind = if gid.kind == GidType::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" };
        put(&format!("gid_attrs/types/{slot}"), kind);
        if ethernet {
            put(&format!("gid_attrs/ndevs/{slot}"), netdev);
        }
    }
    if ethernet {
        let mtu = if port.mtu == 1024 { 1500 } else { port.mtu + 104 };
        tree.write(&format!("sys/class/net/{netdev}/mtu"), mtu)
            .write(&format!("sys/class/net/{netdev}/flags"), "0x1003");
    }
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
