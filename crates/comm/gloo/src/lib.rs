//! The Gloo backend.
