//! How `accept` starts its ranks.

use crate::alone;
use crate::support::{fabbench, run};
use fabbench_model::{Fabric, Host};
use std::fs;

#[test]
fn each_host_is_reached_once_though_every_port_gets_a_rank() {
    let (_alone, mut fabric, folder) = (alone(), Fabric::new(), tempfile::tempdir().unwrap());
    for name in ["a", "b"] {
        fabric.add(Host::new(name).rails(2));
    }
    let (ssh, log) = (folder.path().join("ssh"), folder.path().join("log"));
    fs::write(&ssh, format!("echo $1 >>{}; exec {} \"$@\"", log.display(), fabric.ssh())).unwrap();
    let logins = |arguments| {
        fs::write(&log, "").unwrap();
        let ended = run(fabbench(arguments).arg("--ssh").arg(format!("sh {}", ssh.display())));
        (
            fabbench_results::Run::open(&ended.run_folder()).unwrap().rows,
            fs::read_to_string(&log).unwrap().lines().count(),
        )
    };
    let (_, one_start) = logins("p2p --hosts a,b --test latency --sizes 8 --iters 10");
    let (rows, found) = logins("accept --hosts a,b --duration 5ms");
    assert_eq!(found, one_start);
    assert!(rows.iter().any(|row| row.device == "model1:1"), "{rows:?}");
}
