//! A GPU's memory. Each allocation is a memfd, mapped at its device address with no access, so that
//! the CPU faults there. Copies go through the file.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use fabbench_model_spec::GPU_FILE_PREFIX;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// The driver promises no better alignment than this, so no address has more.
const ALIGNMENT: u64 = 256;
/// New memory starts with this much rubbish.
static RUBBISH: [u8; 256 << 10] = [0xa5; 256 << 10];

pub struct Allocation {
    pub gpu: usize,
    pub address: u64,
    pub len: u64,
    file: File,
}

/// A write that its call has returned from, and that has yet to land.
pub enum Write {
    Bytes(Vec<u8>),
    Fill(u8, u64),
}

impl Allocation {
    pub fn new(gpu: usize, len: u64) -> Option<Self> {
        let name = format!("{GPU_FILE_PREFIX}{gpu}");
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).ok()?);
        file.set_len(len + ALIGNMENT).ok()?;
        file.write_all_at(&RUBBISH[..RUBBISH.len().min(len as usize)], ALIGNMENT).ok()?;
        let mapped = (len + ALIGNMENT) as usize;
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mmap(null_mut(), mapped, ProtFlags::empty(), MapFlags::SHARED, &file, 0) };
        Some(Self { gpu, address: start.ok()? as u64 + ALIGNMENT, len, file })
    }

    pub fn holds(&self, address: u64, len: u64) -> bool {
        address >= self.address && address.saturating_add(len) <= self.address + self.len
    }

    fn offset(&self, address: u64) -> u64 {
        address - self.address + ALIGNMENT
    }

    pub fn read(&self, address: u64, into: &mut [u8]) {
        self.file.read_exact_at(into, self.offset(address)).expect("a read within the file");
    }

    pub fn write(&self, address: u64, write: &Write) {
        let at = self.offset(address);
        match *write {
            Write::Bytes(ref bytes) => self.file.write_all_at(bytes, at),
            Write::Fill(0, len) => {
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&self.file, hole, at, len).map_err(Into::into)
            }
            Write::Fill(byte, len) => self.file.write_all_at(&vec![byte; len as usize], at),
        }
        .expect("a write within the file");
    }

    /// The file anew, with `address` as its position. The adapter model maps it from there.
    pub fn export(&self, address: u64) -> Option<File> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let mut file = File::options().read(true).write(true).open(path).ok()?;
        file.seek(SeekFrom::Start(self.offset(address))).ok()?;
        Some(file)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (start, len) = (self.address - ALIGNMENT, self.len + ALIGNMENT);
        // SAFETY: the mapping is this value's own, and nothing can have touched it.
        let _ = unsafe { munmap(start as *mut _, len as usize) };
    }
}
