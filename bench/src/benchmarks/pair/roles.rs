//! Which rank has which role in a test.

use crate::catalog::{Pattern, Shape, Test};
use crate::protocol::pair::Role;

/// The ranks that run together and their roles. The first is the one whose clock counts.
pub type Roles = Vec<(usize, Role)>;

/// The ranks of a test that takes the whole job. A test of one pair takes the first two.
pub fn of_job(test: &Test, ranks: usize) -> Roles {
    match test.shape {
        Shape::Pair => pairs(test.pattern, &[(0, 1)]),
        Shape::AllPairs => pairs(test.pattern, &halves(ranks)),
        Shape::Incast => incast(ranks),
        Shape::Loaded => loaded(&halves(ranks)),
        Shape::Exchange(_) | Shape::Collective(_) | Shape::NonBlocking(_) => Vec::new(),
    }
}

fn halves(ranks: usize) -> Vec<(usize, usize)> {
    (0..ranks / 2).map(|rank| (rank, rank + ranks / 2)).collect()
}

fn role(pattern: Pattern, leads: bool, partners: Vec<usize>) -> Role {
    Role {
        pattern,
        leads,
        partners,
        parent: None,
        children: Vec::new(),
        load_leaders: Vec::new(),
        load_for: None,
    }
}

/// The leaders of `pairs`, joined in a binary tree.
fn leaders(pattern: Pattern, pairs: &[(usize, usize)]) -> Roles {
    let leader = |(index, &(rank, partner)): (usize, &(usize, usize))| {
        let parent = index.checked_sub(1).map(|above| pairs[above / 2].0);
        let children = pairs.iter().skip(2 * index + 1).take(2).map(|(child, _)| *child).collect();
        (rank, Role { parent, children, ..role(pattern, true, vec![partner]) })
    };
    pairs.iter().enumerate().map(leader).collect()
}

/// Pairs of (leader, follower) that run at once.
pub fn pairs(pattern: Pattern, pairs: &[(usize, usize)]) -> Roles {
    let mut roles = leaders(pattern, pairs);
    roles.extend(pairs.iter().map(|&(leader, rank)| (rank, role(pattern, false, vec![leader]))));
    roles
}

fn incast(ranks: usize) -> Roles {
    let mut roles = leaders(Pattern::Stream, &(1..ranks).map(|rank| (rank, 0)).collect::<Vec<_>>());
    roles.push((0, role(Pattern::Stream, false, (1..ranks).collect())));
    roles
}

fn loaded(all: &[(usize, usize)]) -> Roles {
    let (load_for, load) = all.split_at(1);
    let mut roles = pairs(Pattern::PingPong, load_for);
    roles[0].1.load_leaders = load.iter().map(|(leader, _)| *leader).collect();
    let loading = load.iter().flat_map(|&pair| pairs(Pattern::Stream, &[pair]));
    roles
        .extend(loading.map(|(rank, role)| (rank, Role { load_for: Some(load_for[0].0), ..role })));
    roles
}
