//! The installed libraries, and how their discovery behaved when it was tried.

use fabbench_inventory::{Interface, Kind, Stack};
use itertools::Itertools;

use super::Exam;
use crate::addresses::or_none;
use crate::{Answer, Outcome, Probe, ProbeResult, Status};

/// Healthy discovery sleeps for about a tenth of a second, to calibrate a clock.
const SLOW_SECONDS: f64 = 1.0;
const PSM_WAY_OUT: &str = "Update libpsm2 (to 11.2.156 or later) and libfabric, or remove the PSM \
    libraries from hosts without that hardware; meanwhile set FI_PROVIDER to what you use, or to \
    ^psm,psm2";

impl<'a> Exam<'a> {
    pub(super) fn result(&self, probe: &Probe) -> Option<&'a ProbeResult> {
        self.host.probes.as_ref()?.iter().find(|result| result.probe == *probe)
    }

    pub(super) fn answer(&self, probe: &Probe) -> Option<&'a Answer> {
        match &self.result(probe)?.outcome {
            Outcome::Answered(answer) => Some(answer),
            _ => None,
        }
    }

    pub(super) fn has_kind(&self, kind: Kind) -> bool {
        self.inventory.devices.values().any(|device| device.kind == kind)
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
        let wanted = self.wants.interface.map(Interface::stack);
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
        if is_old && !self.has_kind(Kind::OmniPath) {
            let message = format!(
                "libpsm2 {} is old enough to wait 15 s for /dev/hfi1_0, which this host lacks, \
                 whenever libfabric or MPI starts",
                psm2.version()
            );
            self.warn("discovery", message, PSM_WAY_OUT);
        }
    }

    fn discovery(&mut self, stack: Stack, result: &ProbeResult) {
        let is_psm = matches!(stack, Stack::Psm2 | Stack::Psm);
        let reinstall = format!("Update or reinstall it: {}", stack.install_hint());
        let way_out = if is_psm || stack == Stack::Libfabric { PSM_WAY_OUT } else { &reinstall };
        let psm_failed = [Stack::Psm2, Stack::Psm].into_iter().any(|psm| {
            self.result(&Probe::Discover(psm)).is_some_and(|psm| psm.outcome.is_abnormal())
        });
        match &result.outcome {
            Outcome::Stalled | Outcome::Crashed(_) if stack == Stack::Libfabric && psm_failed => {
                self.skip(
                    "discovery",
                    "libfabric did not answer either, as it calls the PSM libraries",
                );
            }
            Outcome::Stalled if result.asleep_seconds < SLOW_SECONDS => self.warn(
                "discovery",
                format!(
                    "{stack} was still working after {:.0} s, without an answer",
                    result.seconds
                ),
                "If this host is overloaded, raise --timeout; if not, the library spins: update it",
            ),
            Outcome::Stalled => {
                let message =
                    format!("{stack} {}; every job that loads it will too", result.trouble());
                self.fail("discovery", message, way_out);
            }
            Outcome::Crashed(_) => {
                self.fail("discovery", format!("{stack} {}", result.trouble()), &reinstall);
            }
            Outcome::NotRun(_) => self.skip("discovery", format!("{stack} {}", result.trouble())),
            Outcome::Unloadable(_) if self.inventory.software.has(stack).is_none() => {}
            Outcome::Unloadable(_) => {
                let status = if self.usable.is_empty() { Status::Warn } else { Status::Fail };
                self.note(status, "discovery", format!("{stack} {}", result.trouble()), &reinstall);
            }
            _ if result.asleep_seconds >= SLOW_SECONDS => {
                let message = format!("{stack} is slow: discovery took {:.1} s", result.seconds);
                self.warn("discovery", message, way_out);
            }
            Outcome::Answered(answer) if stack == Stack::Libfabric => {
                self.pass("discovery", format!("libfabric offers {}", answer.names.join(", ")));
            }
            // A library may refuse for lack of its hardware; later checks judge whether that matters.
            Outcome::Answered(_) | Outcome::Refused(_) => {
                self.pass("discovery", format!("{stack} loads and answers without stalling"));
            }
        }
    }
}
