//! The memory limit that a batch job or a container puts on a process.

use std::path::Path;

use crate::folder::Folder;

/// The lowest limit, in bytes, of the reading process's control group and those above it.
pub fn memory_limit(root: &Path) -> Option<u64> {
    let root = Folder::new(root);
    let lowest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        // A container may see its own group as the topmost, whatever its path says.
        let groups = Path::new(group).ancestors().filter_map(Path::to_str);
        groups.filter_map(|group| root.at(mount).at(group).parse(file)).min()
    };
    root.text("proc/self/cgroup")?.lines().filter_map(lowest).min()
}
