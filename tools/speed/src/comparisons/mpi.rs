//! OSU's and IMB's programs, against the tests of their names on the same MPI library.

use crate::comparison::Comparison;
use crate::runner::Runner;
use crate::verdict::{FABBENCH, Goal, Target};
use anyhow::Result;

/// The command, the test and the unit of its figure.
const TESTS: [(&str, &str, &str); 21] = [
    ("p2p", "osu_latency", "us"),
    ("p2p", "osu_bw", "MB/s"),
    ("p2p", "osu_bibw", "MB/s"),
    ("p2p", "osu_put_latency", "us"),
    ("p2p", "osu_get_bw", "MB/s"),
    ("coll", "osu_allreduce", "us"),
    ("coll", "osu_bcast", "us"),
    ("coll", "osu_alltoall", "us"),
    ("coll", "osu_iallreduce", "us"),
    ("p2p", "PingPong", "us"),
    ("p2p", "PingPing", "us"),
    ("p2p", "Sendrecv", "us"),
    ("p2p", "Exchange", "us"),
    ("p2p", "Uniband", "MB/s"),
    ("p2p", "SendRecv_Replace", "us"),
    ("p2p", "Unirandom", "us"),
    ("p2p", "Birandom", "us"),
    ("p2p", "Corandom", "us"),
    ("coll", "Allreduce", "us"),
    ("coll", "Bcast", "us"),
    ("coll", "Iallreduce", "us"),
];
/// The sizes, as powers of two.
const FIRST: u32 = 3;
const LAST: u32 = 17;

/// The program that has a test, and its arguments.
fn theirs(test: &str) -> (&str, String) {
    if test.starts_with("osu_") {
        let datatype = if test.ends_with("reduce") { " -T mpi_float" } else { "" };
        return (test, format!("-m {}:{}{datatype}", 1 << FIRST, 1 << LAST));
    }
    if test.ends_with("random") || test.ends_with("Replace") {
        return ("IMB-P2P", format!("{test} -msglog {FIRST}:{LAST} -pause 0"));
    }
    let program = if test.starts_with('I') { "IMB-NBC" } else { "IMB-MPI1" };
    (program, format!("{test} -msglog {FIRST}:{LAST}"))
}

pub fn build(runner: &Runner) -> Result<Comparison<'_>> {
    let mut comparison = Comparison::on_this_host();
    for (command, test, unit) in TESTS {
        let (program, arguments) = theirs(test);
        // One round, since those programs take each size once.
        let sizes = format!("--sizes {}:{} --rounds 1", 1 << FIRST, 1 << LAST);
        let ours = runner.fabbench(&format!("{command} --transport mpi --test {test} {sizes}"));
        for mpi in runner.mpis_with(program).unwrap_or_default() {
            let library = mpi.folder.file_name().unwrap_or_default().display();
            let (measure, pinned) = (format!("{test} on {library} {unit}"), "--bind-to core");
            comparison.add_line(runner, FABBENCH, &measure, mpi.launch(pinned, &ours));
            let line = mpi.run(pinned, &format!("{program} {arguments}"));
            comparison.add_line(runner, program, &measure, line);
            let title = format!("`{test}` on {library}");
            comparison.goals.push(Goal::new(title, measure, Target::AgreeOverSizes(0.05)));
        }
    }
    anyhow::ensure!(!comparison.goals.is_empty(), "no --mpi folder holds OSU's or IMB's programs");
    Ok(comparison)
}
