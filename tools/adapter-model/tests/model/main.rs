//! Drives the model through libibverbs and libmlx5, as a program would.

mod faults;
mod programs;
mod rules;
mod support;
mod timing;
mod transfers;
