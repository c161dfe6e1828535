//! The real gateway in network namespaces, one module a topic. Run with `cargo xtask test`.

mod lab;
