//! Each fault shows as it would on hardware, and is never held against the program.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use fabbench_model::{Fault, Kind, Link, Stage, isolated};

use crate::support::*;

/// Gives the fault to rail 0 alone.
#[track_caller]
fn injected(fault: Fault, body: impl FnOnce()) {
    let report = isolated(two_rails().port(0, |port| port.faults.push(fault)), body);
    report.assert_clean();
    assert!(report.count(Kind::FaultInjected) > 0);
}

fn sysfs(rail: usize, file: &str) -> String {
    let root = env::var("FABBENCH_ROOT").unwrap();
    let path = Path::new(&root).join(format!("sys/class/infiniband/model{rail}/ports/1/{file}"));
    fs::read_to_string(path).unwrap().trim().to_owned()
}

fn only_this_step_is_refused(stage: Stage, state: State) {
    injected(Fault::RefuseTransition(stage), || {
        assert_eq!(
            [0, 1].map(|rail| Side::open(Setup::rc(rail)).bring_up()),
            [Some((state, libc::EINVAL)), None]
        );
    });
}

#[test]
fn init_is_refused() {
    only_this_step_is_refused(Stage::Init, State::IBV_QPS_INIT);
}

#[test]
fn ready_to_receive_is_refused() {
    only_this_step_is_refused(Stage::ReadyToReceive, State::IBV_QPS_RTR);
}

#[test]
fn ready_to_send_is_refused() {
    only_this_step_is_refused(Stage::ReadyToSend, State::IBV_QPS_RTS);
}

#[test]
fn retries_run_out_after_their_timeouts_and_the_rest_is_flushed() {
    injected(Fault::RetryExceeded { after: 1 }, || {
        let ((a, b), start) = (rc_pair(), Instant::now());
        assert_eq!([(); 3].map(|()| a.work(WRITE, 8, b.peer()).post()), [0; 3]);
        assert_eq!(
            [(); 3].map(|()| a.wait().status),
            [SUCCESS, RETRY_EXCEEDED, Status::IBV_WC_WR_FLUSH_ERR]
        );
        assert!(start.elapsed() >= Duration::from_nanos(3 * (4096 << 8)));
    });
}

#[test]
fn a_port_goes_down_in_both_directions() {
    injected(Fault::PortDown { after: 1 }, || {
        let ((a, b), (other_a, other_b)) = (rc_pair(), rc_pair());
        assert_eq!((a.run(WRITE, 8, b.peer()), sysfs(0, "state")), (SUCCESS, "4: ACTIVE".into()));
        assert_eq!(a.run(WRITE, 8, b.peer()), RETRY_EXCEEDED);
        assert_eq!(other_b.run(WRITE, 8, other_a.peer()), RETRY_EXCEEDED);
        assert_eq!([a.event(), other_a.event()], [Event::IBV_EVENT_PORT_ERR; 2]);
        assert_eq!(
            [a.port().state, b.port().state],
            [ibv_port_state::IBV_PORT_DOWN, ibv_port_state::IBV_PORT_ACTIVE]
        );
        assert_eq!([sysfs(0, "state"), sysfs(0, "counters/link_downed")], ["1: DOWN", "1"]);
    });
}

#[test]
fn only_long_messages_fail() {
    injected(Fault::FailAbove { bytes: 100 }, || {
        let (a, b) = rc_pair();
        assert_eq!(
            [100, 101].map(|length| a.run(WRITE, length, b.peer())),
            [SUCCESS, RETRY_EXCEEDED]
        );
    });
}

#[test]
fn every_third_datagram_is_lost() {
    injected(Fault::LoseDatagrams { every: 3 }, || {
        let (a, b) = ud_pair();
        let arrived = [(); 6].map(|()| {
            assert_eq!((b.receive(48), a.run(SEND, 8, b.peer())), (0, SUCCESS));
            b.poll().0
        });
        assert_eq!(arrived, [1, 1, 0, 1, 1, 0]);
    });
}

#[test]
fn one_byte_is_flipped_on_the_way() {
    injected(Fault::FlipByte { every: 2, min_bytes: 3 }, || {
        let (a, b) = rc_pair();
        a.write(0, &[1, 2, 3]);
        for (length, expected) in [(3, [1, 2, 3]), (2, [1, 2, 3]), (3, [1, 2, 3]), (3, [1, !2, 3])]
        {
            assert_eq!(
                (a.run(WRITE, length, b.peer()), b.read(0, 3)),
                (SUCCESS, expected.to_vec())
            );
        }
        assert_eq!(a.read(0, 3), [1, 2, 3]);
        b.write(0, &[4, 5, 6]);
        assert_eq!(
            [(); 2].map(|()| (a.run(READ, 3, b.peer()), a.read(1, 1)[0])),
            [(SUCCESS, 5), (SUCCESS, !5)]
        );
    });
}

#[test]
fn requests_complete_without_their_data() {
    injected(Fault::DropData, || {
        let (a, b) = rc_pair();
        a.write(0, &[1; 8]);
        b.receive(8);
        assert_eq!(
            [SEND, WRITE, READ, FETCH_ADD].map(|opcode| a.run(opcode, 8, b.peer())),
            [SUCCESS; 4]
        );
        assert_eq!((b.wait().byte_len, a.read(0, 8), b.read(0, 8)), (8, vec![1; 8], vec![0; 8]));
    });
}

#[test]
fn an_error_counter_grows_with_traffic() {
    injected(Fault::SymbolErrors { every: 2 }, || {
        let (a, b) = rc_pair();
        assert_eq!([(); 5].map(|()| a.run(WRITE, 8, b.peer())), [SUCCESS; 5]);
        assert_eq!([0, 1].map(|rail| sysfs(rail, "counters/symbol_error")), ["3", "0"]);
    });
}

#[test]
fn a_degraded_port_holds_back_traffic_both_ways_and_still_reports_its_rate() {
    isolated(two_rails().port(1, |port| port.bytes_per_second = Some(1_000_000)), || {
        let (a, b) = rc_pair();
        for opcode in [WRITE, READ] {
            let start = Instant::now();
            assert_eq!([(); 5].map(|()| a.work(opcode, 10_000, b.peer()).post()), [0; 5]);
            assert_eq!([(); 5].map(|()| a.wait().status), [SUCCESS; 5]);
            assert!(start.elapsed() >= Duration::from_millis(50));
        }
        assert_eq!((b.port().active_width, b.port().active_speed), (2, 32));
        assert_eq!(sysfs(1, "rate"), "100 Gb/sec (4X EDR)");
    })
    .assert_clean();
}

#[test]
fn ports_that_never_came_up_have_no_lid_and_carry_nothing() {
    let host = two_rails()
        .port(0, |port| port.link = Link::NoSubnetManager)
        .port(1, |port| port.link = Link::Down);
    isolated(host, || {
        let (a, b) = rc_pair();
        let seen = [a.port(), b.port()].map(|port| (port.state, port.lid, port.sm_lid));
        assert_eq!(
            seen,
            [(ibv_port_state::IBV_PORT_INIT, 0, 0), (ibv_port_state::IBV_PORT_DOWN, 0, 0)]
        );
        assert_eq!(
            [sysfs(0, "state"), sysfs(0, "lid"), sysfs(1, "phys_state")],
            ["2: INIT", "0x0", "2: Polling"]
        );
        assert_eq!(a.run(WRITE, 8, b.peer()), RETRY_EXCEEDED);
    })
    .assert_clean();
}

#[test]
fn a_small_device_reports_and_keeps_its_limits() {
    isolated(
        two_rails().device(0, |device| (device.max_request_bytes, device.atomics) = (320, false)),
        || {
            let side = Side::open(Setup::rc(0));
            let mut greedy = side.setup.with(|s| s.init.cap.max_inline_data = 256).init;
            assert_eq!(refusal(call!(ibv_create_qp(side.pd, &raw mut greedy))), libc::EINVAL);
            let mut device = ibv_device_attr::default();
            assert_eq!(call!(ibv_query_device(side.context, &raw mut device)), 0);
            assert_eq!(
                (device.atomic_cap, device.max_qp_rd_atom),
                (ibv_atomic_cap::IBV_ATOMIC_NONE, 16)
            );
        },
    )
    .assert_clean();
}
