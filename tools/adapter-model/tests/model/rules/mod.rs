//! Each test breaks one rule, and checks both the adapter's answer and the record of it.

mod memory;
mod queues;
mod wire;

use fabbench_model::{Host, Rule, isolated};

use crate::support::two_rails;

#[track_caller]
fn caught_on(host: Host, rule: Rule, body: impl FnOnce()) {
    assert_eq!(isolated(host, body).broken_rules(), [rule]);
}

#[track_caller]
fn caught(rule: Rule, body: impl FnOnce()) {
    caught_on(two_rails(), rule, body);
}
