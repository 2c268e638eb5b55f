//! A link of known rate, on which tests of the same definition must give the same figure.

use super::figures;
use crate::comparison::Comparison;
use crate::runner::Runner;
use crate::verdict::{FABBENCH, Goal, Target};
use anyhow::Result;
use fabbench_lab::{Cluster, Rate};
use std::rc::Rc;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(300);
const HOSTS: &str = "node01,node02";
/// `--bind-to core` would put both hosts' ranks on the first core of the one machine.
/// Without the high eager limit, a rendezvous would wait behind the data that goes the other way.
const OVER_THE_LINK: &str = "--bind-to none --mca pml ob1 --mca btl tcp,self \
    --mca btl_tcp_eager_limit 1048576 --mca btl_tcp_rndv_eager_limit 1048576 --mca btl_tcp_max_send_size 1048576";
/// BBR probes and backs off by itself, which moves a two-way figure by more than the margin.
const STEADY_TCP: &str = "ip route replace 192.0.2.0/24 dev eth0 congctl reno";

pub fn build(runner: &Runner) -> Result<Comparison<'_>> {
    let cluster = Rc::new(Cluster::start(2)?);
    for host in cluster.hosts() {
        cluster.shape_sending(host, Rate::mbit(400))?;
        cluster.run(host, STEADY_TCP, DEADLINE)?.checked()?;
    }
    let mut comparison = Comparison::default();
    let osu = ["osu_bw", "osu_bibw", "osu_mbw_mr"]
        .map(|test| (test, 3, format!("{test} -m 65536:131072 -i 3 -x 1")));
    let imb = [
        ("PingPong", 100),
        ("PingPing", 100),
        ("Sendrecv", 100),
        ("Exchange", 50),
        ("Uniband", 2),
        ("Biband", 2),
    ];
    let imb = imb.map(|(test, count)| {
        (test, count, format!("IMB-MPI1 {test} -msglog 16:17 -iter {count} -iter_policy off"))
    });
    for (test, count, theirs) in osu.into_iter().chain(imb) {
        let (measure, mpi) = (
            format!("{test} MB/s"),
            runner.mpis_with(theirs.split(' ').next().unwrap_or_default())?[0],
        );
        let ours = runner.fabbench(&format!(
            "p2p --hosts {HOSTS} --test {test} --sizes 64K:128K --iters {count} --rounds 1"
        ));
        let theirs = mpi.run(&format!("--host {HOSTS} {OVER_THE_LINK}"), &theirs);
        comparison.goals.push(Goal::new(
            format!("`{test}` on 400 Mb/s, 64 and 128 KiB"),
            &measure,
            Target::Agree(0.02),
        ));
        for (tool, line) in [(FABBENCH, ours), (&mpi.name, theirs)] {
            let (cluster, measure) = (Rc::clone(&cluster), measure.clone());
            comparison.add(tool, move || {
                figures(
                    &measure,
                    &runner.rows(&cluster.run("node01", &line, DEADLINE)?.checked()?)?,
                )
            });
        }
    }
    Ok(comparison)
}
