//! The real gateway in network namespaces, one module a topic. Run with `cargo xtask test`.

mod cold_start;
mod counters;
mod demo;
mod doctor;
mod failure;
mod household;
mod interfaces;
mod interop;
mod lab;
mod neighbours;
mod packets;
mod pool;
mod recovery;
mod reload;
mod rule_lists;
mod rules;
mod streams;
mod support;
mod tables;
mod terminal;
mod tls;
mod udp;
mod vm_only;
