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
fn numbers_are_decoded_in_any_sentence_about_the_fabric() {
    for (line, name) in [
        (
            "NET/IB : Got completion from peer 10.0.0.2<7> with error 4, opcode 12, len 5",
            "local-protection",
        ),
        (
            "Got completion from peer 10.0.0.2<7> with status=12 opcode=129 vendor err 129",
            "retry-exceeded",
        ),
        ("Got completion from peer x with status=IBV_WC_REM_ACCESS_ERR(10)", "remote-access"),
        (" Failed status 11: wr_id 0 syndrom 0x89", "remote-operation"),
        (
            "error polling CQ with status RECEIVER NOT READY RETRY EXCEEDED ERROR status number 13 for wr_id 1",
            "receiver-not-ready",
        ),
        ("non-zero status: 7 ibv_poll_cq failed, status: 5", "flushed"),
        ("our own program: wc.status=0x9", "remote-invalid-request"),
        ("[n1:mpi_rank_3][async_thread] Got FATAL event 3", "event-access"),
        ("NET/IB : mlx5_0:1 Got async event : port error", "event-port-down"),
        ("IB Async event on mlx5_1: GID table change on port 1", "event-gid-changed"),
        ("our own program could not start, errno=24", "EMFILE"),
        ("mlx5dv_devx_obj_create(QP) failed, syndrome 0x1: Remote I/O error", "EREMOTEIO"),
        ("fi_domain failed with -38", "ENOSYS"),
    ] {
        assert_eq!(names(line), [name], "{line}");
    }
}

#[test]
fn healthy_lines_and_other_programs_numbers_are_not_errors() {
    for line in [
        "srun: task 3 exited with status 12",
        "make failed with error 2: No such file or directory",
        "Got completion with status=0, and status=129",
        "NCCL INFO NET/Plugin : Plugin load returned 2 : No such file or directory, errno 2",
        "NCCL INFO dlvsym failed on ibv_reg_mr_iova2",
        "a transport error occurred; rdma buffers are reinvalidated",
    ] {
        assert_eq!(names(line), [""; 0], "{line}");
    }
}

#[test]
fn the_context_decides_why_memory_was_not_registered() {
    assert_eq!(names("ibv_reg_mr_iova2 failed with error Cannot allocate memory"), ["memlock"]);
    for output in [
        "allocated GPU buffer address at 0x1\nCouldn't allocate MR\n",
        "Couldn't allocate MR\nERRNO: Bad address.\n",
        "ibv_reg_mr failed, errno 14\n",
    ] {
        assert_eq!(names(output), ["gpu-registration"]);
    }
}

#[test]
fn an_errno_is_explained_with_the_message_on_its_line() {
    let output = b"Call to ibv_modify_qp failed with 110 Connection timed out".to_vec();
    let [check] = &explain(&recognise(output), Vec::new())[..] else { panic!() };
    assert!(check.message.contains("could not change state"), "{check}");
    assert!(check.message.contains("errno 110 (ETIMEDOUT): the peer did not answer"), "{check}");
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
