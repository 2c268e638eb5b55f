//! Environment variables, the only way to give either library some of its settings.

use crate::{Error, ErrorKind, Result};
use std::collections::BTreeMap;
use std::{env, fs};

/// Variables that a rank needs before its library loads, unless the user has set them.
pub type Environment = Vec<(String, String)>;

/// Sets those of `variables` that are not set yet, for a program that cannot start with them.
///
/// Fails if the process has a second thread, which could be reading the environment.
pub fn set_environment(variables: &Environment) -> Result<()> {
    for (name, value) in variables.iter().filter(|(name, _)| env::var_os(name).is_none()) {
        let refusal =
            |why| Error::new(ErrorKind::InvalidInput, format!("cannot set {name}: {why}"));
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(refusal("the name or the value is not allowed"));
        }
        if !fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
            return Err(refusal("other threads are running").advise("Set it before the start"));
        }
        // SAFETY: this is the only thread, so nothing else reads the environment or starts a thread.
        unsafe { env::set_var(name, value) };
    }
    Ok(())
}

/// What libpsm2 needs, whether it is loaded directly or by libfabric.
pub(crate) fn for_any_rank(local_rank: usize, local_ranks: usize) -> Environment {
    [
        // Without these two, ranks cannot share hardware contexts.
        ("MPI_LOCALRANKID", local_rank.to_string()),
        ("MPI_LOCALNRANKS", local_ranks.to_string()),
        // Opening a context would otherwise move the rank to a CPU of the driver's choice.
        ("HFI_NO_CPUAFFINITY", "1".into()),
    ]
    .map(|(name, value)| (name.into(), value))
    .into()
}

/// The variables with any of these prefixes, since each can change a figure. Job keys are left out.
pub(crate) fn recorded(prefixes: &[&str]) -> BTreeMap<String, String> {
    let wanted = |name: &str| {
        prefixes.iter().any(|prefix| name.starts_with(prefix)) && !name.ends_with("_UUID")
    };
    env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
        .filter(|(name, _)| wanted(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_set_while_another_thread_runs() {
        let variables = vec![("FABBENCH_NEVER_SET".into(), "1".into())];
        let error = std::thread::spawn(move || set_environment(&variables)).join().unwrap();
        assert!(error.unwrap_err().cause().contains("other threads"));
        assert!(env::var_os("FABBENCH_NEVER_SET").is_none());
    }
}
