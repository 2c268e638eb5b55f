//! What libpsm2's error numbers and messages mean.

use crate::ErrorKind;
use fabbench_sys::psm2::psm2_error as E;

const PARTITION: &str = "Set PSM2_PKEY to a partition key of which all the hosts are full members";
const SHARED_MEMORY: &str =
    "Check that /dev/shm is writable and has room, and that all ranks of a host see the same one";
const CONTEXTS: &str = "The adapter's hardware contexts have run out: use fewer ranks a host, \
    or set PSM2_RANKS_PER_CONTEXT (at most 8) so that they share";

/// The class of an error, and the next step.
pub(super) fn meaning(code: E) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match code {
        E::PSM2_NO_MEMORY => (Exhausted, "Raise the job's limits on memory and locked memory"),
        E::PSM2_INIT_BAD_API_VERSION => (Unsupported, "Install libpsm2 10.2 or later"),
        E::PSM2_SHMEM_SEGMENT_ERR => (Connect, SHARED_MEMORY),
        E::PSM2_EP_NO_RESOURCES | E::PSM2_EP_NO_PORTS_AVAIL => (Exhausted, CONTEXTS),
        E::PSM2_EP_NO_DEVICE
        | E::PSM2_EP_UNIT_NOT_FOUND
        | E::PSM2_EP_DEVICE_FAILURE
        | E::PSM2_EP_NO_NETWORK => (
            Unavailable,
            "Check the port with `opainfo`, the permissions of /dev/hfi1_N, and `ulimit -l`",
        ),
        E::PSM2_TIMEOUT | E::PSM2_EPID_NETWORK_ERROR | E::PSM2_EPID_PATH_RESOLUTION => {
            (Connect, "Check that the peer is running, and on the same fabric and partition")
        }
        E::PSM2_EPID_UNREACHABLE | E::PSM2_EPID_UNKNOWN => {
            (Connect, "To reach another host, PSM2_DEVICES must include hfi")
        }
        E::PSM2_EPID_INVALID_PKEY => (Connect, PARTITION),
        E::PSM2_EPID_INVALID_MTU => (Connect, "Give PSM2_MTU the same value on every host"),
        E::PSM2_EPID_INVALID_VERSION => (Connect, "Install the same libpsm2 on every host"),
        E::PSM2_EP_INVALID_UUID_KEY | E::PSM2_EPID_INVALID_UUID_KEY => {
            (Connect, "Give every rank the same job key")
        }
        _ => (Transfer, "Run `fabbench doctor`; PSM2_TRACEMASK=0x3 makes the library say more"),
    }
}

/// Texts in the library's output, the most specific first, and their meanings.
const KNOWN_MESSAGES: [(&str, &str); 11] = [
    (
        "remote process' memory failed",
        "PSM2 could not copy from another rank, which has died or which ptrace rules protect: \
         for the second, set PSM2_KASSIST_MODE=none",
    ),
    (
        "hfi_wait_for_device",
        "An old libpsm2 waited for an Omni-Path adapter that is not there: upgrade it, or keep \
         libfabric from trying it with FI_PROVIDER=^psm2",
    ),
    (
        "no hfi units are",
        "PSM2 found no Omni-Path adapter with an active port: check it with `opainfo`",
    ),
    ("0 available contexts", CONTEXTS),
    ("can't open /dev/ipath", CONTEXTS),
    ("connecting to shm segment", SHARED_MEMORY),
    ("shared memory object", SHARED_MEMORY),
    ("valid pkey", PARTITION),
    ("set device pkey", PARTITION),
    ("Setting context pkey", PARTITION),
    (
        "Assertion failure at",
        "libpsm2 failed one of its own checks and aborted, often because another rank died first",
    ),
];

/// What it means if a rank that died or stalled wrote `stderr`, where libpsm2 had a part in that.
pub fn explain_output(stderr: &str) -> Option<&'static str> {
    KNOWN_MESSAGES.iter().find(|(sign, _)| stderr.contains(sign)).map(|(_, meaning)| *meaning)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_preferred_to_the_assertion_that_follows_it() {
        let assertion = "n1.42Assertion failure at ptl.c:152: nbytes == req->recv_msglen\n";
        let both = format!("n1.42Reading from remote process' memory failed.\n{assertion}");
        assert!(explain_output(&both).unwrap().contains("PSM2_KASSIST_MODE=none"));
        assert!(explain_output(assertion).unwrap().contains("its own checks"));
        assert_eq!(explain_output("Killed\n"), None);
    }

    #[test]
    fn a_verbs_partition_is_not_blamed_on_psm2() {
        assert_eq!(explain_output("ibv_modify_qp (port 1, pkey 0xffff at index 0)"), None);
        assert_eq!(explain_output("Couldn't set device pkey 0x8001"), Some(PARTITION));
    }
}
