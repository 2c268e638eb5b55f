//! Reads forwarding tables, as `dump_fts`, `ibroute` and OpenSM's opensm-lfts.dump show them.
//!
//! ```text
//! Unicast lids [0-11] of switch Lid 2 guid 0x0000000000200000 ('leaf1'):
//! 0x0001 001 # Channel Adapter portguid 0x0000000000100001: 'node01 mlx5_0'
//! ```

use super::{Topology, hex, numbered_lines, word_after};

/// LIDs from here on are multicast groups.
const FIRST_MULTICAST_LID: u64 = 0xc000;

pub(super) fn read(text: &str, topology: &mut Topology) -> Result<(), String> {
    let known = topology.switches_by_guid();
    let (mut switch, mut tables, mut matched) = (None, 0, 0);
    // A table's LIDs rise. Entries after a damaged heading must not replace those of another switch.
    let mut next_lid = None;
    for (number, line) in numbered_lines(text) {
        let unreadable = || format!("line {number} is not as `dump_fts` writes it");
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        if first.eq_ignore_ascii_case("unicast") {
            let guid = word_after(line, "guid").and_then(hex).ok_or_else(unreadable)?;
            (switch, next_lid) = (known.get(&guid).copied(), Some(0));
            (tables, matched) = (tables + 1, matched + usize::from(switch.is_some()));
        } else if first.eq_ignore_ascii_case("multicast") {
            (switch, next_lid) = (None, Some(0));
        } else if first.starts_with("0x") || first.starts_with("0X") {
            let lid = hex(first).ok_or_else(unreadable)?;
            if next_lid.replace(lid.saturating_add(1)).is_none_or(|next| lid < next) {
                return Err(format!(
                    "line {number} starts a table that has no `Unicast lids` heading"
                ));
            }
            let Some(switch) = switch else { continue };
            if lid >= FIRST_MULTICAST_LID {
                return Err(unreadable());
            }
            let port = words.next().and_then(|port| port.parse().ok()).ok_or_else(unreadable)?;
            let routes = &mut topology.switches[switch].routes;
            routes.resize(routes.len().max(lid as usize + 1), 0);
            routes[lid as usize] = port;
        }
    }
    match (tables, matched) {
        (0, _) => Err("it has no forwarding table; give the output of `dump_fts`".into()),
        (_, 0) => Err("none of its switches is in --topology, which must be this fabric's `ibnetdiscover` output".into()),
        _ => Ok(()),
    }
}
