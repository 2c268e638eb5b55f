//! Safe, zero-copy messaging.
