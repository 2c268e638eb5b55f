//! The installed libraries, and how their discovery behaved when it was tried.

use fabbench_inventory::{Interface, Kind, Stack};
use itertools::Itertools;

use super::HostChecks;
use crate::addresses::or_none;
use crate::{Probe, ProbeOutput, ProbeResult, ProbeStatus, Status};

/// Healthy discovery sleeps for about a tenth of a second, to calibrate a clock.
const SLOW_SECONDS: f64 = 1.0;
const PSM_REMEDY: &str = "Update libpsm2 (to 11.2.156 or later) and libfabric, or remove the PSM \
    libraries from hosts without that hardware; meanwhile set FI_PROVIDER to what you use, or to \
    ^psm,psm2";

impl<'a> HostChecks<'a> {
    pub(super) fn result(&self, probe: &Probe) -> Option<&'a ProbeResult> {
        self.host.probes.as_ref()?.iter().find(|result| result.probe == *probe)
    }

    pub(super) fn answer(&self, probe: &Probe) -> Option<&'a ProbeOutput> {
        match &self.result(probe)?.status {
            ProbeStatus::Succeeded(answer) => Some(answer),
            _ => None,
        }
    }

    pub(super) fn libraries(&mut self) {
        self.installed();
        if self.host.probes.is_none() {
            return self.old_psm2();
        }
        for stack in Stack::ALL {
            if let Some(result) = self.result(&Probe::Discover(stack)) {
                self.discovery(stack, result);
            }
        }
    }

    fn installed(&mut self) {
        let software = &self.inventory.software;
        if !software.visible {
            return self.skip("library", "no library folder can be read");
        }
        let (present, absent): (Vec<_>, Vec<_>) =
            Stack::ALL.into_iter().partition(|stack| software.libraries.contains_key(stack));
        let with_version = |stack: &Stack| {
            let library = &software.libraries[stack];
            let own = self.answer(&Probe::Discover(*stack)).and_then(|a| a.version.as_deref());
            format!(
                "{stack} {}",
                library.package_version.as_deref().or(own).unwrap_or(library.version())
            )
        };
        let present = or_none(present.iter().map(with_version).join(", "));
        let absent = or_none(absent.iter().join(", "));
        self.pass("library", format!("installed: {present}; not installed: {absent}"));
        let wanted = self.requirements.interface.map(Interface::stack);
        if let Some(stack) = wanted.filter(|stack| !software.libraries.contains_key(stack))
            && !self.has_failed(&["hardware", "library"])
        {
            let message = format!("the transport needs {stack}, which is not installed");
            self.fail("library", message, &format!("Run {}", stack.install_hint()));
        }
    }

    /// Without a live probe, only the version can tell of the wait.
    fn old_psm2(&mut self) {
        let Some(psm2) = self.inventory.software.libraries.get(&Stack::Psm2) else { return };
        let is_old = psm2.version().starts_with("10.") || psm2.version() == "2.1";
        if is_old && !self.inventory.has_kind(Kind::OmniPath) {
            let message = format!(
                "libpsm2 {} is old enough to wait 15 s for /dev/hfi1_0, which this host lacks, \
                 whenever libfabric or MPI starts",
                psm2.version()
            );
            self.warn("discovery", message, PSM_REMEDY);
        }
    }

    fn discovery(&mut self, stack: Stack, result: &ProbeResult) {
        let is_psm = matches!(stack, Stack::Psm2 | Stack::Psm);
        let reinstall = format!("Update or reinstall it: {}", stack.install_hint());
        let remedy = if is_psm || stack == Stack::Libfabric { PSM_REMEDY } else { &reinstall };
        let psm_failed = [Stack::Psm2, Stack::Psm].into_iter().any(|psm| {
            self.result(&Probe::Discover(psm)).is_some_and(|psm| psm.status.stalled_or_crashed())
        });
        match &result.status {
            ProbeStatus::Stalled | ProbeStatus::Crashed(_)
                if stack == Stack::Libfabric && psm_failed =>
            {
                self.skip(
                    "discovery",
                    "libfabric did not answer either, as it calls the PSM libraries",
                );
            }
            ProbeStatus::Stalled if result.asleep_seconds < SLOW_SECONDS => self.warn(
                "discovery",
                format!(
                    "{stack} was still working after {:.0} s, without an answer",
                    result.seconds
                ),
                "If this host is overloaded, raise --timeout; if not, the library spins: update it",
            ),
            ProbeStatus::Stalled => {
                let message =
                    format!("{stack} {}; every job that loads it will too", result.describe());
                self.fail("discovery", message, remedy);
            }
            ProbeStatus::Crashed(_) => {
                self.fail("discovery", format!("{stack} {}", result.describe()), &reinstall);
            }
            ProbeStatus::NotRun(_) => {
                self.skip("discovery", format!("{stack} {}", result.describe()))
            }
            ProbeStatus::LoadFailed(_) if self.inventory.software.has(stack).is_none() => {}
            ProbeStatus::LoadFailed(_) => {
                let status = if self.usable.is_empty() { Status::Warn } else { Status::Fail };
                self.note(
                    status,
                    "discovery",
                    format!("{stack} {}", result.describe()),
                    &reinstall,
                );
            }
            _ if result.asleep_seconds >= SLOW_SECONDS => {
                let message = format!("{stack} is slow: discovery took {:.1} s", result.seconds);
                self.warn("discovery", message, remedy);
            }
            ProbeStatus::Succeeded(answer) if stack == Stack::Libfabric => {
                self.pass("discovery", format!("libfabric offers {}", answer.names.join(", ")));
            }
            // A library may refuse for lack of its hardware; later checks judge whether that matters.
            ProbeStatus::Succeeded(_) | ProbeStatus::Failed(_) => {
                self.pass("discovery", format!("{stack} loads and answers without stalling"));
            }
        }
    }
}
