//! Hosts that other jobs and other users are on too.

use crate::cases::{Launcher, Transport};
use crate::job::Job;
use crate::stage::{LAUNCHER_HOST, Stage, TOKEN, command_line};
use crate::support::{DEADLINE, fabbench, run, run_on_model};
use crate::verdict::check_nothing_stays;
use anyhow::{Context, Result};
use fabbench_model::{Fabric, Host, Kind};
use fabbench_results::Run;
use fabbench_testkit::{available, require};
use std::fs;

const BRIEF: &str = "--test bw --iters 4 --rounds 1 --window 4 --timeout 2m";

#[test]
fn two_jobs_on_the_same_hosts_do_not_meet() -> Result<()> {
    if !available(Stage::available(), Stage::NEEDS) {
        return Ok(());
    }
    for &transport in Transport::ALL {
        let launcher = if transport == Transport::Tcp { Launcher::Srun } else { Launcher::Ssh };
        let stage = Stage::new(transport, launcher)?;
        // A message that went to the other job would have the wrong length.
        let start = |size| format!("{BRIEF} --verify all --sizes {size} --out {size}");
        let sizes = [1000, 3000];
        let mut jobs =
            [Job::start(&stage, &start(sizes[0]))?, Job::start(&stage, &start(sizes[1]))?];
        for phase in ["connecting", "warming up", "timing"] {
            jobs.iter_mut().try_for_each(|job| job.hold_at(phase))?;
        }
        for (job, size) in jobs.iter_mut().zip(sizes) {
            job.finish(DEADLINE)?.checked()?;
            let rows = Run::open(&stage.cluster.out().join(size.to_string()))?.rows;
            assert_eq!((rows.len(), rows[0].size_bytes), (1, size));
        }
        check_nothing_stays(&stage)?;
    }
    Ok(())
}

#[test]
fn secrets_stay_off_command_lines_and_out_of_saved_runs() -> Result<()> {
    if !available(Stage::available(), Stage::NEEDS) {
        return Ok(());
    }
    for launcher in [Launcher::Join, Launcher::Srun] {
        let stage = Stage::new(Transport::Ofi, launcher)?;
        for host in stage.cluster.hosts() {
            stage.profile(
                host,
                "export SITE_PASSWORD=nobody-else-knows FI_SITE_TUNING=is-recorded",
            )?;
        }
        let mut job = Job::start(&stage, &format!("{BRIEF} --sizes 8 --format json --out run"))?;
        job.hold_at("timing")?;
        let token = if launcher == Launcher::Join { TOKEN.to_owned() } else { contact(&stage)? };
        let mut public: String = stage.all_processes()?.into_iter().map(command_line).collect();
        public += &job.finish(DEADLINE)?.to_string();
        for file in fs::read_dir(stage.cluster.out().join("run"))? {
            public += &fs::read_to_string(file?.path())?;
        }
        assert!(public.contains(" rank p2p") && public.contains("is-recorded"), "{public}");
        for secret in [&token, "nobody-else-knows", "SITE_PASSWORD", "_UUID"] {
            assert!(!public.contains(secret), "{secret} is in {public}");
        }
    }
    Ok(())
}

/// What the launcher gave its `srun`, which holds the job's token.
fn contact(stage: &Stage) -> Result<String> {
    let find = |process| {
        let variables = fs::read_to_string(format!("/proc/{process}/environ")).ok()?;
        variables.split('\0').find_map(|it| Some(it.strip_prefix("FABBENCH_CONTACT=")?.into()))
    };
    stage.processes(LAUNCHER_HOST)?.into_iter().find_map(find).context("no contact details")
}

#[test]
fn shared_memory_has_no_name_that_another_user_could_open() {
    require!(Stage::available(), Stage::NEEDS);
    for transport in [Transport::Shm, Transport::Ofi, Transport::Psm2] {
        let stage = Stage::new(transport, Launcher::Local).unwrap();
        let mut job = Job::start(&stage, &format!("{BRIEF} --sizes 8 --no-save")).unwrap();
        job.hold_at("timing").unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.last_rank().unwrap())).unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(!shared.is_empty(), "{maps}");
        assert!(shared.iter().all(|line| line.ends_with("(deleted)")), "{shared:#?}");
    }
}

#[test]
fn peers_can_reach_only_the_buffers_of_a_one_sided_test() {
    for (arguments, expected) in [
        ("--transport ud --sizes 3000", &[][..]),
        ("--op send --sizes 3000", &[]),
        ("--op write --sizes 8K", &["b 8192"]),
        ("--op read --sizes 8K", &["b 8192"]),
    ] {
        let line = format!("p2p --hosts a,b {BRIEF} {arguments}");
        let (ended, fabric) = run_on_model(["a", "b"].map(Host::new), &line);
        ended.rows();
        let exposed = fabric.report().events.into_iter().filter(|it| it.kind == Kind::Exposed);
        let exposed: Vec<_> = exposed.map(|it| format!("{} {}", it.host, it.detail)).collect();
        assert_eq!(exposed, expected, "{arguments}");
    }
}

#[test]
fn a_label_is_neither_shell_code_nor_a_formula() {
    let mut fabric = Fabric::new();
    fabric.add(Host::new("a"));
    let label = "=SUM(1);touch mark;$(touch mark)'`touch mark`";
    let line = format!("p2p --hosts a,a {BRIEF} --sizes 8 --format csv --label");
    let ended = run(fabbench(&line).arg(label).arg("--ssh").arg(fabric.ssh()));
    assert_eq!(ended.rows()[0].label, label);
    assert!(ended.output.stdout.contains(&format!(",'{label}")), "{}", ended.output);
    assert!(!ended.folder.path().join("mark").exists());
}
