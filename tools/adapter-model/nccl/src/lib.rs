//! A stand-in for `libnccl.so.2`. As in NCCL, a call only queues its work on a stream, and takes only
//! a GPU's addresses. Each rank sends its data to all that need it, so its times mean nothing.
//!
//! Each exported function takes what NVIDIA's header says it takes, and that is the reason for every
//! `unsafe` block here.
#![allow(non_snake_case, non_upper_case_globals)]

mod communicator;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use communicator::{Communicator, Outcome, check, cuda};
use fabbench_model_spec::NcclFault;
use fabbench_sys::nccl::*;

type Work = Box<dyn FnOnce(&Communicator) -> Outcome + Send>;

thread_local! {
    /// The receives of the open group. They wait until its sends have been queued.
    static GROUP: RefCell<Option<Vec<(ncclComm_t, cudaStream_t, Work)>>> = const { RefCell::new(None) };
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

fabbench_model_spec::export! {
    Nccl { ncclGetErrorString, ncclGetLastError: None };

    fn ncclGetVersion(out: *mut c_int) {
        give(out, 22_703)
    }

    fn ncclGetUniqueId(out: *mut ncclUniqueId) {
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        // Every byte counts, so that an id which is cut short is noticed.
        let name = format!("nccl{:0>124}", format!("{}-{nanos}", std::process::id()));
        give(out, ncclUniqueId { internal: name.into_bytes().try_into().or(Err(ncclSystemError))? })
    }

    fn ncclCommInitRank(out: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int) {
        let name = str::from_utf8(&id.internal).ok().filter(|_| (0..ranks).contains(&rank));
        let own = Communicator::new(name.ok_or(ncclInvalidArgument)?, rank as usize, ranks as usize)?;
        exchange(&own, &[]).and_then(|_| give(out, Arc::into_raw(Arc::new(own)).cast_mut().cast()))
    }

    fn ncclCommGetAsyncError(handle: ncclComm_t, out: *mut ncclResult_t) {
        give(out, communicator(handle)?.state.load(Relaxed))
    }

    fn ncclCommAbort(handle: ncclComm_t) {
        let own = communicator(handle)?;
        own.state.store(ncclRemoteError, Relaxed);
        // SAFETY: the caller gives up its reference.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&own)) };
        while Arc::strong_count(&own) > 1 {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn ncclGroupStart() {
        GROUP.replace(Some(Vec::new())).map_or(Ok(()), |_| Err(ncclInvalidUsage))
    }

    fn ncclGroupEnd() {
        let receives = GROUP.take().ok_or(ncclInvalidUsage)?;
        receives.into_iter().try_for_each(|(handle, stream, work)| launch(handle, stream, work))
    }

    fn ncclSend(from: *const c_void, count: usize, datatype: c_uint, peer: c_int, handle: ncclComm_t, stream: cudaStream_t) {
        let (from, len) = (from as usize, count * size_of_type(datatype)?);
        GROUP.with_borrow(|group| group.as_ref().map(drop)).ok_or(ncclInvalidUsage)?;
        launch(handle, stream, Box::new(move |own| own.send(peer as usize, &own.read(from, len)?)))
    }

    fn ncclRecv(into: *mut c_void, count: usize, datatype: c_uint, peer: c_int, handle: ncclComm_t, stream: cudaStream_t) {
        let (into, len) = (into as usize, count * size_of_type(datatype)?);
        let work: Work = Box::new(move |own| own.write(into, own.receive(peer as usize, len)?));
        GROUP.with_borrow_mut(|group| group.as_mut().map(|group| group.push((handle, stream, work)))).ok_or(ncclInvalidUsage)
    }

    fn ncclBroadcast(from: *const c_void, into: *mut c_void, count: usize, datatype: c_uint, root: c_int, handle: ncclComm_t, stream: cudaStream_t) {
        let len = count * size_of_type(datatype)?;
        collective((from, into, len), handle, stream, move |_, mut all| Some(all.swap_remove(root as usize)))
    }

    fn ncclAllGather(from: *const c_void, into: *mut c_void, count: usize, datatype: c_uint, handle: ncclComm_t, stream: cudaStream_t) {
        collective((from, into, count * size_of_type(datatype)?), handle, stream, |_, all| Some(all.concat()))
    }

    fn ncclAllReduce(from: *const c_void, into: *mut c_void, count: usize, datatype: c_uint, operator: c_uint, handle: ncclComm_t, stream: cudaStream_t) {
        let len = count * size_of_type(datatype)?;
        collective((from, into, len), handle, stream, move |_, all| Some(reduce(all, datatype, operator)))
    }

    fn ncclReduceScatter(from: *const c_void, into: *mut c_void, count: usize, datatype: c_uint, operator: c_uint, handle: ncclComm_t, stream: cudaStream_t) {
        let share = count * size_of_type(datatype)?;
        collective((from, into, share * communicator(handle)?.ranks), handle, stream, move |rank, all| {
            Some(reduce(all, datatype, operator)[rank * share..][..share].to_vec())
        })
    }

    fn ncclReduce(from: *const c_void, into: *mut c_void, count: usize, datatype: c_uint, operator: c_uint, root: c_int, handle: ncclComm_t, stream: cudaStream_t) {
        collective((from, into, count * size_of_type(datatype)?), handle, stream, move |rank, all| {
            (rank == root as usize).then(|| reduce(all, datatype, operator))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetErrorString(result: ncclResult_t) -> *const c_char {
    let meaning: &CStr = match result {
        ncclUnhandledCudaError => c"unhandled cuda error",
        ncclInvalidUsage => c"invalid usage",
        ncclRemoteError => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    };
    meaning.as_ptr()
}

fn give<T>(out: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's pointer is null, or has room for the result.
    unsafe { out.as_mut() }.map(|out| *out = value).ok_or(ncclInvalidArgument)
}

fn communicator(handle: ncclComm_t) -> Outcome<Arc<Communicator>> {
    let raw = Some(handle.cast::<Communicator>())
        .filter(|raw| !raw.is_null())
        .ok_or(ncclInvalidArgument)?;
    // SAFETY: the caller's handle holds a reference.
    Ok(unsafe {
        Arc::increment_strong_count(raw);
        Arc::from_raw(raw)
    })
}

fn size_of_type(datatype: c_uint) -> Outcome<usize> {
    match datatype {
        ncclInt8 => Ok(1),
        ncclInt32 | ncclFloat32 => Ok(4),
        ncclInt64 | ncclFloat64 => Ok(8),
        _ => Err(ncclInvalidArgument),
    }
}

/// Queues work. After a failure the stream never gets past it.
fn launch(handle: ncclComm_t, stream: cudaStream_t, work: Work) -> Outcome {
    unsafe extern "C" fn run(data: *mut c_void) {
        // SAFETY: the data is the box below.
        let (own, work) = *unsafe { Box::from_raw(data.cast::<(Weak<Communicator>, Work)>()) };
        let Some(own) = own.upgrade() else { return };
        let outcome = match own.gpu.nccl_fault {
            Some(NcclFault::RemoteError) => Err(ncclRemoteError),
            _ => work(&own),
        };
        if let Err(result) = outcome {
            own.state.store(result, Relaxed);
            drop(own);
            loop {
                std::thread::park();
            }
        }
    }
    let own = communicator(handle)?;
    CALLS.set(CALLS.get() + 1);
    while matches!(own.gpu.nccl_fault, Some(NcclFault::Hangs { after }) if CALLS.get() > after) {
        std::thread::park();
    }
    let data = Box::into_raw(Box::new((Arc::downgrade(&own), work)));
    // SAFETY: the driver calls `run` once, with the data.
    check(unsafe { (cuda().cuLaunchHostFunc)(stream, Some(run), data.cast()) })
}

/// Sends bytes to every rank, and gives every rank's.
fn exchange(own: &Communicator, bytes: &[u8]) -> Outcome<Vec<Vec<u8>>> {
    (0..own.ranks).try_for_each(|to| own.send(to, bytes))?;
    (0..own.ranks).map(|from| own.receive(from, bytes.len())).collect()
}

/// `result` makes a rank's output from all ranks' inputs, each of `len` bytes.
fn collective(
    (from, into, len): (*const c_void, *mut c_void, usize),
    handle: ncclComm_t,
    stream: cudaStream_t,
    result: impl FnOnce(usize, Vec<Vec<u8>>) -> Option<Vec<u8>> + Send + 'static,
) -> Outcome {
    let (from, into) = (from as usize, into as usize);
    launch(
        handle,
        stream,
        Box::new(move |own| {
            let all = exchange(own, &own.read(from, len)?)?;
            result(own.rank, all).map_or(Ok(()), |bytes| own.write(into, bytes))
        }),
    )
}

fn reduce(all: Vec<Vec<u8>>, datatype: c_uint, operator: c_uint) -> Vec<u8> {
    macro_rules! combine {
        ($type:ty, $into:ident, $from:ident) => {
            for (a, b) in $into.as_chunks_mut().0.iter_mut().zip($from.as_chunks().0) {
                let (x, y) = (<$type>::from_ne_bytes(*a), <$type>::from_ne_bytes(*b));
                let value = match operator {
                    ncclMin => x.min(y),
                    ncclMax => x.max(y),
                    _ => x + y,
                };
                *a = value.to_ne_bytes();
            }
        };
    }
    let combine = |mut into: Vec<u8>, from: Vec<u8>| {
        match datatype {
            ncclInt32 => combine!(i32, into, from),
            ncclInt64 => combine!(i64, into, from),
            ncclFloat32 => combine!(f32, into, from),
            _ => combine!(f64, into, from),
        }
        into
    };
    all.into_iter().reduce(combine).unwrap_or_default()
}
