//! Exchanges verified messages between this project's RC queue pair and one of the `ibverbs` crate,
//! on soft-RoCE under each kernel of the lab.

use anyhow::{Context, Result, ensure};
use fabbench_fabric::verbs::{self, state::Reliable, *};
use fabbench_fabric::{Buffer, Burst};
use fabbench_lab::{Guests, Kernel};
use std::time::{Duration, Instant};

const SIZES: [usize; 7] = [1, 8, 220, 221, 4096, 4097, 1 << 20];
const TIMEOUT: Duration = Duration::from_secs(120);

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some("here") {
        return [false, true].into_iter().try_for_each(exchange);
    }
    let guests = Guests::boot(&Kernel::ALL)?;
    for host in guests.hosts() {
        let command = format!("uname -r && {:?} here", std::env::current_exe()?);
        print!("{}", guests.run(host, &command, TIMEOUT)?.checked()?);
    }
    Ok(())
}

/// Sends each size to the other crate's queue pair, which checks it and returns it inverted.
fn exchange(classic_posting: bool) -> Result<()> {
    let port = Port::choose(&verbs::ports()?, &Config::default())?;
    let path = Path::between(&port, &port, true)?;
    let device = Device::open(&port.device)?;
    let domain = ProtectionDomain::new(&device)?;
    let mut completions = CompletionQueue::new(&device, 1024)?;
    let options = QueueOptions { classic_posting, exact_lengths: true, ..Default::default() };
    let ours = QueuePair::<Reliable, _>::new(&domain, &mut completions, None, &options)?;

    let context = ibverbs::devices()?.get(0).context("no device")?.open()?;
    let (their_domain, their_completions) = (context.alloc_pd()?, context.create_cq(16, 0)?);
    let theirs = their_domain
        .create_qp(&their_completions, &their_completions, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(path.gids.context("not a RoCE port")?.0.index.into())
        .set_rq_psn(ours.endpoint().secret)
        .build()?;
    let far = theirs.endpoint();
    let mut theirs =
        theirs.handshake(ibverbs::QueuePairEndpoint { num: ours.endpoint().number, ..far })?;
    let far = Endpoint { number: far.num, secret: 0, reads: 1, atomics: false };
    let mut ours = ours.init(&path)?.ready_to_receive(&path, far)?.ready_to_send()?;

    for (len, round) in SIZES.into_iter().zip(1..) {
        let message: Vec<u8> = (0..len).map(|at| (at % 251 + 1) as u8).collect();
        let mut buffer = Buffer::new(2 * len)?;
        domain.register(&mut buffer, MemoryOptions::default())?;
        buffer[..len].copy_from_slice(&message);
        let (mut buffer, mut echo) = (buffer.lend(), their_domain.allocate::<u8>(len)?);

        ours.receives().context("no receive queue")?.post(&buffer, Burst::of(len).at(len))?;
        // SAFETY: `echo` is left alone until the receive is complete.
        unsafe { theirs.post_receive(&mut echo, .., 0) }?;
        ours.send(&buffer, Burst::of(len))?;
        complete_one(&their_completions)?;
        ensure!(echo[..] == message, "{len} bytes reached the ibverbs crate changed");

        echo.iter_mut().for_each(|byte| *byte = !*byte);
        // SAFETY: `echo` is left alone until the send is complete.
        unsafe { theirs.post_send(&mut echo, .., 0) }?;
        complete_one(&their_completions)?;
        wait(|| {
            completions.poll(|_| ())?;
            Ok(ours.sends_done() == round
                && ours.receives().is_some_and(|queue| queue.done() == round))
        })?;
        ensure!(buffer.borrow_back()?[len..] == echo[..], "{len} bytes came back changed");
    }
    println!("{SIZES:?} bytes verified both ways (ibv_wr posting: {})", ours.posts_extended());
    Ok(())
}

fn complete_one(queue: &ibverbs::CompletionQueue<'_>) -> Result<()> {
    wait(|| {
        let mut entries = [ibverbs::ibv_wc::default()];
        let found = queue.poll(&mut entries)?;
        ensure!(found.iter().all(|entry| entry.is_valid()), "the peer failed: {found:?}");
        Ok(!found.is_empty())
    })
}

fn wait(mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while !ready()? {
        ensure!(Instant::now() < deadline, "a request did not complete");
        std::thread::yield_now();
    }
    Ok(())
}
