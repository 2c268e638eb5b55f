//! Copies between this process and another, or itself, without the other's help.

use std::io;
use std::ops::Range;

/// A run of bytes in some process.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub length: u64,
}

impl Span {
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, length: bytes.len() as u64 }
    }

    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, length: bytes.len() as u64 }
    }
}

/// Why a copy failed.
pub enum Failure {
    ProcessGone,
    /// Registered memory has been unmapped, or cannot be written.
    BadMemory,
}

pub fn total(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.length).sum()
}

/// The parts of `spans` that hold these bytes of their concatenation.
pub fn slice(spans: &[Span], range: Range<u64>) -> Vec<Span> {
    let mut parts = Vec::new();
    let mut offset = 0;
    for span in spans {
        let (start, end) = (range.start.max(offset), range.end.min(offset + span.length));
        if start < end {
            parts.push(Span { address: span.address + start - offset, length: end - start });
        }
        offset += span.length;
    }
    parts
}

/// Copies `local` to `remote`, one span after another.
pub fn write(pid: u32, local: &[Span], remote: &[Span]) -> Result<(), Failure> {
    copy(libc::process_vm_writev, pid, local, remote)
}

/// Copies `remote` to `local`, one span after another.
pub fn read(pid: u32, local: &[Span], remote: &[Span]) -> Result<(), Failure> {
    copy(libc::process_vm_readv, pid, local, remote)
}

/// Whether the process still has memory, which a zombie does not.
pub fn is_alive(pid: u32) -> bool {
    let nowhere = Span { address: 0, length: 1 };
    !matches!(read(pid, &[Span::of_mut(&mut [0])], &[nowhere]), Err(Failure::ProcessGone))
}

type Call =
    unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

fn copy(call: Call, pid: u32, local: &[Span], remote: &[Span]) -> Result<(), Failure> {
    let vector = |span: &Span| libc::iovec {
        iov_base: span.address as *mut _,
        iov_len: span.length as usize,
    };
    let [here, there] = [local, remote].map(|spans| spans.iter().map(vector).collect::<Vec<_>>());
    // SAFETY: the kernel checks every address. What gets written is the caller's own buffer, or memory
    // that its process registered for the adapter to write.
    let copied = unsafe {
        call(pid as i32, here.as_ptr(), here.len() as u64, there.as_ptr(), there.len() as u64, 0)
    };
    if copied >= 0 {
        return if copied as u64 == total(local) { Ok(()) } else { Err(Failure::BadMemory) };
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::ESRCH) => Err(Failure::ProcessGone),
        Some(libc::EFAULT) => Err(Failure::BadMemory),
        _ => panic!(
            "the adapter model needs process_vm_readv and process_vm_writev on process {pid}: {error}"
        ),
    }
}
