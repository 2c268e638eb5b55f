//! Which rank plays which part in a test.

use crate::catalog::{Shape, Test};
use crate::job::Job;
use crate::protocol::pair::{Part, Pattern};

/// The ranks that run together and their parts. The first is the one whose clock counts.
pub type Parts = Vec<(usize, Part)>;

/// The groups that run one after another.
pub fn groups(test: &Test, job: &Job) -> Vec<Parts> {
    let ranks = job.size();
    match test.shape {
        Shape::Pair if job.hosts.len() == 1 => vec![pairs(test.pattern, &[(0, 1)])],
        Shape::Pair => {
            job.hosts[1..].iter().map(|host| pairs(test.pattern, &[(0, host.ranks[0])])).collect()
        }
        Shape::AllPairs => vec![pairs(test.pattern, &halves(ranks))],
        Shape::Everyone(_) => Vec::new(),
        Shape::Incast => vec![incast(ranks)],
        Shape::Loaded => vec![loaded(&halves(ranks))],
    }
}

fn halves(ranks: usize) -> Vec<(usize, usize)> {
    (0..ranks / 2).map(|rank| (rank, rank + ranks / 2)).collect()
}

fn part(pattern: Pattern, leads: bool, partners: Vec<usize>) -> Part {
    Part {
        pattern,
        leads,
        partners,
        parent: None,
        children: Vec::new(),
        loaders: Vec::new(),
        probe: None,
    }
}

/// The leaders of `pairs`, joined in a binary tree.
fn leaders(pattern: Pattern, pairs: &[(usize, usize)]) -> Parts {
    let leader = |(index, &(rank, partner)): (usize, &(usize, usize))| {
        let parent = index.checked_sub(1).map(|above| pairs[above / 2].0);
        let children = pairs.iter().skip(2 * index + 1).take(2).map(|(child, _)| *child).collect();
        (rank, Part { parent, children, ..part(pattern, true, vec![partner]) })
    };
    pairs.iter().enumerate().map(leader).collect()
}

/// Pairs of (leader, follower) that run at once.
pub fn pairs(pattern: Pattern, pairs: &[(usize, usize)]) -> Parts {
    let mut parts = leaders(pattern, pairs);
    parts.extend(pairs.iter().map(|&(leader, rank)| (rank, part(pattern, false, vec![leader]))));
    parts
}

fn incast(ranks: usize) -> Parts {
    let mut parts = leaders(Pattern::Stream, &(1..ranks).map(|rank| (rank, 0)).collect::<Vec<_>>());
    parts.push((0, part(Pattern::Stream, false, (1..ranks).collect())));
    parts
}

fn loaded(all: &[(usize, usize)]) -> Parts {
    let (probe, load) = all.split_at(1);
    let mut parts = pairs(Pattern::PingPong, probe);
    parts[0].1.loaders = load.iter().map(|(leader, _)| *leader).collect();
    let loading = load.iter().flat_map(|&pair| pairs(Pattern::Stream, &[pair]));
    parts.extend(loading.map(|(rank, part)| (rank, Part { probe: Some(probe[0].0), ..part })));
    parts
}
