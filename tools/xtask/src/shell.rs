//! Running other programs.

use std::path::{self, Path};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabbench_lab::workspace_root;

/// A command that starts at the root of the checkout.
pub fn at_root(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir(workspace_root());
    command
}

/// Cargo, with arguments that hold no spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = at_root("cargo");
    cargo.args(arguments.split(' '));
    cargo
}

/// What a command that must succeed has printed.
pub fn printed(command: &mut Command) -> Result<String> {
    command.stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

/// Runs a command that must succeed, on this terminal.
pub fn succeed(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

/// Passes on the status of a command that was run for the user.
pub fn exit_code(code: i32) -> ExitCode {
    u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// What the user wants run on a host.
#[derive(clap::Args)]
pub struct UserCommand {
    /// Give up after this long
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// A program and its arguments, or one line of bash; target/release is on the PATH
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl UserCommand {
    /// The command as a bash script.
    pub fn script(&self) -> Result<String> {
        let release = workspace_root().join("target/release");
        Ok(format!(
            "PATH={}:$PATH; {}",
            shell_words::quote(&release.to_string_lossy()),
            self.line()?
        ))
    }

    fn line(&self) -> Result<String> {
        let (first, arguments) = self.command.split_first().context("no command")?;
        // The command may start in another folder.
        let program = if first.contains('/') && Path::new(first).is_file() {
            path::absolute(first)?.display().to_string()
        } else if arguments.is_empty() {
            return Ok(first.clone());
        } else {
            first.clone()
        };
        Ok(shell_words::join([&program].into_iter().chain(arguments)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed_by(words: &[&str]) -> Vec<u8> {
        let command = words.iter().map(ToString::to_string).collect();
        let script = UserCommand { timeout: Duration::ZERO, command }.script().unwrap();
        Command::new("sh").args(["-c", &script]).output().unwrap().stdout
    }

    #[test]
    fn one_word_is_a_script_and_several_are_taken_literally() {
        assert_eq!(printed_by(&["echo a; echo b"]), b"a\nb\n");
        assert_eq!(printed_by(&["echo", "a;  $HOME", "it's"]), b"a;  $HOME it's\n");
    }
}
