//! What [`Rma`] promises.

use super::{Check, Context, Outcome, ensure, pattern, run};
use crate::transport::poll_until;
use crate::{Access, Burst, ErrorKind, Exposed, Lent, Mailbox, Remote, Result, Rma};

/// Runs this rank's half of the one-sided checks, and returns their names.
pub fn rma<T: Rma>(config: &T::Config, mailbox: &mut dyn Mailbox) -> Result<Vec<&'static str>> {
    run(config, mailbox, &rma_checks::<T>())
}

/// The checks that [`rma`] runs.
pub fn rma_checks<T: Rma>() -> Vec<Check<T>> {
    vec![
        Check::new("writes change their bytes and no others", writes),
        Check::new("reads fetch their bytes and no others", reads),
        Check::new("a notification follows its write, in order with messages", notifications),
        Check::new("each addition sees a different former value", fetch_add),
        Check::new("a swap happens only when it is expected", compare_swap),
        Check::new("an access outside either buffer is refused", bounds),
    ]
}

const CAPACITY: usize = 400_000;

/// Empty, inline and long messages, and more than a queue holds, both spaced and repeated.
const BURSTS: [Burst; 7] = [
    Burst::of(1).at(1),
    Burst::of(0).at(4),
    Burst::of(8).at(8).times(200),
    Burst::of(9).at(24).times(3),
    Burst::of(7).at(100).times(300).spaced(9),
    Burst::of(4097).at(5000).times(5).spaced(5000),
    Burst::of(300_001).at(50_000),
];

/// Exposes a copy of `bytes`, and learns where the other rank's is.
fn expose<T: Rma>(context: &mut Context<'_, T>, bytes: &[u8]) -> Result<(Exposed, Remote)> {
    let mut buffer = context.transport.allocate_unregistered(bytes.len())?;
    buffer.copy_from_slice(bytes);
    let exposed = context.transport.expose(buffer)?;
    let remote = context.exchange(&exposed.remote())?;
    Ok((exposed, remote))
}

/// Posts `bursts` and waits for them.
fn complete<T: Rma>(
    context: &mut Context<'_, T>,
    access: Access,
    local: &Lent,
    bursts: &[Burst],
    remote: &Remote,
) -> Result<()> {
    let mut sent = Default::default();
    for &burst in bursts {
        sent = context.transport.access(0, access, local, burst, remote)?;
    }
    context.transport.wait_sent(sent, context.deadline())
}

fn writes<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let mut source = context.buffer_with(&pattern(context.rank(), CAPACITY))?;
    let (exposed, remote) = expose(context, &vec![0; CAPACITY])?;
    complete(context, Access::Write, &source, &BURSTS, &remote)?;
    source.borrow_back()?;
    context.barrier()?;
    let expected = context.expected_bytes(CAPACITY, &BURSTS);
    if !context.transport.complete_writes_have_arrived() {
        let mut seen = vec![0; CAPACITY];
        poll_until(context.deadline(), "a write by the other rank", || {
            context.transport.progress()?;
            exposed.copy_out(0, &mut seen).map(|()| seen == expected)
        })?;
    }
    ensure(*exposed.revoke()? == expected, "wrong bytes after writes")
}

fn reads<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let mut sink = context.transport.allocate(CAPACITY)?.lend();
    let (_exposed, remote) = expose(context, &pattern(context.rank(), CAPACITY))?;
    complete(context, Access::Read, &sink, &BURSTS, &remote)?;
    context.barrier()?;
    ensure(
        sink.borrow_back()? == context.expected_bytes(CAPACITY, &BURSTS),
        "wrong bytes after reads",
    )
}

fn notifications<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let notifying = Burst::of(5000).at(10).times(20).spaced(5001);
    let (silent, message) = (Burst::of(1).at(4), Burst::of(3));
    let source = context.buffer_with(&pattern(context.rank(), CAPACITY))?;
    let mut sink = context.buffer_with(&[0; 3])?;
    let all_notified = context.transport.recv(0, &sink, Burst::of(0).times(notifying.count))?;
    let received = context.transport.recv(0, &sink, message)?;
    let (exposed, remote) = expose(context, &vec![0; CAPACITY])?;
    context.transport.access(0, Access::WriteNotify, &source, notifying, &remote)?;
    context.transport.access(0, Access::Write, &source, silent, &remote)?;
    let sent = context.transport.send(0, &source, message)?;

    context.transport.wait_received(all_notified, context.deadline())?;
    let mut seen = vec![0; CAPACITY];
    exposed.copy_out(notifying.offset, &mut seen[notifying.offset..])?;
    ensure(
        seen == context.expected_bytes(CAPACITY, &[notifying]),
        "a notification came before its write",
    )?;
    context.transport.wait_received(received, context.deadline())?;
    context.transport.wait_sent(sent, context.deadline())?;
    context.barrier()?;
    ensure(
        sink.borrow_back()? == context.expected_bytes(3, &[message]),
        "the message after the notifications is wrong",
    )
}

/// Runs `count` atomics on a word that starts at 100. Returns the former values and the last value,
/// or nothing if the transport refuses the operation as unsupported.
fn atomics<T: Rma>(
    context: &mut Context<'_, T>,
    access: Access,
    count: u64,
) -> Result<Option<(Vec<u64>, u64)>> {
    let mut former = context.transport.allocate(8 * count as usize)?.lend();
    let (exposed, remote) = expose(context, &100u64.to_ne_bytes())?;
    let outcome =
        complete(context, access, &former, &[Burst::of(8).times(count).spaced(8)], &remote);
    if let Err(error) = &outcome
        && error.kind() == ErrorKind::Unsupported
    {
        context.outcome = Outcome::Unsupported(error.cause().to_owned());
        return Ok(None);
    }
    outcome.and_then(|()| context.barrier())?;
    let words =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
    Ok(Some((words(former.borrow_back()?), words(&exposed.revoke()?)[0])))
}

fn fetch_add<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let Some((mut former, last)) = atomics(context, Access::FetchAdd(3), 200)? else {
        return Ok(());
    };
    former.sort_unstable();
    ensure(last == 700 && former.into_iter().eq((100..700).step_by(3)), "additions were lost")
}

fn compare_swap<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let chain = atomics(context, Access::CompareSwap { expected: 100, new: 101 }, 200)?;
    ensure(chain.is_none_or(|got| got == ((100..300).collect(), 300)), "a chain of swaps broke")?;
    let miss = atomics(context, Access::CompareSwap { expected: 7, new: 8 }, 1)?;
    ensure(miss.is_none_or(|got| got == (vec![100], 100)), "an unexpected word was swapped")
}

fn bounds<T: Rma>(context: &mut Context<'_, T>) -> Result<()> {
    let (short, long) = (context.buffer_with(&[0; 16])?, context.buffer_with(&[0; 64])?);
    let (_exposed, remote) = expose(context, &[0; 32])?;
    for (access, local, burst) in [
        (Access::Write, &short, Burst::of(17)),
        (Access::Write, &long, Burst::of(33)),
        (Access::Read, &long, Burst::of(8).times(5).spaced(8)),
        (Access::FetchAdd(1), &long, Burst::of(16)),
    ] {
        let refused = context.transport.access(0, access, local, burst, &remote).is_err();
        ensure(refused, format_args!("{access:?} of {burst:?} was accepted"))?;
    }
    Ok(())
}
