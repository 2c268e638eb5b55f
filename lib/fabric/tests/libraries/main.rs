//! The transports on the real libpsm2 and libfabric.

mod ofi;
mod psm2;
mod ranks;
mod scenes;
