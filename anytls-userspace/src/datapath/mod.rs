//! Loads the eBPF programs and keeps the kernel side in step with the config.
