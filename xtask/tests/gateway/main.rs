//! The real gateway in network namespaces, one module a topic. Run with `cargo xtask test`.

mod counters;
mod demo;
mod interop;
mod lab;
mod pool;
mod recovery;
mod reload;
mod streams;
mod support;
mod tls;
mod udp;
