//! What a `coll` run will measure, checked before anything starts.

use super::Args;
use crate::catalog::{Effort, Op, Shape, Style, Test};
use crate::cli::Sizes;
use crate::exit::{Failure, refuse_if};
use crate::measure::payload::Verify;
use crate::protocol::all_ranks::{Method, Operation, OverlapFormula};
use fabbench_fabric::collective::{Algorithm, Call, Collective, Reduction};
use fabbench_results::text;
use serde::Serialize;

/// What `--algorithm` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    All,
    Only(Algorithm),
}

impl Choice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::All => "all",
            Self::Only(algorithm) => algorithm.name(),
        }
    }

    /// `has_library` if the transport has collectives of its own, which `auto` then takes.
    fn algorithms(self, call: &Call, has_library: bool) -> Vec<Algorithm> {
        let chosen = |algorithm: &Algorithm| match self {
            Self::Auto if has_library => *algorithm == Algorithm::Library,
            Self::Auto => *algorithm == Algorithm::auto(call),
            Self::All => true,
            Self::Only(named) => *algorithm == named,
        };
        let library = has_library.then_some(Algorithm::Library);
        library.into_iter().chain(Algorithm::of(call.collective)).filter(chosen).collect()
    }
}

/// The algorithms of a test, as a list for the user.
pub fn algorithms(test: &Test) -> String {
    text::join(test.collective().into_iter().flat_map(Algorithm::of).map(Algorithm::name), ", ")
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub tests: Vec<Planned>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// One test, with every default filled in.
#[derive(Debug, Serialize)]
pub struct Planned {
    pub name: &'static str,
    pub rounds: u64,
    verify: Verify,
    /// Smallest size first. Never empty.
    pub cases: Vec<(Operation, Effort)>,
}

impl Plan {
    pub fn new(args: &Args, ranks: usize) -> Result<Self, Failure> {
        refuse_if(
            args.job.transport.capabilities().datagrams,
            "collectives need a reliable transport; use rc in place of ud",
        )?;
        let mut plan = Self::default();
        for &test in args.test.iter().flatten() {
            if plan.tests.iter().all(|planned| planned.name != test.name) {
                plan.add(test, args, ranks)?;
            }
        }
        plan.refuse_unused("--root", args.root.is_some(), Collective::has_root)?;
        plan.refuse_unused("--op", args.op.is_some(), Collective::reduces)?;
        plan.refuse_unused("--datatype", args.datatype.is_some(), Collective::reduces)?;
        Ok(plan)
    }

    fn add(&mut self, test: Test, args: &Args, ranks: usize) -> Result<(), Failure> {
        let reduction = Reduction {
            operator: args.op.unwrap_or_default(),
            datatype: args.datatype.unwrap_or_default(),
        };
        let call = Call {
            root: args.root.unwrap_or(0),
            reduction,
            spread: test.spread(),
            ..Call::new(test.collective().expect("coll finds only collectives"), ranks, 0)
        };
        let (mut cases, verify) = (Vec::new(), args.measure.verify);
        let has_library = args.job.settled_transport().capabilities().own_collectives;
        refuse_if(
            args.algorithm == Choice::Only(Algorithm::Library) && !has_library,
            "--algorithm library needs a --transport with collectives of its own, such as mpi",
        )?;
        let method = match (test.shape, test.style) {
            (_, Style::Own) => Method::CommonStart,
            (_, Style::Nccl) => Method::Queued,
            (Shape::NonBlocking(_), Style::Imb) => Method::NonBlocking(OverlapFormula::Imb),
            (Shape::NonBlocking(_), _) => Method::NonBlocking(OverlapFormula::Osu),
            _ => Method::AfterBarrier,
        };
        let on_nccl = args.job.transport.capabilities().gpu_collectives;
        let sizes = self.sizes(test, &call, args.measure.sizes.as_ref(), on_nccl);
        refuse_if(
            sizes.is_empty(),
            format_args!(
                "these sizes are too small for {} on {ranks} ranks; give larger --sizes",
                test.name
            ),
        )?;
        for size in sizes {
            let call = Call { size, ..call };
            call.validate().map_err(Failure::bad_input)?;
            let effort = args.measure.effort(test.effort(Op::Send, size, 1));
            cases.extend(
                args.algorithm
                    .algorithms(&call, has_library)
                    .into_iter()
                    .map(|algorithm| (Operation { call, algorithm, method, verify }, effort)),
            );
        }
        if cases.is_empty() {
            let (test, asked, known) = (test.name, args.algorithm.name(), algorithms(&test));
            return Err(Failure::bad_input(format_args!(
                "{test} has no {asked} algorithm, only {known}. Choose one of those, or another --test"
            )));
        }
        self.tests.push(Planned { name: test.name, rounds: args.measure.rounds, verify, cases });
        Ok(())
    }

    /// A reduction's sizes are rounded up to whole numbers.
    fn sizes(
        &mut self,
        test: Test,
        call: &Call,
        named: Option<&Sizes>,
        on_nccl: bool,
    ) -> Vec<usize> {
        if call.collective == Collective::Barrier {
            return vec![0];
        }
        let (first, last) = test.size_range();
        let asked = named.cloned().unwrap_or_else(|| Sizes::doubling(first, last)).0;
        if test.style == Style::Nccl {
            let mut sizes =
                Vec::from_iter(asked.iter().map(|&size| super::nccl::call_size(call, size)));
            if let Some(last) = sizes.iter().rposition(|&size| size == 0) {
                let (name, size) = (test.name, text::size(asked[last] as u64));
                self.notes.push(format!(
                    "in {name}, sizes up to {size} are left out: they are too small for {} ranks",
                    call.ranks
                ));
            }
            sizes.dedup();
            sizes.retain(|&size| size > 0);
            return sizes;
        }
        let equal_parts = on_nccl && call.collective == Collective::ReduceScatter;
        let unit = call.unit() * if equal_parts { call.ranks } else { 1 };
        let mut sizes: Vec<_> = asked.iter().map(|size| size.next_multiple_of(unit)).collect();
        let note = format!("reductions round sizes up to multiples of {unit} bytes");
        if named.is_some() && sizes != asked && !self.notes.contains(&note) {
            self.notes.push(note);
        }
        sizes.dedup();
        sizes
    }

    fn refuse_unused(
        &self,
        option: &str,
        given: bool,
        applies: fn(Collective) -> bool,
    ) -> Result<(), Failure> {
        let used = self.tests.iter().any(|planned| applies(planned.cases[0].0.call.collective));
        let users = Collective::ALL.into_iter().filter(|&collective| applies(collective));
        let users = text::join(users.map(Collective::name), ", ");
        refuse_if(given && !used, format_args!("{option} applies only to {users}"))
    }
}
