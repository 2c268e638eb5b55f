//! Man pages and shell completions. Only the build that `cargo xtask package` asks for has this.

use clap::Command;
use clap_complete::Shell;
use std::path::Path;
use std::{fs, io};

/// Writes them where a system keeps them, under its `share` folder.
pub fn write(cli: &Command, share: &Path) -> io::Result<()> {
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(cli.clone(), folder("man/man1")?)?;
    // Completions would offer hidden commands too.
    let shown = cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut cli = Command::new("fabbench").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Fish, "fish/vendor_completions.d"),
        (Shell::Zsh, "zsh/vendor-completions"),
    ] {
        clap_complete::generate_to(shell, &mut cli, "fabbench", folder(place)?)?;
    }
    Ok(())
}
