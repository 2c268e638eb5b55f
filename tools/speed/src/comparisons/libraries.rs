//! libpsm2 against a bare loop, and libfabric against its own ping-pong.

use crate::comparison::Comparison;
use crate::runner::{Runner, output, serve_and_run, shell};
use crate::verdict::Target::EverySize;
use crate::verdict::{FABBENCH, FLOOR, Goal};
use anyhow::{Context, Result};
use fabbench_lab::workspace_root;

pub fn build(runner: &Runner) -> Result<Comparison<'_>> {
    let (mut comparison, placeholder) = (
        Comparison::on_this_host(),
        workspace_root().join("tools/test-support/psm2/with-psm2-placeholder"),
    );
    let bare_loop = runner.compile("psm2", &["-lpsm2"])?;
    // fi_pingpong times its connecting too, so on tcp it needs about a second of work.
    for (path, counts) in
        [("psm2", [300_000, 1000]), ("shm", [200_000, 1000]), ("tcp", [80_000, 2500])]
    {
        let measure = format!("{path} us");
        for (size, count) in [8, 1 << 20].into_iter().zip(counts) {
            let transport =
                if path == "psm2" { path.to_owned() } else { format!("ofi --provider {path}") };
            let ours = runner.fabbench(&format!(
                "p2p --transport {transport} --test latency --sizes {size} --iters {count}"
            ));
            comparison.add_line(runner, FABBENCH, &measure, format!("{placeholder:?} {ours}"));
            let measure = measure.clone();
            if path == "psm2" {
                let line = format!("{placeholder:?} {bare_loop:?} {size} {count} 0 1");
                comparison.add(FLOOR, move || {
                    Ok(vec![(measure.clone(), size, output(&mut shell(&line))?.trim().parse()?)])
                });
            } else {
                comparison.add("fi_pingpong", move || {
                    Ok(vec![(measure.clone(), size, fi_pingpong(path, size, count)?)])
                });
            }
        }
        comparison.goals.push(match path {
            "psm2" => Goal::new(
                "psm2 latency at 8 B and 1 MiB, against a bare loop",
                measure,
                EverySize(1.0 / 1.1),
            )
            .against(FLOOR),
            _ => Goal::new(
                format!("ofi latency on {path} at 8 B and 1 MiB, against `fi_pingpong`"),
                measure,
                EverySize(1.0),
            ),
        });
    }
    Ok(comparison)
}

/// Its mean half round trip in microseconds.
fn fi_pingpong(provider: &str, size: u64, count: u64) -> Result<f64> {
    let pinned = |cpu, server| {
        shell(&format!(
            "taskset -c {cpu} fi_pingpong -p {provider} -e rdm -m tagged -S {size} -I {count} {server}"
        ))
    };
    let printed = serve_and_run(&mut pinned(1, ""), &mut pinned(0, "127.0.0.1"))?;
    let mut lines = printed.lines().map(str::split_whitespace);
    let cell = lines
        .next()
        .zip(lines.next())
        .and_then(|(names, cells)| names.zip(cells).find(|(name, _)| *name == "usec/xfer"));
    Ok(cell.with_context(|| format!("fi_pingpong printed {printed}"))?.1.parse()?)
}
