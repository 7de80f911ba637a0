//! Settings, rendezvous, the key-value store and liveness.
