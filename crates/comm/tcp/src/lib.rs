//! Authenticated TCP connections and the TCP transport.
