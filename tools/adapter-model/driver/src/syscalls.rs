//! The C library's functions through which libibverbs reaches the kernel. A call that is not about
//! one of the model's files goes to the real kernel.
//!
//! Some of these are variadic in C. On x86-64 and aarch64 Linux, that changes nothing for integers.

use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_ulong, c_void};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::syscall;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::process::{Errno, NO_ROOM};
use crate::{kernel, port};

/// A character device that every system has. The made-up sysfs gives its number for each adapter.
const NODE: &CStr = c"/dev/full";
const NETLINK_RDMA: c_int = 20;

/// What a descriptor of the model stands for, with its id.
#[derive(Clone, Copy)]
pub enum File {
    Context(u32),
    AsyncEvents(u32),
    CompletionEvents(u32),
}

/// Takes no lock, because signal handlers and forked children also write and close.
static FILES: [AtomicU64; 1 << 16] = [const { AtomicU64::new(0) }; 1 << 16];

fn slot(fd: c_int) -> Option<&'static AtomicU64> {
    FILES.get(usize::try_from(fd).ok()?)
}

impl File {
    pub fn of(fd: c_int) -> Option<Self> {
        let code = slot(fd)?.load(Relaxed);
        let kinds = [Self::Context, Self::AsyncEvents, Self::CompletionEvents];
        Some(kinds[(code >> 32).checked_sub(1)? as usize](code as u32))
    }

    pub fn assign(self, fd: c_int) -> Result<c_int, Errno> {
        let (kind, id) = match self {
            Self::Context(id) => (1, id),
            Self::AsyncEvents(id) => (2, id),
            Self::CompletionEvents(id) => (3, id),
        };
        slot(fd).ok_or(NO_ROOM)?.store(kind << 32 | u64::from(id), Relaxed);
        Ok(fd)
    }
}

fn or_minus_one<T: From<i8>>(result: Result<T, Errno>) -> T {
    result.unwrap_or_else(|Errno(code)| {
        // SAFETY: this is the calling thread's own `errno`.
        unsafe { *libc::__errno_location() = code };
        T::from(-1)
    })
}

/// The N of `/dev/infiniband/uverbsN`.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn device_number(path: *const c_char) -> Option<usize> {
    // SAFETY: as the caller says.
    let path = unsafe { CStr::from_ptr(path.as_ref()?) };
    str::from_utf8(path.to_bytes().strip_prefix(b"/dev/infiniband/uverbs")?).ok()?.parse().ok()
}

/// Without RDMA netlink, libibverbs lists the devices of `SYSFS_PATH`, and never a real one.
#[unsafe(no_mangle)]
extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, NETLINK_RDMA) {
        return or_minus_one(Err(Errno(libc::EPROTONOSUPPORT)));
    }
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the rules of `stat`.
    unsafe {
        libc::fstatat(libc::AT_FDCWD, device_number(path).map_or(path, |_| NODE.as_ptr()), out, 0)
    }
}

/// The name of `stat` in programs built for glibc before 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the rules of `stat`.
    unsafe { stat(path, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller keeps the rules of `open`.
    unsafe {
        let Some(number) = device_number(path) else {
            return libc::openat(libc::AT_FDCWD, path, flags, mode);
        };
        let fd = libc::openat(libc::AT_FDCWD, NODE.as_ptr(), flags, mode);
        if fd < 0 {
            return fd;
        }
        let opened = kernel::open(number).and_then(|id| File::Context(id).assign(fd));
        or_minus_one(opened.inspect_err(|_| _ = close(fd)))
    }
}

/// Rust's programs open files by this name. A data counter is made as it is opened, as in sysfs,
/// since writing it after each request would cost more than the request.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller keeps the rules of `open64`, so `path` is null or a C string.
    let name = unsafe { path.as_ref().map(|start| CStr::from_ptr(start)) };
    let counter =
        name.and_then(|name| port::data_counter(OsStr::from_bytes(name.to_bytes()).as_ref()));
    let Some(words) = counter else {
        // SAFETY: as above.
        return unsafe { libc::openat(libc::AT_FDCWD, path, flags, mode) };
    };
    let file = memfd_create("counter", MemfdFlags::CLOEXEC).and_then(|file| {
        rustix::io::pwrite(&file, format!("{words}\n").as_bytes(), 0).map(|_| file.into_raw_fd())
    });
    or_minus_one(file.map_err(|error| Errno(error.raw_os_error())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    if File::of(fd).is_some() {
        slot(fd).inspect(|slot| slot.store(0, Relaxed));
    }
    // SAFETY: the caller gives up the descriptor.
    unsafe { syscall(libc::SYS_close, fd) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize {
    // SAFETY: the caller keeps the rules of `write`, and only libibverbs writes to a context.
    unsafe {
        match File::of(fd) {
            Some(File::Context(id)) => {
                or_minus_one(kernel::write(id, bytes).map(|()| length as isize))
            }
            _ => syscall(libc::SYS_write, fd, bytes, length) as isize,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, out: *mut c_void, length: usize) -> isize {
    let words = match File::of(fd) {
        Some(File::AsyncEvents(_)) => 2,
        Some(File::CompletionEvents(_)) => 1,
        // SAFETY: the caller keeps the rules of `read`.
        _ => return unsafe { syscall(libc::SYS_read, fd, out, length) as isize },
    };
    let length = length.min(words * size_of::<u64>());
    or_minus_one(kernel::next_event(fd).map(|event| {
        // SAFETY: the caller has room for `length` bytes, and the event has at least as many.
        unsafe { out.copy_from_nonoverlapping(event.as_ptr().cast(), length) };
        length as isize
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller keeps the rules of `ioctl`, and only libibverbs uses it on a context.
    unsafe {
        match File::of(fd) {
            Some(File::Context(id)) => or_minus_one(kernel::ioctl(id, argument).map(|()| 0)),
            _ => syscall(libc::SYS_ioctl, fd, request, argument) as c_int,
        }
    }
}

/// The adapter's registers are plain memory. The model reads the doorbell records instead.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: c_long,
) -> *mut c_void {
    let (flags, fd, offset) = match File::of(fd) {
        Some(_) => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        None => (flags, fd, offset),
    };
    let [protection, flags, fd] = [protection, flags, fd].map(c_long::from);
    // SAFETY: the caller keeps the rules of `mmap`.
    unsafe { syscall(libc::SYS_mmap, at, length, protection, flags, fd, offset) as *mut c_void }
}
