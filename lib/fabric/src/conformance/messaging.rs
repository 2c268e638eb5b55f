//! What [`Messaging`] promises.

use super::{Check, Context, ensure, pattern, run};
use crate::{Burst, Mailbox, Messaging, Received, Result};

/// Runs this rank's half of the messaging checks, and returns their names.
pub fn messaging<T: Messaging>(
    config: &T::Config,
    mailbox: &mut dyn Mailbox,
) -> Result<Vec<&'static str>> {
    run(config, mailbox, &messaging_checks::<T>())
}

/// The checks that [`messaging`] runs.
pub fn messaging_checks<T: Messaging>() -> Vec<Check<T>> {
    vec![
        Check::new("every size arrives whole, and nothing beside it changes", every_size),
        Check::new("messages keep their order through full queues", order_through_full_queues),
        Check::new("small and large messages keep their order", mixed_sizes),
        Check::new("links are independent", independent_links),
        Check::new("a buffer in flight cannot be reclaimed", no_early_reclaim),
        Check::new("a sent buffer can be reused at once", reuse_after_completion),
        Check::new("a post outside its buffer or links is refused", bounds),
    ]
}

/// Both ranks send `bursts` from a patterned buffer, and receive them into a zeroed one.
fn both_ways<T: Messaging>(
    context: &mut Context<'_, T>,
    capacity: usize,
    sends: &[Burst],
    receives: &[Burst],
) -> Result<()> {
    let mut source = context.buffer_with(&pattern(context.rank(), capacity))?;
    let mut sink = context.transport.allocate(capacity)?.lend();
    let (mut sent, mut received) = Default::default();
    for &burst in receives {
        received = context.transport.recv(0, &sink, burst)?;
    }
    context.barrier()?;
    for &burst in sends {
        sent = context.transport.send(0, &source, burst)?;
    }
    context.transport.wait_received(received, context.deadline())?;
    context.transport.wait_sent(sent, context.deadline())?;
    source.borrow_back()?;

    let expected = context.expected_bytes(capacity, receives);
    ensure(sink.borrow_back()? == expected, format_args!("wrong bytes after {receives:?}"))
}

fn every_size<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    let around_powers = (7..=16).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let mut offset = 0;
    let place = |len| {
        offset += len + 3;
        Burst::of(len).at(offset - len)
    };
    let bursts: Vec<_> =
        (0..=65).chain(around_powers).chain([1 << 20, 4 << 20]).map(place).collect();
    bursts.chunks(32).try_for_each(|some| {
        let shifted: Vec<_> =
            some.iter().map(|burst| burst.at(burst.offset - some[0].offset + 1)).collect();
        let capacity = shifted.iter().map(|burst| burst.offset + burst.len + 1).max().unwrap_or(0);
        both_ways(context, capacity, &shifted, &shifted)
    })
}

fn order_through_full_queues<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    [8, 300].into_iter().try_for_each(|len| {
        let all = Burst::of(len).times(3000).spaced(len);
        both_ways(
            context,
            3000 * len,
            &[all.times(1), all.at(len).times(2999)],
            &[all.times(700), all.at(700 * len).times(2300)],
        )
    })
}

fn mixed_sizes<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    let lens = [100_000, 1, 0, 70_000, 40, 5000, 0, 100_000, 8];
    let bursts: Vec<_> =
        lens.iter().enumerate().map(|(index, &len)| Burst::of(len).at(index * 100_000)).collect();
    both_ways(context, lens.len() * 100_000, &bursts, &bursts)
}

fn independent_links<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    let source = context.buffer_with(&[1, 2])?;
    let mut sink = context.buffer_with(&[0, 0])?;
    let received = [
        context.transport.recv(0, &sink, Burst::of(1))?,
        context.transport.recv(1, &sink, Burst::of(1).at(1))?,
    ];
    for link in [1, 0] {
        let early = context.transport.poll_received(received[link])?;
        ensure(!early, "a receive completed before its message was sent")?;
        context.barrier()?;
        let sent = context.transport.send(link, &source, Burst::of(1).at(link))?;
        context.transport.wait_received(received[link], context.deadline())?;
        context.transport.wait_sent(sent, context.deadline())?;
    }
    ensure(sink.borrow_back()? == [1, 2], "a message crossed to another link")
}

fn no_early_reclaim<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    let source = context.buffer_with(&[5; 8])?;
    let mut sink = context.buffer_with(&[0; 8])?;
    let both = context.transport.recv(0, &sink, Burst::of(8).times(2))?;
    for received in [Received { count: both.count - 1, ..both }, both] {
        ensure(sink.borrow_back().is_err(), "a buffer came back with a receive still posted")?;
        context.barrier()?;
        let sent = context.transport.send(0, &source, Burst::of(8))?;
        context.transport.wait_received(received, context.deadline())?;
        context.transport.wait_sent(sent, context.deadline())?;
    }
    ensure(sink.reclaim().is_ok_and(|buffer| *buffer == [5; 8]), "a buffer did not come back")
}

fn reuse_after_completion<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    // Two messages a round, since a device may treat the one that is not signalled differently.
    let (len, rounds) = (20_000, 16);
    let mut source = context.transport.allocate(len)?.lend();
    let mut sink = context.transport.allocate(2 * len * rounds)?.lend();
    let received =
        context.transport.recv(0, &sink, Burst::of(len).times(2 * rounds as u64).spaced(len))?;
    context.barrier()?;
    for round in 0..rounds {
        source.borrow_back()?.copy_from_slice(&pattern(round, len));
        let sent = context.transport.send(0, &source, Burst::of(len).times(2))?;
        context.transport.wait_sent(sent, context.deadline())?;
    }
    context.transport.wait_received(received, context.deadline())?;
    let intact = sink
        .borrow_back()?
        .chunks(len)
        .enumerate()
        .all(|(message, bytes)| bytes == pattern(message / 2, len));
    ensure(intact, "a send completed while its buffer was still being read")
}

fn bounds<T: Messaging>(context: &mut Context<'_, T>) -> Result<()> {
    let mut buffer = context.buffer_with(&[0; 64])?;
    for burst in [
        Burst::of(65),
        Burst::of(1).at(64),
        Burst::of(8).times(9).spaced(8),
        Burst::of(2).at(usize::MAX),
    ] {
        let refused = context.transport.send(0, &buffer, burst).is_err()
            && context.transport.recv(0, &buffer, burst).is_err();
        ensure(refused, format_args!("{burst:?} was accepted for 64 bytes"))?;
    }
    ensure(
        context.transport.send(2, &buffer, Burst::of(1)).is_err(),
        "a third of two links took a send",
    )?;
    buffer.borrow_back().map(drop)
}
