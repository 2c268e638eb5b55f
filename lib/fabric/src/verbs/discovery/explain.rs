//! Says which paths did not answer.

use super::candidates::{Candidate, Offered};
use super::trial::Trial;
use crate::error::listed;
use crate::verbs::Network;
use crate::{Error, ErrorKind, Result};

/// The most paths that a message lists.
const SHOWN: usize = 4;

/// A port may replace one of its own speed, but never a faster one.
pub(super) fn check_answered(mine: &[Offered], trial: &Trial) -> Result<()> {
    if trial.usable().next().is_some() {
        return Ok(());
    }
    let best = &trial.candidates[0];
    let fastest = trial.candidates.iter().filter(|way| way.speed == best.speed);
    let why = trial.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    let (peer, tried) = (trial.peer, describe(mine, trial, fastest));
    let cause = format!("cannot reach rank {peer}: a test message did not arrive on {tried}{why}");
    Err(match trial.working.first().map(|&index| &trial.candidates[index]) {
        Some(slower) => {
            let answers = describe(mine, trial, [slower]);
            let (own, far) = (&mine[slower.own].port, &trial.theirs[slower.far].port);
            let device = match own.to_string() == far.to_string() {
                true => format!("--device {own}"),
                false => format!("--device THIS_HOST={own},PEER_HOST={far}"),
            };
            Error::new(ErrorKind::Connect, format_args!("{cause}; only the slower {answers} works"))
                .advise(format_args!(
                    "Check the faster ports' cables and routes, or pass `{device}` to measure the \
                     slower port"
                ))
        }
        None => Error::new(ErrorKind::Connect, cause).advise(match mine[best.own].port.network {
            Network::Roce => {
                "Check the cables, VLANs and routes, and that UDP port 4791 is open. Without a \
                 switch, only hosts that share a cable reach each other"
            }
            _ => "Check that both hosts are cabled to one fabric, or to each other",
        }),
    })
}

pub(super) fn passed_over(mine: &[Offered], trial: &Trial) -> Option<String> {
    let first = *trial.working.first().filter(|_| trial.proven().next().is_some())?;
    let silent = (0..first).filter(|index| !trial.untried.contains(index));
    let silent = Vec::from_iter(silent.map(|index| &trial.candidates[index]));
    (!silent.is_empty()).then(|| {
        let silent = describe(mine, trial, silent);
        format!("A test message did not arrive on {silent}, so another path is used.")
    })
}

/// As `mlx5_0:1 (10.0.0.1) to mlx5_1:1 (10.0.1.1) at 400 Gb/s`.
fn describe<'a>(
    mine: &[Offered],
    trial: &Trial,
    ways: impl IntoIterator<Item = &'a Candidate>,
) -> String {
    let one = |way: &Candidate| {
        let (own, far) = (&mine[way.own].port, &trial.theirs[way.far].port);
        let rate = way.speed.1.map(|bits| format!(" at {} Gb/s", bits / 1_000_000_000));
        let rate = rate.unwrap_or_default();
        match way.path.gids.filter(|_| own.network != Network::InfiniBand) {
            Some((from, to)) => format!("{own} ({}) to {far} ({}){rate}", from.ip(), to.ip()),
            None => format!("{own} to {far}{rate}"),
        }
    };
    let mut ways = ways.into_iter();
    let shown = listed(ways.by_ref().take(SHOWN).map(one));
    match ways.count() {
        0 => shown,
        more => format!("{shown} and {more} more paths"),
    }
}
