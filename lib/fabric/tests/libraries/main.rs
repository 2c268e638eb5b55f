//! The transports on the real libpsm2 and libfabric, and whatever else needs a process of its own.

mod ofi;
mod psm2;
mod ranks;
mod scenarios;
mod shm;
