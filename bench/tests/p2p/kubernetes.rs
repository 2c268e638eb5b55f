//! The shipped manifest's command, with network namespaces as its pods.

use crate::support::{FABBENCH, Running};
use fabbench_lab::{Cluster, workspace_root};
use fabbench_testkit::require;

#[test]
fn the_manifests_pods_measure_between_their_hosts() {
    require!(Cluster::available(), Cluster::NEEDS);
    let manifest = std::fs::read_to_string(workspace_root().join("container/job.yaml")).unwrap();
    assert!(
        manifest.contains("completionMode: Indexed") && manifest.contains("name: FABBENCH_TOKEN")
    );
    let line = manifest.lines().find_map(|line| line.trim().strip_prefix("args: ")).unwrap();
    // The Service gives pod 0 this name.
    let line = line.replace("fabbench-0.fabbench", "node01").replace(['[', ']', '"', ','], "");
    let cluster = Cluster::start(2).unwrap();
    let pod = |(index, host): (&str, &str)| {
        let mut command = cluster.command(host, FABBENCH).unwrap();
        command.args(line.split(' ')).args(["--sizes", "8", "--iters", "5", "--no-save"]);
        command.env("JOB_COMPLETION_INDEX", index).env("FABBENCH_TOKEN", "the-value-of-the-secret");
        Running::start(&mut command)
    };
    let [second, first] = [("1", "node02"), ("0", "node01")].map(pod).map(Running::wait);
    first.assert_printed(0, &["bw tcp send node01 -> node02", "Summary"]);
    assert!(second.output.success() && second.output.stdout.is_empty(), "{}", second.output);
}
