use fabbench_doctor::Status::Fail;
use fabbench_mockhost::MockHost;

use crate::{findings, only, read};

#[test]
fn a_setting_that_asks_for_what_the_host_lacks_is_named() {
    let host = MockHost::roce(1);
    for (name, good, bad, word) in [
        ("FI_PROVIDER", "verbs;ofi_rxm", "psm2", "Omni-Path"),
        ("FI_PROVIDER", "psm2,tcp", "vrebs", "no known provider"),
        ("FI_PROVIDER", "^psm2", "efa,cxi", "EFA"),
        ("FI_PROVIDER_PATH", "/usr/lib64", "/opt/gone/prov", "not a folder"),
        ("I_MPI_FABRICS", "shm:ofi", "shm:dapl", "libdapl2"),
        ("I_MPI_FABRICS", "shm:ofa", "shm:tmi", "Omni-Path"),
        ("UCX_NET_DEVICES", "mlx5_0:1,eth0", "mlx5_2:1", "mlx5_0:1"),
        ("UCX_IB_GID_INDEX", "3", "7", "3 = 192.0.2.1"),
        ("UCX_IB_PKEY", "0x7fff", "0x8012", "0xffff in slot 0"),
        ("PSM2_DEVICES", "self,shm", "self,shm,hfi", "Omni-Path"),
    ] {
        assert_eq!(findings(&[read(&host, &[(name, good)])]), [], "{name}={good}");
        let found = findings(&[read(&host, &[(name, bad)])]);
        only(&found, Fail, "environment", &[&format!("{name}={bad}"), word]);
    }
}

#[test]
fn ucx_rdma_transports_need_the_library() {
    let host = MockHost::roce(1);
    let settings = [("UCX_TLS", "rc,sm,self")];
    assert_eq!(findings(&[read(&host, &settings)]), []);
    host.remove("usr/lib64/libucp.so.0");
    only(&findings(&[read(&host, &settings)]), Fail, "environment", &["needs UCX"]);
}
