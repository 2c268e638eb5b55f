//! The driver's state, and the order that it demands of calls.

use std::cell::Cell;
use std::env;
use std::sync::{Mutex, MutexGuard, OnceLock};

use fabbench_model_spec::{Gpu, HOST_VARIABLE, Host};
use fabbench_sys::cuda::*;

use crate::memory::{Allocation, Write};

pub type Outcome<T = ()> = Result<T, CUresult>;

/// The visible GPUs in the order of their ordinals, each with its place in the host's list.
static VISIBLE: OnceLock<Vec<(usize, Gpu)>> = OnceLock::new();
static MEMORY: Mutex<Memory> = Mutex::new(Memory { allocations: Vec::new(), pending: None });

thread_local! {
    pub static CURRENT: Cell<Option<CUdevice>> = const { Cell::new(None) };
}

pub fn initialise() -> Outcome {
    let visible = VISIBLE.get_or_init(|| {
        let host = env::var(HOST_VARIABLE).ok().and_then(|json| serde_json::from_str(&json).ok());
        let gpus = host.map(|host: Host| host.gpus).unwrap_or_default();
        let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else {
            return gpus.into_iter().enumerate().collect();
        };
        let places = list.split(',').map_while(|number| number.parse().ok());
        places.map_while(|place: usize| Some((place, gpus.get(place)?.clone()))).collect()
    });
    if visible.is_empty() { Err(CUDA_ERROR_NO_DEVICE) } else { Ok(()) }
}

pub fn visible() -> Outcome<&'static [(usize, Gpu)]> {
    VISIBLE.get().map(Vec::as_slice).ok_or(CUDA_ERROR_NOT_INITIALIZED)
}

pub fn device(device: CUdevice) -> Outcome<&'static (usize, Gpu)> {
    visible()?.get(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

/// The GPU of the calling thread's context.
pub fn current() -> Outcome<&'static (usize, Gpu)> {
    visible()?;
    device(CURRENT.get().ok_or(CUDA_ERROR_INVALID_CONTEXT)?)
}

pub struct Memory {
    allocations: Vec<Allocation>,
    /// As in the real driver, a write lands only when something waits for it.
    pending: Option<(u64, Write)>,
}

pub fn memory() -> MutexGuard<'static, Memory> {
    MEMORY.lock().expect("a panic in the stand-in aborts")
}

impl Memory {
    pub fn allocate(&mut self, len: u64) -> Outcome<u64> {
        let (place, gpu) = current()?;
        let own = self.allocations.iter().filter(|allocation| allocation.gpu == *place);
        if len == 0 {
            return Err(CUDA_ERROR_INVALID_VALUE);
        } else if len > gpu.memory_bytes - own.map(|allocation| allocation.len).sum::<u64>() {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let allocation = Allocation::new(*place, len).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        let address = allocation.address;
        self.allocations.push(allocation);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Outcome {
        self.synchronise()?;
        let place = self.allocations.iter().position(|allocation| allocation.address == address);
        self.allocations.swap_remove(place.ok_or(CUDA_ERROR_INVALID_VALUE)?);
        Ok(())
    }

    pub fn find(&self, address: u64, len: u64) -> Outcome<&Allocation> {
        let found = self.allocations.iter().find(|allocation| allocation.holds(address, len));
        found.ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn start(&mut self, address: u64, len: u64, write: Write) -> Outcome {
        self.synchronise()?;
        self.find(address, len)?;
        self.pending = Some((address, write));
        Ok(())
    }

    pub fn synchronise(&mut self) -> Outcome {
        current()?;
        if let Some((address, write)) = self.pending.take() {
            self.find(address, 1)?.write(address, &write);
        }
        Ok(())
    }
}
