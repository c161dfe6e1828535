//! The AnyTLS client.
