//! Routed devices as ordinary Burn devices.
