//! Reads the output of `ibnetdiscover`. The switches' records show every cable, so those of the
//! adapters are not needed.
//!
//! ```text
//! Switch  40 "S-0000000000200002"   # "leaf3" base port 0 lid 4 lmc 0
//! [1]     "H-0000000000100008"[1](100009)   # "node05 mlx5_0" lid 10 4xHDR
//! [33]    "S-0000000000200003"[5]   # "spine1" lid 6 4xHDR
//! ```

use fabbench_inventory::Rate;

use super::{Adapter, Cable, SwitchPort, Topology, hex, numbered_lines, word_after};

/// The nominal Gb/s of one lane.
const LANE_SPEEDS: [(&str, f64); 9] = [
    ("SDR", 2.5),
    ("DDR", 5.0),
    ("QDR", 10.0),
    ("FDR10", 10.0),
    ("FDR", 14.0),
    ("EDR", 25.0),
    ("HDR", 50.0),
    ("NDR", 100.0),
    ("XDR", 200.0),
];

/// A line that starts with a port's number.
struct PortLine<'a> {
    port: u8,
    to_switch: bool,
    remote_guid: u64,
    remote_port: u8,
    description: &'a str,
    lid: u16,
    rate: Option<Rate>,
}

pub(super) fn read(text: &str, topology: &mut Topology) -> Result<(), String> {
    let mut known = topology.switches_by_guid();
    let (mut switch, mut has_switches) = (None, false);
    let mut cables = Vec::<(usize, SwitchPort, PortLine)>::new();
    for (number, line) in numbered_lines(text) {
        let unreadable = || format!("line {number} is not as `ibnetdiscover` writes it");
        let keyword = line.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
        if keyword == "switch" && line.contains('"') {
            let (guid, name) = switch_line(line).ok_or_else(unreadable)?;
            has_switches = true;
            // Files of several rails may show the same fabric.
            switch = None;
            if !known.contains_key(&guid) {
                switch = Some(*known.entry(guid).or_insert(topology.add_switch(name, guid)?));
            }
        } else if keyword == "ca" || keyword == "rt" {
            switch = None;
        } else if let Some(switch) = switch.filter(|_| line.starts_with('[')) {
            let line = port_line(line).ok_or_else(unreadable)?;
            let own = (switch, line.port);
            if line.to_switch {
                cables.push((number, own, line));
            } else {
                let PortLine { remote_guid: guid, remote_port: port, lid, rate, .. } = line;
                let description = line.description.to_owned();
                topology.adapters.push(Adapter {
                    description,
                    guid,
                    port,
                    lid,
                    cabled_to: own,
                    rate,
                });
            }
        }
    }
    if !has_switches {
        return Err(
            "it names no switch; give the output of `ibnetdiscover`, or Slurm's topology.conf"
                .into(),
        );
    }
    for (number, own, line) in cables {
        let &remote = known.get(&line.remote_guid).ok_or_else(|| {
            format!("line {number} names a switch that has no record; is the file cut short?")
        })?;
        // Each cable is listed at both ends.
        let mut ends = [own, (remote, line.remote_port)];
        if ends[0] < ends[1] {
            ends.sort_by_key(|&(switch, _)| &topology.switches[switch].name);
            topology.add_cable(Cable { ends, rate: line.rate });
        }
    }
    Ok(())
}

fn switch_line(line: &str) -> Option<(u64, &str)> {
    let (head, comment) = line.split_once('#')?;
    Some((node(head)?.1, quoted(comment)?.0))
}

fn port_line(line: &str) -> Option<PortLine<'_>> {
    let (head, comment) = line.split_once('#')?;
    let (to_switch, remote_guid, after_node) = node(head)?;
    let (description, rest) = quoted(comment)?;
    Some(PortLine {
        port: port_number(head)?,
        to_switch,
        remote_guid,
        remote_port: port_number(after_node)?,
        description,
        lid: word_after(rest, "lid")?.parse().ok()?,
        rate: rest.split_whitespace().find_map(rate),
    })
}

/// The text from the first quote to the last, and what follows it.
fn quoted(text: &str) -> Option<(&str, &str)> {
    text.split_once('"')?.1.rsplit_once('"').map(|(inside, rest)| (inside.trim(), rest))
}

/// Whether `"S-0000000000200002"` is a switch, its GUID, and what follows it.
fn node(text: &str) -> Option<(bool, u64, &str)> {
    let (id, rest) = quoted(text)?;
    let (kind, guid) = id.split_once('-')?;
    Some((kind.eq_ignore_ascii_case("s"), hex(guid)?, rest))
}

fn port_number(text: &str) -> Option<u8> {
    text.trim_start().strip_prefix('[')?.split_once(']')?.0.parse().ok()
}

/// From a word such as `4xHDR`. A speed that is newer than this list is unknown.
fn rate(word: &str) -> Option<Rate> {
    let (lanes, speed) = word.split_once(['x', 'X'])?;
    let (speed, gbps) = LANE_SPEEDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(speed))?;
    let lanes = lanes.parse().ok()?;
    Some(Rate { gbps: gbps * f64::from(lanes), lanes: Some(lanes), speed: Some((*speed).into()) })
}
