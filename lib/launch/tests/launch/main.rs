//! Launches real jobs of the fixture program.

mod cluster;
mod joining;
mod local;
mod mail;
mod placing;
mod ssh;
mod support;
