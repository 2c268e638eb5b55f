//! Chooses a CPU for each rank.

use crate::protocol::Affinity;
use std::collections::{HashMap, HashSet};

/// What decides one rank's CPU.
pub struct Constraints<'a> {
    /// Ranks with the same boot id compete for CPUs, also across containers.
    pub boot_id: &'a str,
    pub allowed: &'a [usize],
    /// The CPUs near its adapter, if known.
    pub near: &'a [usize],
    /// The CPU that the user named for it.
    pub named: Option<usize>,
    /// Names the physical core of a CPU.
    pub core_of: &'a dyn Fn(usize) -> usize,
}

/// Gives each rank a CPU of its own inside its mask, near its adapter and on an unused core.
///
/// Where a kernel has too few, its ranks are oversubscribed: they yield in waits, and the scheduler places them.
pub fn choose(all: &[Constraints]) -> Vec<Affinity> {
    let mut kernels: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, rank) in all.iter().enumerate() {
        kernels.entry(rank.boot_id).or_default().push(index);
    }
    let mut chosen = vec![Affinity::default(); all.len()];
    for mut ranks in kernels.into_values() {
        // Those with the least choice go first.
        ranks.sort_by_key(|&index| (all[index].named.is_none(), all[index].allowed.len()));
        let (mut cpus, mut cores, mut oversubscribed) = (HashSet::new(), HashSet::new(), false);
        for &index in &ranks {
            let rank = &all[index];
            chosen[index].cpu = rank.named.or_else(|| best_cpu(rank, &cpus, &cores));
            match chosen[index].cpu {
                Some(cpu) => {
                    oversubscribed |= !cpus.insert(cpu);
                    cores.insert((rank.core_of)(cpu));
                }
                None => oversubscribed |= !rank.allowed.is_empty(),
            }
        }
        for index in ranks.into_iter().filter(|_| oversubscribed) {
            chosen[index] = Affinity { cpu: all[index].named, oversubscribed };
        }
    }
    chosen
}

fn best_cpu(
    rank: &Constraints,
    cpus_taken: &HashSet<usize>,
    cores_taken: &HashSet<usize>,
) -> Option<usize> {
    let free = rank.allowed.iter().copied().filter(|cpu| !cpus_taken.contains(cpu));
    free.min_by_key(|&cpu| {
        let core = (rank.core_of)(cpu);
        // The first core serves most interrupts and timers.
        (cores_taken.contains(&core), !rank.near.contains(&cpu), core == (rank.core_of)(0), cpu)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EIGHT: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    /// CPU n and CPU n + 4 are threads of one core.
    fn rank<'a>(boot_id: &'a str, allowed: &'a [usize], near: &'a [usize]) -> Constraints<'a> {
        Constraints { boot_id, allowed, near, named: None, core_of: &|cpu| cpu % 4 }
    }

    fn cpus(all: &[Constraints]) -> Vec<usize> {
        choose(all)
            .iter()
            .map(|affinity| affinity.cpu.filter(|_| !affinity.oversubscribed).unwrap())
            .collect()
    }

    #[test]
    fn ranks_run_near_the_adapter_on_separate_cores() {
        let near = || rank("a", &EIGHT, &[2, 3, 6, 7]);
        assert_eq!(cpus(&[near(), near(), near(), rank("b", &EIGHT, &[])]), [2, 3, 1, 1]);
    }

    #[test]
    fn the_allowed_mask_wins_and_narrow_masks_choose_first() {
        assert_eq!(cpus(&[rank("a", &[5, 6], &[0, 1]), rank("a", &[5], &[0, 1])]), [6, 5]);
    }

    #[test]
    fn containers_on_one_kernel_add_up() {
        let chosen = choose(&[
            rank("a", &[0, 1], &[]),
            rank("a", &[0, 1], &[]),
            rank("a", &[0, 1], &[]),
            rank("b", &[0], &[]),
        ]);
        assert_eq!(chosen[..3], [Affinity { cpu: None, oversubscribed: true }; 3]);
        assert_eq!(chosen[3], Affinity { cpu: Some(0), oversubscribed: false });
    }

    #[test]
    fn ranks_named_onto_one_cpu_stay_there_but_yield() {
        let named = || Constraints { named: Some(3), ..rank("a", &EIGHT, &[]) };
        assert_eq!(
            choose(&[named(), named()]),
            [Affinity { cpu: Some(3), oversubscribed: true }; 2]
        );
    }
}
