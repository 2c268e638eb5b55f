//! The cost of posting 8-byte receives and sends, one send a call, and polling their completions:
//! through raw `rdma-sys` calls, the safe wrappers and the `ibverbs` crate. The queue pair sends to
//! itself. Each time includes libmlx5 and the adapter model, on a link that takes no time and moves no data.

use criterion::{BenchmarkGroup, Criterion, measurement::WallTime};
use fabbench_fabric::verbs::{self, state::Reliable};
use fabbench_fabric::{Buffer, Burst};
use fabbench_model::{Fabric, Host};
use std::hint::black_box;
use std::process::{Command, ExitCode};
use std::ptr::null_mut;

type Group<'a> = BenchmarkGroup<'a, WallTime>;

fn main() -> ExitCode {
    if std::env::var_os("LD_PRELOAD").is_none() {
        let mut fabric = Fabric::new_in("/dev/shm".as_ref());
        let node = fabric.add(Host::new("a").without_data());
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(std::env::args().skip(1)).envs(node.env());
        return ExitCode::from(u8::from(!again.status().unwrap().success()));
    }
    let mut criterion = Criterion::default().configure_from_args();
    for window in [1, 64] {
        let mut group = criterion.benchmark_group(format!("{window} sends"));
        raw(&mut group, window);
        safe(&mut group, window);
        ibverbs_crate(&mut group, window);
    }
    ExitCode::SUCCESS
}

/// A request that is built once, and only the last of a window signalled.
fn raw(group: &mut Group<'_>, window: u64) {
    use rdma_sys::*;
    let mut bytes = [0u8; 8];
    // SAFETY: the model makes every object that is asked for, and touches no data.
    unsafe {
        let context = ibv_open_device(*ibv_get_device_list(null_mut()));
        let (domain, queue) =
            (ibv_alloc_pd(context), ibv_create_cq(context, 256, null_mut(), null_mut(), 0));
        let region = ibv_reg_mr(domain, bytes.as_mut_ptr().cast(), 8, 1);
        let mut wanted: ibv_qp_init_attr = std::mem::zeroed();
        (wanted.send_cq, wanted.recv_cq, wanted.qp_type) = (queue, queue, ibv_qp_type::IBV_QPT_RC);
        (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (128, 1);
        (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (128, 1);
        let pair = ibv_create_qp(domain, &mut wanted);
        connect_to_itself(pair);
        let mut scatter = ibv_sge { addr: bytes.as_ptr() as u64, length: 8, lkey: (*region).lkey };
        let (mut request, mut receive, mut entries): (ibv_send_wr, ibv_recv_wr, [ibv_wc; 65]) =
            std::mem::zeroed();
        (receive.sg_list, receive.num_sge) = (&mut scatter, 1);
        (request.sg_list, request.num_sge, request.opcode) =
            (&mut scatter, 1, ibv_wr_opcode::IBV_WR_SEND);
        group.bench_function("rdma-sys", |bencher| {
            bencher.iter(|| {
                for _ in 0..black_box(window) {
                    assert_eq!(ibv_post_recv(pair, &mut receive, &mut null_mut()), 0);
                }
                request.send_flags = 0;
                for _ in 1..black_box(window) {
                    assert_eq!(ibv_post_send(pair, &mut request, &mut null_mut()), 0);
                }
                request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
                assert_eq!(ibv_post_send(pair, &mut request, &mut null_mut()), 0);
                let found = ibv_poll_cq(queue, 65, entries.as_mut_ptr()) as usize;
                assert!(
                    found as u64 == window + 1
                        && entries[..found].iter().all(|entry| entry.status == 0)
                );
            });
        });
    }
}

/// # Safety
/// The queue pair is live, and in RESET.
unsafe fn connect_to_itself(pair: *mut rdma_sys::ibv_qp) {
    use rdma_sys::{ibv_qp_attr_mask as Mask, *};
    let to_init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
    let responder =
        Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
    let retries = Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY | Mask::IBV_QP_TIMEOUT;
    let steps = [
        (ibv_qp_state::IBV_QPS_INIT, to_init),
        (ibv_qp_state::IBV_QPS_RTR, path | responder),
        (ibv_qp_state::IBV_QPS_RTS, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC),
    ];
    // SAFETY: as the caller says. Zeros are valid attributes.
    unsafe {
        let mut attr: ibv_qp_attr = std::mem::zeroed();
        (attr.port_num, attr.ah_attr.port_num, attr.ah_attr.dlid) = (1, 1, 1);
        (attr.path_mtu, attr.dest_qp_num) = (ibv_mtu::IBV_MTU_4096, (*pair).qp_num);
        for (state, mask) in steps {
            attr.qp_state = state;
            assert_eq!(ibv_modify_qp(pair, &mut attr, (mask | Mask::IBV_QP_STATE).0 as i32), 0);
        }
    }
}

fn safe(group: &mut Group<'_>, window: u64) {
    let device = verbs::Device::open("model0").unwrap();
    let port = device.port(1).unwrap();
    let path = verbs::Path::between(&port, &port, true).unwrap();
    let domain = verbs::ProtectionDomain::new(&device).unwrap();
    let mut queue = verbs::CompletionQueue::new(&device, 256).unwrap();
    let options = verbs::QueueOptions {
        batch: 1,
        classic_posting: true,
        send_depth: 128,
        receive_depth: 128,
        ..Default::default()
    };
    let pair = verbs::QueuePair::<Reliable, _>::new(&domain, &mut queue, None, &options).unwrap();
    let itself = pair.endpoint();
    let pair = pair.init(&path).unwrap().ready_to_receive(&path, itself).unwrap();
    let (mut pair, mut buffer) = (pair.ready_to_send().unwrap(), Buffer::new(8).unwrap());
    domain.register(&mut buffer, Default::default()).unwrap();
    let buffer = buffer.lend();
    group.bench_function("fabbench", |bencher| {
        bencher.iter(|| {
            let burst = Burst::of(8).times(black_box(window));
            pair.receives().unwrap().post(&buffer, burst).unwrap();
            let sent = pair.send(&buffer, burst).unwrap();
            while pair.sends_done() < sent || pair.receives().unwrap().done() < sent {
                queue.poll(|_| ()).unwrap();
            }
        });
    });
}

/// This crate signals every send.
fn ibverbs_crate(group: &mut Group<'_>, window: u64) {
    let context = ibverbs::devices().unwrap().get(0).unwrap().open().unwrap();
    let (domain, queue) = (context.alloc_pd().unwrap(), context.create_cq(256, 0).unwrap());
    let mut builder = domain.create_qp(&queue, &queue, ibverbs::ibv_qp_type::IBV_QPT_RC);
    let pair = builder.set_max_send_wr(128).set_max_recv_wr(128).build().unwrap();
    let itself = pair.endpoint();
    let (mut pair, mut region) =
        (pair.handshake(itself).unwrap(), domain.allocate::<u8>(8).unwrap());
    let mut entries = [ibverbs::ibv_wc::default(); 128];
    group.bench_function("ibverbs", |bencher| {
        bencher.iter(|| {
            for _ in 0..black_box(window) {
                // SAFETY: the region is never touched.
                unsafe {
                    pair.post_receive(&mut region, .., 0).unwrap();
                    pair.post_send(&mut region, .., 0).unwrap();
                }
            }
            let found = queue.poll(&mut entries).unwrap();
            assert!(found.len() as u64 == 2 * window && found.iter().all(|entry| entry.is_valid()));
        });
    });
}
