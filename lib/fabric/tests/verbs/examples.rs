//! The examples, which the reference shows, run as they are written.

#[path = "../../examples/datagram.rs"]
mod datagram;
#[path = "../../examples/rc.rs"]
mod rc;

use fabbench_model::{Host, isolated};

#[test]
fn both_examples_run_and_break_no_rule() {
    isolated(Host::new("a"), || rc::main().and_then(|()| datagram::main()).unwrap()).assert_clean();
}
