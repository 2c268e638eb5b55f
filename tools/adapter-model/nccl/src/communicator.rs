//! A rank's messages. Each is a file in the fabric's folder, which its receiver removes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs};

use fabbench_model_spec::{FABRIC_VARIABLE, Gpu, HOST_VARIABLE, Host, NcclFault};
use fabbench_sys::cuda::{CUcontext, Cuda};
use fabbench_sys::nccl::*;

pub type Outcome<T = ()> = Result<T, ncclResult_t>;

pub struct Communicator {
    pub rank: usize,
    pub ranks: usize,
    pub gpu: Gpu,
    /// Once it is not `ncclSuccess`, all work ends.
    pub state: AtomicU32,
    context: usize,
    folder: PathBuf,
    /// How many messages have gone to a rank, or come from it.
    counts: Mutex<HashMap<(usize, bool), u64>>,
}

pub fn cuda() -> &'static Cuda {
    Cuda::load().expect("the stand-in driver lies beside this library")
}

pub fn check(status: u32) -> Outcome {
    if status == 0 { Ok(()) } else { Err(ncclUnhandledCudaError) }
}

impl Communicator {
    /// Joins on the calling thread's GPU.
    pub fn new(name: &str, rank: usize, ranks: usize) -> Outcome<Self> {
        let variable = |name| env::var(name).or(Err(ncclSystemError));
        let host: Host =
            serde_json::from_str(&variable(HOST_VARIABLE)?).or(Err(ncclSystemError))?;
        // SAFETY: the stand-in driver has this function, with this signature.
        let (context, place) = unsafe {
            let library = fabbench_sys::open("libcuda.so.1").or(Err(ncclSystemError))?;
            let current: unsafe extern "C" fn(*mut CUcontext) -> isize =
                *library.get("fabbench_current_gpu").or(Err(ncclSystemError))?;
            let mut context = std::ptr::null_mut();
            let place = current(&mut context);
            (context as usize, usize::try_from(place).or(Err(ncclUnhandledCudaError))?)
        };
        let folder = PathBuf::from(variable(FABRIC_VARIABLE)?).join(name);
        fs::create_dir_all(&folder).or(Err(ncclSystemError))?;
        // As in NCCL, two ranks cannot share a GPU.
        fs::File::create_new(folder.join(format!("{}-gpu{place}", host.name)))
            .or(Err(ncclInvalidUsage))?;
        if !env::var("NCCL_IB_DISABLE").is_ok_and(|value| value == "1") {
            // SAFETY: the path is a C string. The adapter stays open, as NCCL's do.
            unsafe {
                libc::open(c"/dev/infiniband/uverbs0".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC)
            };
        }
        let (gpu, (state, counts)) = (host.gpus[place].clone(), Default::default());
        Ok(Self { rank, ranks, gpu, state, context, folder, counts })
    }

    fn next_file(&self, from: usize, to: usize, receives: bool) -> PathBuf {
        let mut counts = self.counts.lock().expect("a panic in the stand-in aborts");
        let count = counts.entry((if receives { from } else { to }, receives)).or_default();
        *count += 1;
        self.folder.join(format!("{from}-{to}-{count}"))
    }

    /// Copies bytes out of the GPU, at its pace.
    pub fn read(&self, address: usize, len: usize) -> Outcome<Vec<u8>> {
        if let Some(rate) = self.gpu.bytes_per_second {
            std::thread::sleep(Duration::from_secs_f64(len as f64 / rate as f64));
        }
        let mut bytes = vec![0u8; len];
        // SAFETY: the driver checks the device's range, and the vector has room.
        unsafe {
            check((cuda().cuCtxSetCurrent)(self.context as CUcontext))?;
            check((cuda().cuMemcpyDtoH_v2)(bytes.as_mut_ptr().cast(), address as u64, len))?;
        }
        Ok(bytes)
    }

    pub fn write(&self, address: usize, mut bytes: Vec<u8>) -> Outcome {
        if let Some(last) =
            bytes.last_mut().filter(|_| self.gpu.nccl_fault == Some(NcclFault::FlipsByte))
        {
            *last = !*last;
        }
        // SAFETY: the driver checks the device's range.
        unsafe {
            check((cuda().cuCtxSetCurrent)(self.context as CUcontext))?;
            check((cuda().cuMemcpyHtoD_v2)(address as u64, bytes.as_ptr().cast(), bytes.len()))?;
            check((cuda().cuCtxSynchronize)())
        }
    }

    pub fn send(&self, to: usize, bytes: &[u8]) -> Outcome {
        let path = self.next_file(self.rank, to, false);
        let draft = path.with_extension("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, path)).or(Err(ncclSystemError))
    }

    /// Waits for a message, which must have this length.
    pub fn receive(&self, from: usize, len: usize) -> Outcome<Vec<u8>> {
        let path = self.next_file(from, self.rank, true);
        while self.state.load(Relaxed) == ncclSuccess {
            if let Ok(bytes) = fs::read(&path) {
                fs::remove_file(path).or(Err(ncclSystemError))?;
                return if bytes.len() == len { Ok(bytes) } else { Err(ncclInvalidUsage) };
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Err(ncclRemoteError)
    }
}
