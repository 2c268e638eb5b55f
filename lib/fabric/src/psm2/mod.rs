//! Omni-Path through libpsm2.
