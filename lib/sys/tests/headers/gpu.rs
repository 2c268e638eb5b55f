//! The tables that are written by hand, against their vendors' headers.

use crate::{check, objections};
use fabbench_sys::cuda::{self, Cuda};
use fabbench_sys::mlx5::{self, Mlx5, mlx5dv_qp_init_attr};
use fabbench_sys::nccl::{self, Nccl};
use fabbench_sys::verbs::Verbs;
use fabbench_testkit::require;

type Signature = (&'static str, &'static [&'static str], &'static str);

/// A Rust type as C spells it.
fn in_c(rust: &str) -> String {
    let rust = rust.trim();
    match (rust.strip_prefix("*mut"), rust.strip_prefix("*const")) {
        (Some(target), _) => return format!("{} *", in_c(target)),
        (_, Some(target)) => return format!("{} const *", in_c(target)),
        _ => {}
    }
    match rust {
        "c_uint" => "unsigned".into(),
        "c_uchar" => "unsigned char".into(),
        "c_ulonglong" => "unsigned long long".into(),
        "f32" => "float".into(),
        "usize" => "size_t".into(),
        "u64" => "uint64_t".into(),
        name if name.starts_with("ibv_") || name.starts_with("mlx5dv_") => format!("struct {name}"),
        name => name.trim_start_matches("c_").into(),
    }
}

/// Each function has this type, and no macro turns its name into that of a later version.
fn claims(signatures: &[Signature], constants: &[(&str, u32)]) -> Vec<(String, usize)> {
    let mut claims = Vec::from_iter(constants.iter().map(|&(name, is)| (name.into(), is as usize)));
    for (name, arguments, result) in signatures {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| in_c(argument))).join(", ");
        let arguments = if arguments.is_empty() { "void" } else { &arguments };
        let pointer = format!("{} (*)({arguments})", in_c(result));
        claims.push((format!("__builtin_types_compatible_p(__typeof__(&{name}), {pointer})"), 1));
        claims.push((format!("sizeof(EXPANDED({name}))"), name.len() + 1));
    }
    claims
}

#[test]
fn the_cuda_table_matches_the_header() {
    let mut claims = claims(Cuda::SIGNATURES, cuda::CONSTANTS);
    claims.extend(layouts! {
        "CUresult" cuda::CUresult {}
        "CUdevice" cuda::CUdevice {}
        "CUdeviceptr" cuda::CUdeviceptr {}
        "CUcontext" cuda::CUcontext {}
        "CUstream" cuda::CUstream {}
    });
    check(&["cuda.h"], &claims);
}

#[test]
#[ignore = "long: the header comes only with 300 MB of kernels"]
fn the_nccl_table_matches_the_header() {
    let mut claims = claims(Nccl::SIGNATURES, nccl::CONSTANTS);
    claims.extend(layouts!("ncclUniqueId" nccl::ncclUniqueId { internal }));
    check(&["nccl.h"], &claims);
}

#[test]
fn a_wrong_argument_and_an_old_name_are_caught() {
    let wrong: [Signature; 2] = [
        ("cuMemsetD8_v2", &["CUdeviceptr", "c_uchar", "c_uint"], "CUresult"),
        ("cuMemFree", &["CUdeviceptr"], "CUresult"),
    ];
    let objections = objections(&["cuda.h"], &claims(&wrong, &[]));
    require!(objections.is_some(), "cc and cuda.h");
    assert_eq!(objections.unwrap().matches("static assertion failed").count(), 2);
}

#[test]
fn the_calls_for_gpu_memory_match_the_headers_of_rdma_core() {
    let dma_buf = Verbs::SIGNATURES.iter().filter(|(name, ..)| *name == "ibv_reg_dmabuf_mr");
    let signatures = Vec::from_iter(Mlx5::SIGNATURES.iter().chain(dma_buf).copied());
    let mut claims = claims(&signatures, mlx5::CONSTANTS);
    claims.extend(layouts! {
        "struct mlx5dv_qp_init_attr" mlx5dv_qp_init_attr { create_flags, send_ops_flags }
    });
    check(&["infiniband/mlx5dv.h"], &claims);
}
