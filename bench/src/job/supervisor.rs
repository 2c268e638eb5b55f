//! Takes a job through its tests. With `--history`, it goes on without the hosts that are lost.

use super::{Job, Purpose};
use crate::cli::JobArgs;
use crate::control::{Fault, FaultKind, Launcher, OnFault};
use crate::exit::{Failure, FailureKind};
use crate::output::{Output, first_of};
use fabbench_inventory::Readiness;
use fabbench_launch::Placement;
use fabbench_results::{LostHost, text};
use std::collections::HashSet;

/// The most lost hosts, and the most failed measurements, that a message describes.
const MOST_DESCRIBED: usize = 8;

pub struct Supervisor<'a> {
    args: &'a JobArgs,
    placement: &'a Placement,
    command: &'a str,
    purpose: Purpose,
    pub on_fault: OnFault,
    job: Option<Job>,
    lost: Vec<LostHost>,
    /// Why measurements failed although their hosts are alive.
    failures: Vec<String>,
}

impl<'a> Supervisor<'a> {
    /// Runs `measure`, and then fails if anything was left unmeasured.
    pub fn run(
        args: &'a JobArgs,
        placement: &'a Placement,
        command: &'a str,
        purpose: Purpose,
        output: &mut Output,
        measure: impl FnOnce(&mut Self, &mut Output) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let on_fault = if output.in_history() { OnFault::Continue } else { OnFault::Abort };
        let (job, lost, failures) = Default::default();
        let mut this = Self { args, placement, command, purpose, on_fault, job, lost, failures };
        let result = measure(&mut this, output);
        let refused = |failure: &Failure| failure.kind == FailureKind::BadInput;
        let ranks_are_well = result.as_ref().err().is_none_or(refused) && this.failures.is_empty();
        let job = this.job.as_mut().filter(|job| ranks_are_well && job.launcher.lost.is_empty());
        let result = first_of(result, job.map_or(Ok(()), Job::finish));
        first_of(result, this.finish(output))
    }

    /// The job, which is started on first use. It may still count the ranks of lost hosts.
    pub fn job(&mut self) -> Result<&mut Job, Failure> {
        let job = match self.job.take() {
            Some(job) => job,
            None => self.start()?,
        };
        Ok(self.job.insert(job))
    }

    fn start(&mut self) -> Result<Job, Failure> {
        let placement = self.placement.without(|host| self.is_lost(host));
        let launcher = Launcher::start(&placement, self.command, self.args.timeout, self.on_fault)?;
        for failure in &launcher.unreached {
            let reason =
                format!("failed while {}: {}. {}", failure.phase, failure.cause, failure.remedy);
            self.lose(&failure.host, reason, false);
        }
        if launcher.ranks().len() < 2 && !self.lost.is_empty() {
            return Err(Failure::incomplete("too few hosts are left to measure anything"));
        }
        self.args.check_joined(&placement, launcher.ranks())?;
        let job = Job::new(self.args, launcher, self.purpose, self.on_fault)?;
        self.note_lost_ranks(&job);
        // A provider that the user named may need no adapter.
        let needs_adapter = job.capabilities().interface.is_some() && self.args.provider.is_none();
        if self.on_fault == OnFault::Continue && needs_adapter {
            self.note_unusable_adapters(&job);
        }
        Ok(job)
    }

    /// A host that answers but has no working port is as lost to the fabric as one that is down.
    fn note_unusable_adapters(&mut self, job: &Job) {
        let problem = |readiness| match readiness {
            Readiness::Usable(_) => None,
            Readiness::NoHardware => Some("no RDMA adapter was found".to_owned()),
            Readiness::Unusable(fault) => Some(format!("its adapter cannot be used: {fault}")),
        };
        let problems =
            Vec::from_iter(job.hosts.iter().map(|host| problem(host.inventory.readiness())));
        if problems.iter().filter(|problem| problem.is_none()).count() >= 2 {
            for (host, problem) in job.hosts.iter().zip(problems) {
                problem.into_iter().for_each(|problem| self.lose(&host.name, problem, true));
            }
        }
    }

    /// The first rank of each host that the user asked for, in order, or `None` if it is lost.
    pub fn first_ranks(&mut self) -> Result<Vec<Option<usize>>, Failure> {
        let hosts = self.job()?.hosts.iter().map(|host| (host.name.clone(), host.ranks[0]));
        let mut started = Vec::from_iter(hosts).into_iter().peekable();
        let mut names = Vec::from_iter(self.placement.hosts());
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(*name));
        let mut ranks = Vec::new();
        for name in names {
            // Ranks that joined by themselves have no names in the placement.
            let is_next = |(host, _): &(String, usize)| host == name || self.placement.is_joined();
            match started.next_if(is_next) {
                Some((host, rank)) => ranks.push(Some(rank).filter(|_| !self.is_lost(&host))),
                None if self.is_lost(name) => ranks.push(None),
                None => {}
            }
        }
        Ok(ranks)
    }

    /// Records the faults of a test's groups. Wrong arguments end the run.
    pub fn note(&mut self, faults: Vec<Option<Fault>>) -> Result<(), Failure> {
        if let Some(job) = self.job.take() {
            self.note_lost_ranks(&job);
            self.job = Some(job);
        }
        let faults = faults.into_iter().flatten();
        for failure in
            faults.filter(|fault| !matches!(fault.kind, FaultKind::Lost)).map(Failure::from)
        {
            if failure.kind == FailureKind::BadInput {
                return Err(failure);
            }
            self.failures.push(failure.message);
        }
        Ok(())
    }

    /// Runs a test that needs all of the job's ranks. Whenever a host is lost, the job is started
    /// again without it, and the test is repeated.
    pub fn on_all_ranks(
        &mut self,
        name: &str,
        mut test: impl FnMut(&mut Job) -> Result<Vec<Option<Fault>>, Failure>,
    ) -> Result<(), Failure> {
        loop {
            let hosts = Vec::from_iter(self.job()?.hosts.iter().map(|host| host.name.clone()));
            if hosts.iter().any(|host| self.is_lost(host)) {
                if self.placement.is_joined() || hosts.iter().all(|host| self.is_lost(host)) {
                    self.failures
                        .push(format!("{name} was not measured, since it needs all ranks"));
                    return Ok(());
                }
                self.job = None;
                continue;
            }
            let lost_before = self.lost.len();
            match test(self.job()?).and_then(|faults| self.note(faults)) {
                // The arguments were right for the whole job.
                Err(failure) if failure.kind == FailureKind::BadInput && lost_before > 0 => {
                    self.failures.push(format!("{name} cannot run on the other hosts: {failure}"));
                }
                result => result?,
            }
            if self.lost.len() == lost_before {
                return Ok(());
            }
        }
    }

    fn note_lost_ranks(&mut self, job: &Job) {
        for (&rank, fault) in &job.launcher.lost {
            self.lose(&job.host_of(rank).name, fault.to_string(), true);
            self.lose(job.label(rank), fault.to_string(), true);
        }
    }

    fn lose(&mut self, host: &str, reason: String, during_run: bool) {
        if !self.is_lost(host) {
            self.lost.push(LostHost { name: host.to_owned(), reason, during_run });
        }
    }

    fn is_lost(&self, host: &str) -> bool {
        self.lost.iter().any(|lost| lost.name == host)
    }

    fn finish(self, output: &mut Output) -> Result<(), Failure> {
        // The first two hosts are in every first measurement.
        if let Some(job) = self.job.as_ref().filter(|job| job.hosts.len() > 2) {
            output.amend(|info| job.describe_later_hosts(info))?;
        }
        if self.lost.is_empty() && self.failures.is_empty() {
            return Ok(());
        }
        output.begin(|| match &self.job {
            Some(job) => job.run_info(&()),
            None => fabbench_results::RunInfo::new(().into()),
        })?;
        output.amend(|info| info.lost_hosts.clone_from(&self.lost))?;
        let names = text::some_of(self.lost.iter().map(|host| &host.name), MOST_DESCRIBED);
        let headline = [
            (!self.lost.is_empty()).then(|| format!("{names} could not be measured")),
            (!self.failures.is_empty())
                .then(|| format!("{} failed", text::count(self.failures.len(), "measurement"))),
        ];
        let reasons = self.lost.iter().map(|host| format!("{}: {}", host.name, host.reason));
        let mut seen = HashSet::new();
        let failures = self.failures.iter().filter(|&why| seen.insert(why)).cloned();
        let details = reasons.take(MOST_DESCRIBED).chain(failures.take(MOST_DESCRIBED));
        let headline = text::join(headline.iter().flatten(), ", and ") + ".";
        Err(Failure::incomplete(text::join([headline].into_iter().chain(details), "\n")))
    }
}
