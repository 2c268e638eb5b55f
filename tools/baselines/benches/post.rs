//! The cost of posting 8-byte sends, one a call, and polling their completion, through raw `rdma-sys`
//! calls, the safe wrappers and the `ibverbs` crate. Each time includes libmlx5 and the adapter model,
//! on a link that takes no time and moves no data. The queue pair sends to itself.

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
        let mut fabric = Fabric::new();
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
    // SAFETY: the null device makes every object that is asked for, needs no states and touches no data.
    unsafe {
        let context = ibv_open_device(*ibv_get_device_list(null_mut()));
        let (domain, queue) =
            (ibv_alloc_pd(context), ibv_create_cq(context, 128, null_mut(), null_mut(), 0));
        let region = ibv_reg_mr(domain, bytes.as_mut_ptr().cast(), 8, 0);
        let mut wanted: ibv_qp_init_attr = std::mem::zeroed();
        (wanted.send_cq, wanted.recv_cq, wanted.qp_type) = (queue, queue, ibv_qp_type::IBV_QPT_RC);
        (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (128, 1);
        let pair = ibv_create_qp(domain, &mut wanted);
        let mut scatter = ibv_sge { addr: bytes.as_ptr() as u64, length: 8, lkey: (*region).lkey };
        let (mut request, mut entry): (ibv_send_wr, ibv_wc) = std::mem::zeroed();
        (request.sg_list, request.num_sge, request.opcode) =
            (&mut scatter, 1, ibv_wr_opcode::IBV_WR_SEND);
        group.bench_function("rdma-sys", |bencher| {
            bencher.iter(|| {
                request.send_flags = 0;
                for _ in 1..black_box(window) {
                    assert_eq!(ibv_post_send(pair, &mut request, &mut null_mut()), 0);
                }
                request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
                assert_eq!(ibv_post_send(pair, &mut request, &mut null_mut()), 0);
                assert!(ibv_poll_cq(queue, 1, &mut entry) == 1 && entry.status == 0);
            });
        });
    }
}

fn safe(group: &mut Group<'_>, window: u64) {
    let device = verbs::Device::open("model0").unwrap();
    let port = device.port(1).unwrap();
    let path = verbs::Path::between(&port, &port, true).unwrap();
    let domain = verbs::ProtectionDomain::new(&device).unwrap();
    let mut queue = verbs::CompletionQueue::new(&device, 1024).unwrap();
    let options = verbs::QueueOptions { batch: 1, classic_posting: true, ..Default::default() };
    let pair = verbs::QueuePair::<Reliable, _>::new(&domain, &mut queue, None, &options).unwrap();
    let itself = pair.endpoint();
    let pair = pair.init(&path).unwrap().ready_to_receive(&path, itself).unwrap();
    let (mut pair, mut buffer) = (pair.ready_to_send().unwrap(), Buffer::new(8).unwrap());
    domain.register(&mut buffer, Default::default()).unwrap();
    let buffer = buffer.lend();
    group.bench_function("fabbench", |bencher| {
        bencher.iter(|| {
            pair.send(&buffer, Burst::of(8).times(black_box(window))).unwrap();
            let mut found = 0;
            queue.poll(|_| found += 1).unwrap();
            assert_eq!(found, 1);
        });
    });
}

/// This crate signals every send.
fn ibverbs_crate(group: &mut Group<'_>, window: u64) {
    let context = ibverbs::devices().unwrap().get(0).unwrap().open().unwrap();
    let (domain, queue) = (context.alloc_pd().unwrap(), context.create_cq(128, 0).unwrap());
    let mut builder = domain.create_qp(&queue, &queue, ibverbs::ibv_qp_type::IBV_QPT_RC);
    let pair = builder.set_max_send_wr(128).build().unwrap();
    let itself = pair.endpoint();
    let (mut pair, mut region) =
        (pair.handshake(itself).unwrap(), domain.allocate::<u8>(8).unwrap());
    let mut entries = [ibverbs::ibv_wc::default(); 64];
    group.bench_function("ibverbs", |bencher| {
        bencher.iter(|| {
            for _ in 0..black_box(window) {
                // SAFETY: the region is never touched.
                unsafe { pair.post_send(&mut region, .., 0) }.unwrap();
            }
            let found = queue.poll(&mut entries).unwrap();
            assert!(found.len() as u64 == window && found.iter().all(|entry| entry.is_valid()));
        });
    });
}
