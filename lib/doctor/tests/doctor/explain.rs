use fabbench_doctor::{Status, diagnose, explain, known_messages, recognise};
use fabbench_mockhost::MockHost;

use crate::read;

fn names(output: impl Into<Vec<u8>>) -> Vec<&'static str> {
    recognise(output.into()).iter().map(|found| &*found.known.name).collect()
}

#[test]
fn the_well_known_failures_are_recognised() {
    for (line, name) in [
        ("n1.77hfi_wait_for_device: The /dev/hfi1_0 device failed to appear", "psm-device-wait"),
        ("[3] ibv_modify_qp(2rtr) failed, errno 22", "modify-qp"),
        ("Missing hostname or invalid host/port description in business card", "business-card"),
        ("UCX ERROR no active messages transport to <no debug data>", "ucx-no-transport"),
        ("n4.9 can't open /dev/ipath, network down (err=26)", "psm-contexts"),
        ("fi_getinfo: -61", "ofi-no-provider"),
        ("MPIDI_OFI_mpi_init_hook: OFI addrinfo() failed", "ofi-no-provider"),
        ("n1.5PSM2 no hfi units are available (err=23)", "psm2-no-unit"),
    ] {
        assert_eq!(names(format!("starting\r\n{line}\r\n{line}\n")), [name]);
        assert_eq!(names(line.replace(' ', "\u{a0}")), [name]);
        assert_eq!(names(line.to_uppercase()), [name]);
        assert_eq!(names(Vec::from_iter(line.encode_utf16().flat_map(u16::to_le_bytes))), [name]);
    }
}

#[test]
fn every_entry_names_checks_that_the_manual_lists() {
    let manual = include_str!("../../../../docs/troubleshooting.md");
    for check in known_messages().iter().flat_map(|known| &known.checks) {
        assert!(manual.contains(&format!("| `{check}` |")), "{check}");
    }
}

#[test]
fn a_message_is_confirmed_only_by_a_failing_check() {
    let host = MockHost::infiniband(1);
    let messages = recognise(b"a\nb\nCouldn't allocate MR\x1b[2J\n".to_vec());
    let explained = || explain(&messages, diagnose(&[read(&host, &[])])).remove(0);
    assert_eq!(explained().status, Status::Warn);
    host.memlock(65536);
    let confirmed = explained();
    assert_eq!(confirmed.status, Status::Fail);
    assert!(confirmed.message.starts_with("line 3, \"Couldn't allocate MR\""), "{confirmed}");
    assert!(confirmed.message.ends_with("Confirmed by: memlock"), "{confirmed}");
}

#[test]
fn unknown_text_is_called_unknown() {
    let checks = explain(&recognise(b"Segmentation fault\n\xff".to_vec()), Vec::new());
    assert_eq!(checks.len(), 1);
    assert!(checks[0].status == Status::Skip && checks[0].message.contains("unknown"));
}
