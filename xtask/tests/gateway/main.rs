//! The real gateway in network namespaces, one module a topic. Run with `cargo xtask test`.

mod clash_api;
mod cold_start;
mod controller;
mod counters;
mod demo;
mod doctor;
mod failure;
mod household;
mod interfaces;
mod interop;
mod lab;
mod metrics;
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
