//! An active port's GIDs, partition keys and MTU, and ports that share a subnet.

use fabbench_inventory::{Kind, Netdev};
use itertools::Itertools;

use super::{ActivePort, HostChecks};
use crate::Status;
use crate::addresses::{
    FULL_MEMBER, GidClass, SHARED_SUBNET_REMEDY, data_pkeys, gid_table, pkey_table, shared_subnet,
};

impl<'a> HostChecks<'a> {
    pub(super) fn addresses(&mut self, port: &ActivePort) {
        if let Some(index) =
            self.requirements.gid_index.map(u16::from).filter(|i| !port.port.gids.contains_key(i))
        {
            let table = gid_table(port.port);
            let message = format!("{port} has no GID at index {index}; its valid ones are {table}");
            self.fail("gid", message, "Name one of those, or leave the choice to fabbench");
        } else if port.port.kind == Kind::Roce {
            self.roce_gids(port);
        }
        if port.port.kind == Kind::Roce {
            self.mtu(port);
        }
        if port.port.kind.has_subnet_manager() {
            self.partitions(port);
        }
    }

    fn netdev(&self, port: &ActivePort) -> Option<&'a Netdev> {
        self.inventory.netdevs.get(port.port.netdev.as_ref()?)
    }

    fn roce_gids(&mut self, port: &ActivePort) {
        let netdev = port.port.netdev.as_deref().unwrap_or("its interface");
        let add_address = format!("Give {netdev} an IP address: `ip address add ADDRESS dev ...`");
        let classes = port.port.gids.iter().map(|(index, gid)| (index, GidClass::of(gid)));
        let Some((index, best)) = classes.rev().max_by_key(|(_, class)| *class) else {
            let ipv6_off = self.netdev(port).is_some_and(|netdev| netdev.ipv6_disabled);
            let why = if ipv6_off { ", and IPv6 is disabled on it" } else { "" };
            let status = if self.usable.len() == 1 { Status::Fail } else { Status::Warn };
            let message = format!("{port} has no GID: {netdev} has no address{why}");
            return self.note(status, "gid", message, &add_address);
        };
        if !best.routable {
            let table = gid_table(port.port);
            let message =
                format!("{port} has only link-local GIDs, which cross no router: {table}");
            self.warn("gid", message, &add_address);
        } else if best.roce_version == Some(1) {
            let message = format!("{port} has no routable RoCE v2 GID: {}", gid_table(port.port));
            self.warn(
                "gid",
                message,
                "Enable RoCE v2, unless every host is on one segment with v1",
            );
        } else {
            self.pass("gid", format!("{port}: index {index} is the best GID ({best})"));
        }
    }

    fn mtu(&mut self, port: &ActivePort) {
        match self.netdev(port).and_then(|netdev| Some((netdev.mtu?, netdev.roce_mtu()))) {
            Some((frame, Some(mtu))) => {
                self.pass("mtu", format!("{port}: RDMA MTU {mtu}, from interface MTU {frame}"));
            }
            Some((frame, None)) => self.fail(
                "mtu",
                format!("{port}: interface MTU {frame} is too small for any RoCE packet"),
                "Raise it to 1500, or to 4200 for the largest RDMA MTU",
            ),
            None => self.skip("mtu", format!("the interface MTU of {port} cannot be read")),
        }
    }

    fn partitions(&mut self, port: &ActivePort) {
        let table = pkey_table(port.port);
        let keys = data_pkeys(port.port).collect_vec();
        let remedy = "Have the subnet manager make this port a full member of the partition \
                      (partitions.conf for opensm)";
        let is_member =
            |wanted: &u16| keys.iter().any(|(_, key)| (key ^ wanted) & !FULL_MEMBER == 0);
        if port.port.pkeys.is_empty() {
            return self.skip("pkey", format!("{port} shows no partition keys"));
        }
        if let Some(wanted) = self.requirements.pkey.filter(|wanted| !is_member(wanted)) {
            let message = format!("{port} is not in partition {wanted:#06x}; it has {table}");
            return self.fail("pkey", message, remedy);
        }
        match keys.iter().find(|(_, key)| key & FULL_MEMBER != 0) {
            Some((0, _)) => self.pass("pkey", format!("{port}: {table}")),
            Some((slot, key)) => self.warn(
                "pkey",
                format!(
                    "{port} is a full member of partition key {key:#06x}, but that is in slot \
                     {slot}, and many programs use slot 0: {table}"
                ),
                &format!(
                    "fabbench chooses by value; for others set UCX_IB_PKEY={key:#06x}, \
                     PSM2_PKEY={key:#06x} or perftest's --pkey_index={slot}"
                ),
            ),
            // Whether the one key is for management is for the fabric manager to say.
            None if keys.is_empty() && port.port.pkeys.values().contains(&0xffff) => {
                self.pass("pkey", format!("{port}: {table}"));
            }
            None => self.fail(
                "pkey",
                format!(
                    "{port} has no partition key with full membership, and limited members \
                     cannot talk to each other: {table}"
                ),
                remedy,
            ),
        }
    }

    /// `ports` are all of the host's, since one that is not used can take another's packets too.
    pub(super) fn shared_subnets(&mut self, ports: &[ActivePort]) {
        let devices = &self.requirements.devices;
        let is_used = |port: &ActivePort| devices.allows(port.device, port.number);
        for (a, b) in ports.iter().tuple_combinations().filter(|(a, b)| is_used(a) || is_used(b)) {
            if let Some(subnet) = shared_subnet(self.inventory, a.port, b.port) {
                let message = format!(
                    "{a} and {b} are both in subnet {subnet}, so replies can leave by the wrong port"
                );
                self.warn("shared-subnet", message, SHARED_SUBNET_REMEDY);
            }
        }
    }
}
