//! What [`Datagram`] promises, on a path that loses nothing.

use super::{Check, Context, ensure, pattern, run};
use crate::transport::poll_until;
use crate::{Burst, Datagram, Mailbox, Result};

/// Runs this rank's half of the datagram checks, and returns their names.
///
/// The path must lose nothing while 16 datagrams are in flight.
pub fn datagram<T: Datagram>(
    config: &T::Config,
    mailbox: &mut dyn Mailbox,
) -> Result<Vec<&'static str>> {
    run(config, mailbox, &datagram_checks::<T>())
}

/// The checks that [`datagram`] runs.
pub fn datagram_checks<T: Datagram>() -> Vec<Check<T>> {
    vec![
        Check::new("every size arrives whole, with its number", every_size),
        Check::new("receives are posted again without end", many_rounds),
        Check::new("a datagram above the limit or outside its buffer is refused", bounds),
    ]
}

/// Both ranks send `burst`, and check what the other sent.
fn both_ways<T: Datagram>(
    context: &mut Context<'_, T>,
    link: usize,
    burst: Burst,
    first: u32,
) -> Result<()> {
    let capacity = burst.offset + burst.count as usize * burst.stride + burst.len;
    let mut source = context.buffer_with(&pattern(context.rank(), capacity))?;
    let sent = context.transport.send_datagrams(link, &source, burst, first)?;
    // Waiting first shows that what arrives meanwhile is kept.
    context.transport.wait_sent(sent, context.deadline())?;
    source.borrow_back()?;

    let mut arrived = Vec::new();
    poll_until(context.deadline(), "a datagram", || {
        context.transport.poll_datagrams(|one| {
            arrived.push((one.number.wrapping_sub(first), one.payload.to_vec()))
        })?;
        Ok(arrived.len() as u64 >= burst.count)
    })?;
    arrived.sort();
    let theirs = pattern(context.peer(), capacity);
    let payload =
        |index: u32| theirs[burst.offset + index as usize * burst.stride..][..burst.len].to_vec();
    let expected: Vec<_> = (0..burst.count as u32).map(|index| (index, payload(index))).collect();
    ensure(arrived == expected, format_args!("wrong numbers or bytes after {burst:?}"))?;
    context.barrier()
}

fn every_size<T: Datagram>(context: &mut Context<'_, T>) -> Result<()> {
    let most = context.transport.describe().max_message;
    [0, 1, 8, 63, 64, 65, 188, 189, 220, 221, most - 1, most].into_iter().try_for_each(|len| {
        both_ways(context, len % 2, Burst::of(len).at(3).times(4).spaced(len), u32::MAX - 1)
    })
}

fn many_rounds<T: Datagram>(context: &mut Context<'_, T>) -> Result<()> {
    (0..80).try_for_each(|round| {
        both_ways(context, 0, Burst::of(8).times(15).spaced(round % 2), round as u32 * 15)
    })
}

fn bounds<T: Datagram>(context: &mut Context<'_, T>) -> Result<()> {
    let above = context.transport.describe().max_message + 1;
    let mut buffer = context.transport.allocate(above)?.lend();
    for burst in [Burst::of(above), Burst::of(1).at(above)] {
        let refused = context.transport.send_datagrams(0, &buffer, burst, 0).is_err();
        ensure(refused, format_args!("{burst:?} was accepted"))?;
    }
    buffer.borrow_back().map(drop)
}
