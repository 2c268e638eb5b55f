//! A queue of work on a GPU, with marks that time it on the GPU's own clock.

use super::Library;
use crate::Result;
use crate::gpu::Gpu;
use fabbench_sys::cuda::*;
use std::ptr::null_mut;

/// A stream and its events, which are numbered.
pub(crate) struct Stream {
    library: Library,
    gpu: Gpu,
    raw: CUstream,
    events: Vec<CUevent>,
}

impl Stream {
    /// Makes `gpu` this thread's current one.
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let (library, mut raw) = (Library::load()?, null_mut());
        gpu.0.make_current()?;
        // SAFETY: the handle is written through a valid pointer.
        unsafe { call!(library, cuStreamCreate(&mut raw, CU_STREAM_NON_BLOCKING)) }?;
        Ok(Self { library, gpu: gpu.clone(), raw, events: Vec::new() })
    }

    pub(crate) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    /// Makes its GPU current again, and events there, so that marks below `count` can be set.
    pub(crate) fn reserve(&mut self, count: usize) -> Result<()> {
        self.gpu.0.make_current()?;
        while self.events.len() < count {
            let mut event = null_mut();
            // SAFETY: the handle is written through a valid pointer.
            unsafe { call!(self.library, cuEventCreate(&mut event, 0)) }?;
            self.events.push(event);
        }
        Ok(())
    }

    /// Sets a mark behind the work that is queued so far.
    pub(crate) fn mark(&mut self, number: usize) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { call!(self.library, cuEventRecord(self.events[number], self.raw)) }
    }

    pub(crate) fn has_reached(&self, mark: usize) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { (self.library.0.cuEventQuery)(self.events[mark]) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => self.library.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// The nanoseconds from the previous mark to one that has been reached.
    pub(crate) fn nanos_before(&self, mark: usize) -> Result<u64> {
        let (mut milliseconds, from, to) = (0.0, self.events[mark - 1], self.events[mark]);
        // SAFETY: the events are live, and the time is written through a valid pointer.
        unsafe { call!(self.library, cuEventElapsedTime(&mut milliseconds, from, to)) }?;
        Ok((f64::from(milliseconds) * 1e6).round() as u64)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handles are this value's own. The driver frees them once their work is over.
        unsafe {
            self.events.iter().for_each(|&event| _ = (self.library.0.cuEventDestroy_v2)(event));
            (self.library.0.cuStreamDestroy_v2)(self.raw);
        }
    }
}
