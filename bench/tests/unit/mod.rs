//! Tests that need the binary's own modules. They are compiled as a part of it.

mod all_ranks;
mod common_start;
mod datagrams;
mod imports;
mod manual;
mod one_sided;
mod pair;

/// Runs `timed`, which must not allocate.
#[track_caller]
fn without_allocating<R>(timed: impl FnOnce() -> R) -> R {
    let mut result = None;
    assert_eq!(allocation_counter::measure(|| result = Some(timed())).count_total, 0);
    result.unwrap()
}

/// The methods of `Transport` that no timed loop calls.
macro_rules! unconnected {
    () => {
        type Config = ();

        fn connect((): &(), _: &mut dyn fabbench_fabric::Mailbox, _: &[usize]) -> Result<Self> {
            unreachable!()
        }

        fn describe(&self) -> fabbench_fabric::Description {
            unreachable!()
        }

        fn register(&mut self, _: &mut fabbench_fabric::Buffer) -> Result<()> {
            Ok(())
        }
    };
}
use unconnected;
