//! Feeds the parser that `FUZZ_TARGET` names; `cargo xtask fuzz` builds and runs it. Given files,
//! such as a crash that it has saved, it replays them.
//!
//! With `FUZZ_SEEDS` set, it writes each target's seeds to a folder in that one, and ends.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, io, process};

use anytls_userspace::FUZZ_TARGETS;

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let target = FUZZ_TARGETS.iter().find(|target| target.name == name);
    target.expect("FUZZ_TARGET names a parser").check
});

libfuzzer_sys::fuzz_target!(
    init: {
        if let Some(folder) = env::var_os("FUZZ_SEEDS") {
            write_seeds(folder.as_ref()).expect("the seeds are written");
            process::exit(0);
        }
    },
    |input: &[u8]| CHECK(input)
);

/// Prints the targets' names.
fn write_seeds(folder: &Path) -> io::Result<()> {
    for target in FUZZ_TARGETS {
        let folder = folder.join(target.name);
        fs::create_dir_all(&folder)?;
        for (index, seed) in target.seeds.iter().enumerate() {
            fs::write(folder.join(format!("seed-{index}")), seed)?;
        }
        println!("{}", target.name);
    }
    Ok(())
}
