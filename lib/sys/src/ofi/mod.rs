//! libfabric.
