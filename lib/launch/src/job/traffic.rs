//! What a job has cost its launcher.

use std::fmt;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// What has crossed the launcher since the agents were ready.
#[derive(Debug, Default)]
pub struct Traffic {
    /// Messages to and from agents.
    pub messages: u64,
    pub bytes: u64,
    /// Packets of mail that it forwarded between agents.
    pub mail_packets: u64,
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, bytes, mail_packets } = self;
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        write!(
            f,
            "{messages} control messages, {bytes} bytes, {mail_packets} packets forwarded between \
             ranks, {:.3} s of CPU time",
            cpu.as_secs_f64()
        )
    }
}
