//! The examples, which the reference shows, run as they are written.

#[path = "../../examples/datagram.rs"]
mod datagram;
#[path = "../../examples/rc.rs"]
mod rc;
#[expect(dead_code, reason = "its main reads the command line")]
#[path = "../../examples/write.rs"]
mod write;

use fabbench_fabric::TcpMailbox;
use fabbench_model::{Host, isolated};
use std::net::TcpListener;
use std::time::Duration;

#[test]
fn both_examples_run_and_break_no_rule() {
    isolated(Host::new("a"), || rc::main().and_then(|()| datagram::main()).unwrap()).assert_clean();
}

#[test]
fn the_write_example_runs_between_two_ranks_that_meet_over_tcp() {
    let both_ranks = || {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let rank = |rank| {
            let (secret, timeout) = ("0123456789abcdef", Duration::from_secs(60));
            let mut mailbox =
                TcpMailbox::join_with_secret(rank, &address, secret, timeout).unwrap();
            assert_eq!(&write::write(&mut mailbox).unwrap()[..], b"hello");
        };
        std::thread::scope(|scope| {
            scope.spawn(|| rank(1));
            rank(0);
        });
    };
    isolated(Host::new("a"), both_ranks).assert_clean();
}
