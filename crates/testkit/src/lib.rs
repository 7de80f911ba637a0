//! Conformance suites and a harness that runs tests on several ranks.
