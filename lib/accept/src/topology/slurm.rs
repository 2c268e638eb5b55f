//! Reads Slurm's topology.conf, or the output of `scontrol show topology`.
//!
//! ```text
//! SwitchName=leaf1 Nodes=node[01-16]
//! SwitchName=spine Switches=leaf[1-4]
//! ```

use std::collections::BTreeMap;

use fabbench_launch::expand_hosts;

use super::{Adapter, Cable, Topology, numbered_lines};

/// A few short lines can name millions of hosts and cables. No cluster has this many.
const MOST_CONNECTIONS: usize = 1 << 20;

fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim_end()
}

/// The value of `Key=value`, with the key in any case.
fn value<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
    pairs.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim_matches('"'))
}

pub(super) fn is_topology(text: &str) -> bool {
    numbered_lines(text).any(|(_, line)| value(without_comment(line), "SwitchName").is_some())
}

pub(super) fn read(text: &str, topology: &mut Topology) -> Result<(), String> {
    let (mut switches, mut children) = (BTreeMap::new(), Vec::new());
    for (number, line) in joined_lines(text) {
        let at_line = |why: String| format!("line {number}: {why}");
        let Some(name) = value(&line, "SwitchName") else {
            if line.is_empty() || switches.is_empty() && !line.contains('=') {
                continue;
            }
            return Err(at_line("expected SwitchName= with Nodes= or Switches=".into()));
        };
        let switch = topology.add_switch(name, 0)?;
        if switches.insert(name.to_owned(), switch).is_some() {
            return Err(at_line(format!("{name} is defined twice")));
        }
        // scontrol also lists the nodes below a switch of switches.
        match (value(&line, "Switches"), value(&line, "Nodes")) {
            (Some(list), _) => {
                let names = expand_hosts(list).map_err(at_line)?;
                children.extend(names.into_iter().map(|child| (number, switch, child)));
            }
            (None, Some(list)) => {
                let (guid, port, lid, cabled_to) = (0, 0, 0, (switch, 0));
                let adapter =
                    |description| Adapter { description, guid, port, lid, cabled_to, rate: None };
                topology
                    .adapters
                    .extend(expand_hosts(list).map_err(at_line)?.into_iter().map(adapter));
            }
            (None, None) => return Err(at_line(format!("{name} needs Nodes= or Switches="))),
        }
        if children.len() + topology.adapters.len() > MOST_CONNECTIONS {
            return Err(at_line(format!(
                "there are over {MOST_CONNECTIONS} connections, the limit"
            )));
        }
    }
    for (number, parent, child) in children {
        let undefined = || format!("line {number}: no line defines the switch {child}");
        let &child = switches.get(&child).ok_or_else(undefined)?;
        if child == parent {
            return Err(format!("line {number}: a switch cannot be among its own Switches="));
        }
        topology.add_cable(Cable { ends: [(child, 0), (parent, 0)], rate: None });
    }
    Ok(())
}

/// A backslash at the end of a line continues it.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::<(usize, String)>::new();
    for (number, line) in numbered_lines(text) {
        match lines.last_mut() {
            Some((_, last)) if last.ends_with('\\') => {
                last.pop();
                last.push_str(without_comment(line));
            }
            _ => lines.push((number, without_comment(line).to_owned())),
        }
    }
    lines
}
