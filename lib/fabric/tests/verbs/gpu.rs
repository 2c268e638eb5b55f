//! GPU memory, on the stand-in CUDA driver. There the CPU faults on any device address.

use crate::*;
use fabbench_fabric::gpu::{Api, Gpu, GpuId};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::tcp::{self, Tcp};
use fabbench_fabric::{Access, Burst, ErrorKind, GpuBuffer, Lent, MemoryKind, Messaging, Rma};
use fabbench_model::{Host, Kind, isolated};

const GPU: GpuId = GpuId { api: Api::Cuda, ordinal: 0 };
const ON_GPU: &str = r#""gpu": {"api": "cuda", "ordinal": 0}"#;

fn gpu_host() -> Host {
    Host::new("a").with_gpus()
}

fn bytes_of(rank: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + rank + 1) as u8).collect()
}

fn contents(buffer: &Lent) -> Vec<u8> {
    let mut bytes = vec![0xff; buffer.len()];
    buffer.copy_out(0, &mut bytes).unwrap();
    bytes
}

/// Sends, writes, reads and adds, at sizes that would go inline or inside a completion, and above.
fn every_operation(rc: &mut RcTransport, mailbox: &mut ThreadMailbox) -> String {
    let (rank, peer) = (mailbox.rank(), [1 - mailbox.rank()]);
    for len in [1, 8, 32, 220, 70_000] {
        let [mut source, sink, fetched] = [(); 3].map(|()| rc.allocate_payload(len).unwrap());
        assert_eq!((sink.kind(), contents(&sink)), (MemoryKind::Gpu, vec![0; len]));
        source.copy_in(0, &bytes_of(rank, len)).unwrap();
        let exposed = rc.expose_payload(len).unwrap();
        let received = rc.recv(0, &sink, Burst::of(len)).unwrap();
        assert!(sink.copy_out(0, &mut [0]).is_err());
        let remote = exchange(mailbox, &peer, |_| exposed.remote()).unwrap()[0];
        rc.send(0, &source, Burst::of(len)).unwrap();
        rc.access(0, Access::Write, &source, Burst::of(len), &remote).unwrap();
        let sent = rc.access(0, Access::Read, &fetched, Burst::of(len), &remote).unwrap();
        rc.wait_sent(sent, deadline())
            .and_then(|()| rc.wait_received(received, deadline()))
            .unwrap();
        assert_eq!(contents(&sink), bytes_of(peer[0], len));
        assert_eq!(contents(&fetched), bytes_of(rank, len));
        if len == 8 {
            let sent = rc.access(0, Access::FetchAdd(1), &sink, Burst::of(8), &remote).unwrap();
            rc.wait_sent(sent, deadline()).unwrap();
            assert_eq!(contents(&sink), bytes_of(rank, len));
        }
        barrier(mailbox);
        let (mut written, mut expected) = (vec![0; len], bytes_of(peer[0], len));
        expected[0] += u8::from(len == 8);
        exposed.copy_out(0, &mut written).unwrap();
        assert_eq!(written, expected);
    }
    rc.describe().settings["gpu_registration"].clone()
}

fn registers_by(host: Host, way: &str) {
    let report = isolated(host, || {
        for more in ["", r#", "classic_posting": true"#, r#", "shared_receive_queue": true"#] {
            let ways = on_both_ends(&config(&format!("{ON_GPU}{more}")), every_operation);
            assert_eq!(ways, [way; 2]);
        }
    });
    report.assert_clean();
    assert_eq!(report.count(Kind::RegisteredOnGpu { dma_buf: way != "dma-buf" }), 0);
}

#[test]
fn dma_buf_comes_first() {
    registers_by(Host { peer_memory: true, ..gpu_host() }, "dma-buf");
}

#[test]
fn peer_memory_serves_an_adapter_without_dma_buf() {
    let host = gpu_host().device(0, |device| device.dma_buf = false);
    registers_by(Host { peer_memory: true, ..host }, "peer-memory");
}

#[test]
fn each_cause_of_a_failed_registration_is_named() {
    let host = Host::new("a").rails(4).with_gpus().device(3, |device| device.dma_buf = false);
    let host = host.gpu(0, |gpu| gpu.rdma = false).gpu(1, |gpu| gpu.dma_buf = false);
    isolated(host.gpu(2, |gpu| gpu.bar1_bytes = 4096), || {
        let on = |n| {
            let json =
                format!(r#""gpu": {{"api": "cuda", "ordinal": {n}}}, "device": "model{}""#, n % 4);
            refusal::<RcTransport>(&json)
        };
        assert_says(on(0), &["cuda:0", "does not support GPUDirect RDMA"]);
        assert_says(on(1), &["GPU's driver has no dma-buf", "no peer-memory module", "modprobe"]);
        assert_says(on(2), &["too little BAR1"]);
        assert_says(on(3), &["model3", "adapter's driver has no dma-buf", "no peer-memory module"]);
        assert_says(on(4), &["no GPU cuda:4", "cuda:3"]);
        for (option, name) in [("inline\": 8", "inline data"), ("huge_pages\": true", "huge pages")]
        {
            assert_says(refusal::<RcTransport>(&format!("{ON_GPU}, \"{option}")), &["GPU", name]);
        }
        assert_says(refusal::<UdTransport>(ON_GPU), &["UD cannot be used with GPU memory"]);
    })
    .assert_clean();
}

fn refuses_gpu_memory<T: Messaging>(config: &T::Config)
where
    T::Config: Sync,
{
    ThreadMailbox::run(2, TIMEOUT, |mailbox| {
        let mut transport: T = connect(config, mailbox).unwrap();
        let mut buffer = GpuBuffer::new(&Gpu::open(GPU).unwrap(), 8).unwrap();
        assert!(transport.register_gpu(&mut buffer).is_err());
        let mut buffer = buffer.lend();
        assert_eq!(
            transport.send(0, &buffer, Burst::of(8)).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert!(transport.recv(0, &buffer, Burst::of(8)).is_err());
        assert!(buffer.borrow_back().is_err() && buffer.copy_in(1, &[0; 8]).is_err());
        assert!(buffer.reclaim().is_err());
        barrier(mailbox);
    });
}

#[test]
fn transports_that_copy_with_the_cpu_refuse_it() {
    isolated(gpu_host(), || {
        refuses_gpu_memory::<Shm>(&shm::Config::default());
        refuses_gpu_memory::<Tcp>(&tcp::Config::loopback());
        refuses_gpu_memory::<RcTransport>(&Config::default());
    })
    .assert_clean();
}

#[test]
fn a_queue_pair_that_sends_inline_finds_no_key_for_it() {
    isolated(gpu_host(), || {
        on_both_ends(&Config::default(), |plain: &mut RcTransport, mailbox| {
            let mut other: RcTransport = connect(&config(ON_GPU), mailbox).unwrap();
            let refused = plain.send(0, &other.allocate_payload(8).unwrap(), Burst::of(8));
            assert_says(refused.unwrap_err(), &["not registered"]);
        });
    })
    .assert_clean();
}

/// Proves that the tests above would notice a copy by the CPU.
#[test]
#[should_panic(expected = "SIGSEGV")]
fn the_stand_in_faults_on_an_access_by_the_cpu() {
    isolated(gpu_host(), || {
        on_both_ends(&config(ON_GPU), |rc: &mut RcTransport, _| {
            let exposed = rc.expose_payload(8).unwrap();
            // SAFETY: none is needed. The read is meant to end this copy of the process.
            unsafe { (exposed.remote().address as *const u8).read_volatile() }
        });
    });
}

#[test]
fn a_real_gpu_keeps_what_is_copied_in() {
    let gpu = Gpu::open(GPU);
    fabbench_testkit::require_gpu!(gpu.is_ok(), "an NVIDIA GPU");
    let (mut buffer, bytes) = (GpuBuffer::new(&gpu.unwrap(), 70_001).unwrap(), bytes_of(0, 70_000));
    buffer.copy_in(1, &bytes).unwrap();
    assert_eq!(contents(&buffer.lend()), [&[0], &bytes[..]].concat());
}
