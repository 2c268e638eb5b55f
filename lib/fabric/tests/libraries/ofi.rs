use crate::ranks::{Rank, TIMEOUT, in_processes, under};
use crate::scenarios;
use fabbench_fabric::ofi::*;
use fabbench_fabric::{Buffer, Burst, ErrorKind, Mailbox, Messaging, Transport};
use fabbench_lab::{Guests, Kernel};
use fabbench_testkit::require;

fn config(provider: &str) -> Config {
    Config { provider: Some(provider.into()), one_host: true, ..Config::new().unwrap() }
}

fn is_installed() -> bool {
    under("env", "PATH=$PATH:/sbin ldconfig -p").contains("libfabric.so.1")
}

/// `filter` is the value of `FI_PROVIDER`.
fn here(count: usize, filter: Option<&str>, work: impl FnOnce(&mut Rank)) {
    require!(is_installed(), "libfabric");
    let config = Config::new().unwrap();
    let environment = |rank, count| {
        let filter = filter.map(|filter| ("FI_PROVIDER".into(), filter.into()));
        config.environment(rank, count, count).into_iter().chain(filter).collect()
    };
    in_processes(count, environment, |script| under("env", script), work);
}

fn refusal(config: &Config) -> String {
    Endpoint::open(config, 1, TIMEOUT).err().unwrap().to_string()
}

#[test]
fn shm_conforms() {
    here(2, None, |rank| scenarios::for_a_pair::<Ofi>(&config("shm"), rank));
}

#[test]
fn tcp_conforms() {
    here(2, None, |rank| scenarios::for_a_pair::<Ofi>(&config("tcp"), rank));
}

#[test]
fn verbs_conforms_in_a_guest() {
    let is_rank = std::env::var_os("TEST_RANK").is_some();
    require!(is_rank || Guests::available() && is_installed(), Guests::NEEDS);
    let config = Config { refuse_sockets: true, ..config("verbs") };
    let shell = |script: &str| {
        Guests::single(Kernel::V6_12).unwrap().run("a", script, 4 * TIMEOUT).unwrap().stdout
    };
    in_processes(
        2,
        |rank, count| config.environment(rank, count, count),
        shell,
        |rank| {
            scenarios::for_a_pair::<Ofi>(&config, rank);
            scenarios::all_to_all::<Ofi>(&config, rank);
            let peer = [1 - rank.rank()];
            let mut ofi = Ofi::connect(&config, rank, &peer).unwrap();
            assert_eq!(ofi.describe().device.unwrap(), "verbs/rxe0");
            let unregistered = Buffer::new(8).unwrap().lend();
            let error = ofi.recv(0, &unregistered, Burst::of(8)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
        },
    );
}

#[test]
fn joins_many_ranks() {
    here(4, None, |rank| {
        scenarios::all_to_all::<Ofi>(&config("shm"), rank);
        scenarios::all_to_all::<Ofi>(&config("tcp"), rank);
    });
}

#[test]
fn closes_when_the_peer_is_stopped() {
    here(2, None, |rank| {
        let endpoint = Endpoint::open(&config("shm"), 1, TIMEOUT).unwrap();
        assert_eq!(scenarios::files(&leftover_prefixes()), 1);
        drop(endpoint);
        scenarios::when_the_peer_is_stopped::<Ofi>(&config("shm"), rank, &leftover_prefixes());
    });
}

#[test]
fn ranks_on_different_providers_are_told_so() {
    here(2, None, |rank| {
        let (config, peer) = (config(["shm", "tcp"][rank.rank()]), [1 - rank.rank()]);
        let error = Ofi::connect(&config, rank, &peer).err().unwrap();
        assert!(error.cause().contains("but a peer chose"), "{error}");
    });
}

#[test]
fn fi_provider_is_honoured_and_named_when_it_excludes() {
    here(1, Some("tcp"), |_| {
        let any = Config { provider: None, ..config("") };
        let description = Endpoint::open(&any, 1, TIMEOUT).unwrap().describe();
        assert_eq!(description.device.unwrap(), "tcp/lo");
        assert_eq!(description.settings["libfabric"], providers().unwrap().version);
        let error = refusal(&config("shm"));
        assert!(error.contains("FI_PROVIDER=tcp excludes it. Usable here: tcp."), "{error}");
        let error = refusal(&Config { refuse_sockets: true, ..any });
        assert!(error.contains("only sockets (tcp)"), "{error}");
    });
}

#[test]
fn a_refusal_lists_the_choices() {
    here(1, None, |_| {
        let found = providers().unwrap();
        assert!(found.usable.iter().any(|usable| usable.provider == "shm" && !usable.sockets));
        let error = refusal(&config("nonesuch"));
        assert!(error.contains("(-61)") && error.contains("shm"), "{error}");
        let error = refusal(&Config { one_host: false, ..config("SHM") });
        assert!(error.contains("cannot reach other hosts"), "{error}");
        let error = refusal(&Config { domain: Some("nonesuch".into()), ..config("tcp") });
        assert!(error.contains("Choose one of") && error.contains("lo"), "{error}");
    });
}
