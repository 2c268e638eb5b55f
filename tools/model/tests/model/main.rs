//! Drives the model through its C interface, as a program would.

mod faults;
mod programs;
mod rig;
mod rules;
mod transfers;
