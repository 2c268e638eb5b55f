//! This process's place on the fabric, and the record of what happens there.

use std::collections::HashMap;
use std::env;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use fabbench_model_spec::{EVENTS_FILE, Event, FABRIC_VARIABLE, HOST_VARIABLE, Host, Kind, Rule};
use rustix::process::{PTracer, set_ptracer};
use rustix::time::{ClockId, clock_gettime};

const EVENTS_PER_KIND: u32 = 100;

pub struct Process {
    pub folder: PathBuf,
    pub host: Host,
    pub pid: u32,
    recorded: Mutex<HashMap<Kind, u32>>,
}

static PROCESS: LazyLock<Result<Process, String>> = LazyLock::new(|| {
    let variable = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let folder = variable(FABRIC_VARIABLE)?.into();
    let host = serde_json::from_str(&variable(HOST_VARIABLE)?);
    let host = host.map_err(|error| format!("{HOST_VARIABLE}: {error}"))?;
    // Peers copy to and from this process as an adapter would. Kernels without Yama refuse the call and need none.
    let _ = set_ptracer(PTracer::Any);
    Ok(Process { folder, host, pid: std::process::id(), recorded: Mutex::default() })
});

/// This process, or what is wrong with the environment.
pub fn configured() -> Result<&'static Process, &'static String> {
    PROCESS.as_ref()
}

pub fn process() -> &'static Process {
    configured().expect("no device opens until the model is configured")
}

/// Nanoseconds on a clock that all processes share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn record(kind: Kind, detail: impl Display) {
    let process = process();
    let mut recorded = process.recorded.lock().expect("a panic in the model aborts");
    let count = recorded.entry(kind).or_default();
    if *count == EVENTS_PER_KIND {
        return;
    }
    *count += 1;
    let event = Event { kind, host: process.host.name.clone(), detail: detail.to_string() };
    let line = serde_json::to_string(&event).expect("an event is plain data") + "\n";
    let file = File::options().append(true).create(true).open(process.folder.join(EVENTS_FILE));
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        eprintln!("adapter model: cannot record {event:?}: {error}");
    }
}

/// Records a broken rule, and hands back the adapter's answer to it.
pub fn broke<A>(rule: Rule, answer: A, detail: impl Display) -> A {
    record(Kind::Broke(rule), detail);
    answer
}

/// Unless the condition holds, records the rule as broken and returns the adapter's answer as an error.
macro_rules! require {
    ($holds:expr, $rule:ident, $answer:expr, $($detail:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::process::broke(fabbench_model_spec::Rule::$rule, $answer, format_args!($($detail)+)));
        }
    };
}
pub(crate) use require;

/// A positive `errno` value.
#[derive(Clone, Copy, Debug)]
pub struct Errno(pub i32);

pub const INVALID: Errno = Errno(libc::EINVAL);
pub const NO_ROOM: Errno = Errno(libc::ENOMEM);
pub const BUSY: Errno = Errno(libc::EBUSY);
pub const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}
