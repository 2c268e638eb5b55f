//! Reaching a host through ssh, and getting this program onto it.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use sha2::{Digest, Sha256};

/// Stays this build even if the file has been replaced since.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// What all of a job's ssh connections share.
pub struct Ssh {
    command: Vec<String>,
    /// What the remote `sh` reads first.
    pub script: String,
    program: OnceCell<Program>,
}

/// This program, for hosts that lack it.
pub struct Program {
    pub bytes: Vec<u8>,
    pub hash: String,
}

impl Ssh {
    pub fn new(
        command: Option<&[String]>,
        named: Option<&str>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let file = File::open(THIS_PROGRAM)?.metadata()?;
        let settings = [
            ("named", named.unwrap_or_default().to_owned()),
            ("path", env::current_exe()?.to_string_lossy().into_owned()),
            ("stamp", format!("{} {} {}", file.size(), file.mtime(), file.uid())),
            ("size", file.size().to_string()),
            ("owner", file.uid().to_string()),
            ("machine", rustix::system::uname().machine().to_string_lossy().into_owned()),
        ];
        let settings =
            settings.map(|(name, value)| format!("{name}={}\n", shell_words::quote(&value)));
        Ok(Self {
            command: command.map_or_else(|| default_command(timeout), <[_]>::to_vec),
            script: settings.concat() + include_str!("bootstrap.sh"),
            program: OnceCell::new(),
        })
    }

    /// The name of the program that stands for ssh.
    pub fn name(&self) -> &str {
        &self.command[0]
    }

    pub fn command(&self, host: &str) -> Command {
        // Every login shell reads this alike: it has no newline, `!` or backslash. The script comes
        // on standard input, byte by byte so that nothing after it is swallowed.
        let length = self.script.len();
        let remote = format!("exec sh -c 'eval \"$(dd bs=1 count={length} 2>/dev/null)\"'");
        let mut command = Command::new(self.name());
        command.args(&self.command[1..]).arg(host).arg(remote);
        command
    }

    /// Read and hashed only when a host asks.
    pub fn program(&self) -> io::Result<&Program> {
        if let Some(program) = self.program.get() {
            return Ok(program);
        }
        let bytes = fs::read(THIS_PROGRAM)?;
        Ok(self
            .program
            .get_or_init(|| Program { hash: hex::encode(Sha256::digest(&bytes)), bytes }))
    }
}

fn default_command(timeout: Duration) -> Vec<String> {
    // Just inside our own deadline, so that the user gets ssh's reason.
    let connect = format!("ConnectTimeout={}", timeout.as_secs().saturating_sub(1).clamp(1, 3600));
    ["ssh", "-T", "-x", "-o", "BatchMode=yes", "-o", &connect].map(String::from).to_vec()
}
