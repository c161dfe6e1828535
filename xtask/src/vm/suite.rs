//! Which tests a guest runs. Emulation is slow, so each runs only what it can tell us
//! that the host cannot.

use anyhow::{Result, ensure};

/// Parts of test names.
#[derive(Clone, Copy)]
pub struct Suite(&'static [&'static str]);

impl Suite {
    /// Everything that depends on the kernel.
    pub const DATAPATH: Self = Self(&[
        "cold_start::",
        "counters::",
        "failure::a_",
        "failure::after_",
        "failure::on_failure_",
        "firewall::",
        "interfaces::",
        "leaks::a_block_holds_across",
        "leaks::a_call_",
        "leaks::a_restart_lets",
        "leaks::a_scan_",
        "leaks::another_socket",
        "neighbours::",
        "own_traffic::",
        "packets::",
        "tables::",
        "vm_only::",
    ]);
    /// Both protocols and families, a crash, every program, and the cases that only guests can run.
    pub const SHORT: Self = Self(&[
        "failure::on_failure_block",
        "packets::fragments",
        "vm_only::",
    ]);
    pub const PROTOCOL: Self = Self(&["anytls::"]);

    /// This suite, unless the user named tests.
    pub fn or_named(self, names: &[String]) -> Selection {
        if names.is_empty() {
            return Selection(self.0.iter().map(|&name| name.into()).collect());
        }
        Selection(names.to_vec())
    }
}

pub struct Selection(Vec<String>);

impl Selection {
    /// The test binary's arguments.
    pub fn arguments(&self) -> Vec<&str> {
        let flags = ["--include-ignored", "--test-threads=1", "--color=never"];
        let names = self.0.iter().map(String::as_str);
        flags.into_iter().chain(names).collect()
    }

    /// Counts the tests in the output of a successful run. A name that matched none is an
    /// error, or a renamed test would drop out unnoticed.
    pub fn count_passed(&self, output: &str) -> Result<usize> {
        let ran: Vec<&str> = (output.lines())
            .filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
            .map(|(name, _)| name)
            .collect();
        for wanted in &self.0 {
            ensure!(
                ran.iter().any(|name| name.contains(wanted)),
                "no test's name contains {wanted}"
            );
        }
        Ok(ran.len())
    }
}

#[cfg(test)]
mod tests {
    use super::Suite;

    #[test]
    fn a_name_that_selects_nothing_is_an_error() {
        let output = "test tcp::echo ... ok\ntest tcp::bulk ... ok\ntest result: ok. 2 passed\n";
        let count = |names| Suite(names).or_named(&[]).count_passed(output);
        assert_eq!(count(&["tcp::"]).unwrap(), 2);
        let error = count(&["tcp::", "udp::"]);
        assert!(error.unwrap_err().to_string().contains("udp::"));
    }
}
