//! libnccl, NVIDIA's library of collectives.
#![allow(nonstandard_style)]

use libc::{c_char, c_int, c_uint, c_void};

pub type ncclResult_t = c_uint;
pub type ncclComm_t = *mut c_void;
pub type cudaStream_t = crate::cuda::CUstream;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ncclUniqueId {
    pub internal: [u8; 128],
}

crate::load::constants! {
    ncclSuccess = 0;
    ncclUnhandledCudaError = 1;
    ncclSystemError = 2;
    ncclInvalidArgument = 4;
    ncclInvalidUsage = 5;
    ncclRemoteError = 6;
    ncclInt8 = 0;
    ncclInt32 = 2;
    ncclInt64 = 4;
    ncclFloat32 = 7;
    ncclFloat64 = 8;
    ncclSum = 0;
    ncclMax = 2;
    ncclMin = 3;
}

crate::load::function_table! {
    /// The functions of libnccl. The required ones are in every release since 2.7.
    Nccl from "libnccl.so.2";
    required {
        fn ncclGetVersion(*mut c_int) -> ncclResult_t;
        fn ncclGetErrorString(ncclResult_t) -> *const c_char;
        fn ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
        fn ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> ncclResult_t;
        fn ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
        fn ncclCommAbort(ncclComm_t) -> ncclResult_t;
        fn ncclGroupStart() -> ncclResult_t;
        fn ncclGroupEnd() -> ncclResult_t;
        fn ncclSend(*const c_void, usize, c_uint, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclRecv(*mut c_void, usize, c_uint, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclBroadcast(*const c_void, *mut c_void, usize, c_uint, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclAllGather(*const c_void, *mut c_void, usize, c_uint, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclAllReduce(*const c_void, *mut c_void, usize, c_uint, c_uint, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclReduceScatter(*const c_void, *mut c_void, usize, c_uint, c_uint, ncclComm_t, cudaStream_t) -> ncclResult_t;
        fn ncclReduce(*const c_void, *mut c_void, usize, c_uint, c_uint, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
    }
    optional {
        fn ncclGetLastError(ncclComm_t) -> *const c_char;
    }
}
