//! libcuda, NVIDIA's driver library. The names that end in `_v2` are those that the header's macros
//! choose; the plain ones take 32-bit sizes.
#![allow(nonstandard_style)]

use libc::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = c_ulonglong;
pub type CUcontext = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUhostFn = Option<unsafe extern "C" fn(*mut c_void)>;
pub type CUstream = *mut c_void;

crate::load::constants! {
    CUDA_SUCCESS = 0;
    CUDA_ERROR_INVALID_VALUE = 1;
    CUDA_ERROR_OUT_OF_MEMORY = 2;
    CUDA_ERROR_NOT_INITIALIZED = 3;
    CUDA_ERROR_STUB_LIBRARY = 34;
    CUDA_ERROR_DEVICE_UNAVAILABLE = 46;
    CUDA_ERROR_NO_DEVICE = 100;
    CUDA_ERROR_INVALID_DEVICE = 101;
    CUDA_ERROR_INVALID_CONTEXT = 201;
    CUDA_ERROR_NOT_READY = 600;
    CUDA_ERROR_NOT_SUPPORTED = 801;
    CUDA_ERROR_SYSTEM_NOT_READY = 802;
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803;
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116;
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117;
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124;
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1;
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0;
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100;
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1;
    CU_STREAM_NON_BLOCKING = 1;
}

crate::load::function_table! {
    /// The functions of libcuda. The required ones are in every driver since CUDA 11.0.
    Cuda from "libcuda.so.1";
    required {
        fn cuInit(c_uint) -> CUresult;
        fn cuGetErrorName(CUresult, *mut *const c_char) -> CUresult;
        fn cuDriverGetVersion(*mut c_int) -> CUresult;
        fn cuDeviceGetCount(*mut c_int) -> CUresult;
        fn cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> CUresult;
        fn cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice) -> CUresult;
        fn cuDeviceTotalMem_v2(*mut usize, CUdevice) -> CUresult;
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
        fn cuCtxSetCurrent(CUcontext) -> CUresult;
        fn cuCtxSynchronize() -> CUresult;
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
        fn cuMemFree_v2(CUdeviceptr) -> CUresult;
        fn cuMemsetD8_v2(CUdeviceptr, c_uchar, usize) -> CUresult;
        fn cuMemcpyHtoD_v2(CUdeviceptr, *const c_void, usize) -> CUresult;
        fn cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize) -> CUresult;
        fn cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
        fn cuStreamDestroy_v2(CUstream) -> CUresult;
        fn cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void) -> CUresult;
        fn cuEventCreate(*mut CUevent, c_uint) -> CUresult;
        fn cuEventRecord(CUevent, CUstream) -> CUresult;
        fn cuEventQuery(CUevent) -> CUresult;
        fn cuEventElapsedTime(*mut f32, CUevent, CUevent) -> CUresult;
        fn cuEventDestroy_v2(CUevent) -> CUresult;
    }
    optional {
        fn cuFlushGPUDirectRDMAWrites(c_uint, c_uint) -> CUresult;
        fn cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, c_uint, c_ulonglong) -> CUresult;
    }
}
