//! Chooses a CPU for each rank.

use crate::control::Seat;
use std::collections::{HashMap, HashSet};

/// What bears on one rank's seat.
pub struct Claim<'a> {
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
/// Where a kernel has too few, its ranks are crowded: they yield in waits, and the scheduler places them.
pub fn seats(claims: &[Claim]) -> Vec<Seat> {
    let mut kernels: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, claim) in claims.iter().enumerate() {
        kernels.entry(claim.boot_id).or_default().push(index);
    }
    let mut seats = vec![Seat::default(); claims.len()];
    for mut ranks in kernels.into_values() {
        // Those with the least choice go first.
        ranks.sort_by_key(|&index| (claims[index].named.is_none(), claims[index].allowed.len()));
        let (mut cpus, mut cores, mut crowded) = (HashSet::new(), HashSet::new(), false);
        for &index in &ranks {
            let claim = &claims[index];
            seats[index].cpu = claim.named.or_else(|| best_cpu(claim, &cpus, &cores));
            match seats[index].cpu {
                Some(cpu) => {
                    crowded |= !cpus.insert(cpu);
                    cores.insert((claim.core_of)(cpu));
                }
                None => crowded |= !claim.allowed.is_empty(),
            }
        }
        for index in ranks.into_iter().filter(|_| crowded) {
            seats[index] = Seat { cpu: claims[index].named, crowded };
        }
    }
    seats
}

fn best_cpu(
    claim: &Claim,
    cpus_taken: &HashSet<usize>,
    cores_taken: &HashSet<usize>,
) -> Option<usize> {
    let free = claim.allowed.iter().copied().filter(|cpu| !cpus_taken.contains(cpu));
    free.min_by_key(|&cpu| {
        let core = (claim.core_of)(cpu);
        // The first core serves most interrupts and timers.
        (cores_taken.contains(&core), !claim.near.contains(&cpu), core == (claim.core_of)(0), cpu)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EIGHT: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    /// CPU n and CPU n + 4 are threads of one core.
    fn claim<'a>(boot_id: &'a str, allowed: &'a [usize], near: &'a [usize]) -> Claim<'a> {
        Claim { boot_id, allowed, near, named: None, core_of: &|cpu| cpu % 4 }
    }

    fn cpus(claims: &[Claim]) -> Vec<usize> {
        seats(claims).iter().map(|seat| seat.cpu.filter(|_| !seat.crowded).unwrap()).collect()
    }

    #[test]
    fn ranks_sit_near_the_adapter_on_separate_cores() {
        let near = || claim("a", &EIGHT, &[2, 3, 6, 7]);
        assert_eq!(cpus(&[near(), near(), near(), claim("b", &EIGHT, &[])]), [2, 3, 1, 1]);
    }

    #[test]
    fn the_allowed_mask_wins_and_narrow_masks_choose_first() {
        assert_eq!(cpus(&[claim("a", &[5, 6], &[0, 1]), claim("a", &[5], &[0, 1])]), [6, 5]);
    }

    #[test]
    fn containers_on_one_kernel_add_up() {
        let seats = seats(&[
            claim("a", &[0, 1], &[]),
            claim("a", &[0, 1], &[]),
            claim("a", &[0, 1], &[]),
            claim("b", &[0], &[]),
        ]);
        assert_eq!(seats[..3], [Seat { cpu: None, crowded: true }; 3]);
        assert_eq!(seats[3], Seat { cpu: Some(0), crowded: false });
    }

    #[test]
    fn ranks_named_onto_one_cpu_stay_there_but_yield() {
        let named = || Claim { named: Some(3), ..claim("a", &EIGHT, &[]) };
        assert_eq!(seats(&[named(), named()]), [Seat { cpu: Some(3), crowded: true }; 2]);
    }
}
