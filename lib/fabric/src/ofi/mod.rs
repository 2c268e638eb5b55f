//! Any libfabric provider.
