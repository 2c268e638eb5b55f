//! The command that starts a job through MPI's own launcher.

use fabbench_launch::Placement;
use fabbench_results::text;

/// What `mpirun` does in their place. Each takes a value.
const PLACING: [&str; 6] =
    ["--hosts", "--hostfile", "--ranks", "--ppn", "--ssh", "--remote-binary"];

/// `arguments` are this program's, from its name on. `named_hosts` if the ranks are not all here.
pub fn command(
    placement: &Placement,
    named_hosts: bool,
    mut arguments: impl Iterator<Item = String>,
) -> String {
    let mut words = vec!["mpirun".to_owned(), "-n".to_owned(), placement.size().max(2).to_string()];
    if named_hosts {
        let hosts = Vec::from_iter(placement.hosts());
        let slots = hosts.chunk_by(PartialEq::eq).map(|run| format!("{}:{}", run[0], run.len()));
        words.extend(["-host".to_owned(), text::join(slots, ",")]);
    }
    while let Some(word) = arguments.next() {
        match word.split_once('=') {
            None if PLACING.contains(&word.as_str()) => drop(arguments.next()),
            Some((option, _)) if PLACING.contains(&option) => {}
            _ => words.push(word),
        }
    }
    shell_words::join(words)
}
