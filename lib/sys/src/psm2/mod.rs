//! libpsm2.
