//! Loading NCCL, joining its communicator, and its ways of failing.

use crate::foreign::text;
use crate::gpu::{Gpu, Stream};
use crate::{Error, ErrorKind, Lent, Mailbox, Result, receive_mail};
use fabbench_sys::nccl::{self as sys, *};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_WAITING: AtomicBool = AtomicBool::new(false);

/// Whether this process has a communicator and is not inside one of NCCL's calls. When a collective
/// stalls, those ranks are only waiting, and any other is the one that is stuck.
pub fn is_waiting_for_peers() -> bool {
    IS_WAITING.load(Relaxed)
}

#[derive(Clone, Copy)]
pub(super) struct Library(pub(super) &'static sys::Nccl);

impl Library {
    pub(super) fn load() -> Result<Self> {
        // Another thread would then launch a collective, perhaps after the mark that times it.
        if std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "0") {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "NCCL cannot be timed with NCCL_COMM_BLOCKING=0",
            )
            .advise("Unset that variable"));
        }
        sys::Nccl::load().map(Self).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot load NCCL: {error}"))
                .advise("Install libnccl2 (Debian, Ubuntu) or libnccl (RHEL, Rocky), or put its folder in LD_LIBRARY_PATH")
        })
    }

    /// Rank 0 makes the communicator's id, and mails it to the others.
    pub(super) fn share_id(self, mailbox: &mut dyn Mailbox, ranks: usize) -> Result<ncclUniqueId> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        if mailbox.rank() > 0 {
            let bytes: Vec<u8> = receive_mail(mailbox, 0)?;
            let damaged = |_| Error::new(ErrorKind::Connect, "rank 0 sent no id for NCCL");
            return Ok(ncclUniqueId { internal: bytes.try_into().map_err(damaged)? });
        }
        // SAFETY: the id is written through a valid pointer.
        self.check("ncclGetUniqueId", unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        let text = serde_json::json!(&id.internal[..]).to_string();
        mailbox.post_all(&[((1..ranks).collect(), text)]).map(|()| id)
    }

    #[inline]
    pub(super) fn check(self, call: &str, result: ncclResult_t) -> Result<()> {
        if result == ncclSuccess { Ok(()) } else { Err(self.failure(call, result)) }
    }

    #[cold]
    fn failure(self, call: &str, result: ncclResult_t) -> Error {
        // SAFETY: both texts are the library's own, and the second call ignores its argument.
        let (meaning, detail) = unsafe {
            let last = self.0.ncclGetLastError.map(|last| text(last(null_mut())));
            (text((self.0.ncclGetErrorString)(result)), last.unwrap_or_default())
        };
        let cause = format!("{call} failed with NCCL error {result}: {meaning}. {detail}");
        Error::new(ErrorKind::Transfer, cause.trim_end_matches(['.', ' '])).advise(
            "Run again with NCCL_DEBUG=WARN and --rank-output, and give the output to `fabbench doctor --explain`",
        )
    }
}

/// All ranks of a job, and the stream that carries this one's collectives.
pub(super) struct Communicator {
    pub(super) library: Library,
    pub(super) raw: ncclComm_t,
    pub(super) stream: Stream,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// The buffer of the collectives that may still be queued, and the mark behind them if all are.
    pub(super) in_use: Option<(Lent, Option<usize>)>,
}

impl Communicator {
    pub(super) fn join(
        library: Library,
        gpu: &Gpu,
        id: ncclUniqueId,
        (rank, ranks): (usize, usize),
    ) -> Result<Self> {
        let (stream, mut raw) = (Stream::new(gpu)?, null_mut());
        // SAFETY: the handle is written through a valid pointer. The stream has made the GPU current.
        let result =
            unsafe { (library.0.ncclCommInitRank)(&mut raw, ranks as c_int, id, rank as c_int) };
        library.check("ncclCommInitRank", result)?;
        IS_WAITING.store(true, Relaxed);
        Ok(Self { library, raw, stream, rank, ranks, in_use: None })
    }

    /// Makes calls that queue work, which may block.
    #[inline]
    pub(super) fn enter(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        IS_WAITING.store(false, Relaxed);
        let result = calls();
        IS_WAITING.store(true, Relaxed);
        result
    }

    /// Lets go of the buffer of earlier collectives, if they are over.
    pub(super) fn is_idle(&mut self) -> Result<bool> {
        if let Some((_, Some(last))) = self.in_use
            && self.has_reached(last)?
        {
            self.in_use = None;
        }
        Ok(self.in_use.is_none())
    }

    /// Whether the stream has reached a mark. A failure of the network shows only here.
    pub(super) fn has_reached(&self, mark: usize) -> Result<bool> {
        if self.stream.has_reached(mark)? {
            return Ok(true);
        }
        let mut state = ncclSuccess;
        // SAFETY: the communicator is live, and the state is written through a valid pointer.
        let result = unsafe { (self.library.0.ncclCommGetAsyncError)(self.raw, &mut state) };
        self.library.check("ncclCommGetAsyncError", result)?;
        self.library.check("a collective", state).map(|()| false)
    }

    pub(super) fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: the code is written through a valid pointer.
        unsafe { (self.library.0.ncclGetVersion)(&mut code) };
        // Up to 2.8, the minor version had one digit.
        let major = if code < 10_000 { 1000 } else { 10_000 };
        format!("{}.{}.{}", code / major, code % major / 100, code % 100)
    }
}

impl Drop for Communicator {
    /// Unlike `ncclCommDestroy`, this waits for no other rank.
    fn drop(&mut self) {
        IS_WAITING.store(false, Relaxed);
        // SAFETY: the communicator is not used again.
        if unsafe { (self.library.0.ncclCommAbort)(self.raw) } != ncclSuccess {
            std::mem::forget(self.in_use.take());
        }
    }
}
