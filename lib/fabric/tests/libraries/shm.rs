use crate::ranks::{Rank, in_processes, under};
use fabbench_fabric::Transport;
use fabbench_fabric::shm::{Config, Shm};
use rustix::process::{Resource, Rlimit, setrlimit};

#[test]
fn a_file_size_limit_is_named_and_kills_nothing() {
    let connect = |rank: &mut Rank| {
        let limit = Some(1 << 20);
        setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
        let error = Shm::connect(&Config::default(), rank, &[]).err().unwrap();
        assert!(error.to_string().ends_with("limit of 1048576. Raise `ulimit -f`"), "{error}");
    };
    in_processes(1, |_, _| Vec::new(), |script| under("env", script), connect);
}
