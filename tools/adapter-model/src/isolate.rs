use std::process::Command;
use std::{env, thread};

use fabbench_model_spec::Host;

use crate::{Fabric, Report};

const CHILD_VARIABLE: &str = "FABBENCH_MODEL_TEST";
const DEADLINE: &str = "10m";

/// Runs `body` in a copy of the calling test's process, where libibverbs finds the devices of
/// `host`. Returns what the model recorded, or panics if `body` did or hung.
///
/// Call it once per test, on the test's own thread. What precedes the call runs in both processes;
/// what follows it runs only in the first. The copy drops nothing that was made before the call.
///
/// ```no_run
/// use fabbench_model::{Host, isolated};
///
/// isolated(Host::new("a").rails(2), || { /* open model0 and model1, and talk */ }).assert_clean();
/// ```
#[track_caller]
pub fn isolated(host: Host, body: impl FnOnce()) -> Report {
    // Not 0, which the harness also gives when the name matches no test.
    const BODY_RETURNED: i32 = 42;
    if env::var_os(CHILD_VARIABLE).is_some() {
        body();
        std::process::exit(BODY_RETURNED);
    }
    let test = thread::current().name().expect("the harness names a test's thread").to_owned();
    let mut fabric = Fabric::new();
    let output = Command::new("timeout")
        .args(["--foreground", "--verbose", "--signal=KILL", DEADLINE])
        .arg(env::current_exe().expect("the test program has a path"))
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .envs(fabric.add(host).env())
        .env(CHILD_VARIABLE, &test)
        .output()
        .expect("the test program starts again");
    print!("{}", String::from_utf8_lossy(&output.stdout));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let report = fabric.report();
    let finished = output.status.code() == Some(BODY_RETURNED);
    assert!(finished, "{test} failed on the adapter model ({}): {report:#?}", output.status);
    report
}
