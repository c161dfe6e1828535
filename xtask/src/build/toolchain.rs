//! What compiling Rust to eBPF needs beyond a stable toolchain: `rust-src` and `bpf-linker`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell;

/// Another compiler would give another object, and has an LLVM that this linker cannot use.
const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const LINKER_FEATURE: &str = "llvm-22";
const TARGET: &str = "bpfel-unknown-none";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub struct Toolchain {
    sysroot: PathBuf,
    host: String,
    rust_src: PathBuf,
    linker: PathBuf,
}

impl Toolchain {
    /// Installs whatever is missing.
    pub fn install() -> Result<Self> {
        let version = rustc_fact("release")?;
        ensure!(
            version == RUST_VERSION,
            "the eBPF object is built with Rust {RUST_VERSION}, and this is {version}: \
             run `rustup toolchain install {RUST_VERSION}`, then `cargo +{RUST_VERSION} xtask`"
        );
        let sysroot = sysroot()?;
        Ok(Self {
            host: rustc_fact("host")?,
            rust_src: rust_src()?,
            linker: linker(&sysroot)?,
            sysroot,
        })
    }

    /// A cargo command on the eBPF crate, whose output does not depend on where anything lives.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let home = std::env::home_dir().unwrap_or_default().join(".cargo");
        let cargo_home = std::env::var_os("CARGO_HOME").map_or(home, PathBuf::from);
        let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
        let flags = [
            // Only tracing programs depend on it, so one object serves every little-endian CPU.
            "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
            "-Ctarget-cpu=v2".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            // Otherwise every small copy or fill becomes a call to a loop over bytes.
            "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
            format!("-Clinker={}", self.linker.display()),
            remap(shell::root(), "."),
            remap(&cargo_home, "cargo"),
            remap(&self.rust_src, "library"),
            // Cargo names sources inside the checkout by their relative paths.
            remap(
                self.rust_src
                    .strip_prefix(shell::root())
                    .unwrap_or(&self.rust_src),
                "library",
            ),
        ];
        let mut cargo = shell::cargo();
        cargo
            .arg(subcommand)
            .args(["--package", "anytls-ebpf", "--release", "--target", TARGET])
            .arg("-Zbuild-std=core")
            .env("CARGO_TARGET_DIR", target_dir())
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("CARGO_INCREMENTAL", "0")
            // BTF is made from the debug information.
            .env("CARGO_PROFILE_RELEASE_DEBUG", "2")
            .env("CARGO_PROFILE_RELEASE_STRIP", "false")
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "3")
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_src);
        cargo
    }

    /// Where `cargo("build")` leaves the object.
    pub fn output() -> PathBuf {
        target_dir().join(TARGET).join("release/libanytls_ebpf.so")
    }

    pub fn objcopy(&self) -> Command {
        let tools = self.sysroot.join("lib/rustlib").join(&self.host);
        let mut objcopy = Command::new(tools.join("bin/rust-objcopy"));
        objcopy.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        objcopy
    }
}

/// The standard library's source folder, installed if it is missing.
pub fn rust_src() -> Result<PathBuf> {
    let in_sysroot = sysroot()?.join(LIBRARY);
    let prefix = shell::tools_dir().join("rust-src");
    let in_tools = prefix.join(LIBRARY);
    if let Some(found) = [&in_sysroot, &in_tools]
        .into_iter()
        .find(|dir| dir.is_dir())
    {
        return Ok(found.clone());
    }
    if shell::which("micromamba").is_none() {
        eprintln!("xtask: installing rust-src with rustup");
        shell::run(Command::new("rustup").args(["component", "add", "rust-src"]))?;
        return Ok(in_sysroot);
    }
    eprintln!("xtask: installing rust-src in {}", prefix.display());
    shell::run(
        Command::new("micromamba")
            .args(["create", "-q", "-y", "-c", "conda-forge", "--no-deps", "-p"])
            .arg(&prefix)
            .arg(format!("rust-src={}", rustc_fact("release")?)),
    )?;
    Ok(in_tools)
}

/// Builds the linker against the compiler's own LLVM, so that no other is needed.
fn linker(sysroot: &Path) -> Result<PathBuf> {
    let root = shell::tools_dir().join("bpf-linker");
    let linker = root.join("bin/bpf-linker");
    if linker.is_file() {
        return Ok(linker);
    }
    eprintln!("xtask: installing bpf-linker in {}", root.display());
    let llvm = fs::read_dir(sysroot.join("lib"))?
        .flatten()
        .find(|file| {
            file.file_name()
                .to_string_lossy()
                .starts_with("libLLVM.so.")
        })
        .context("this Rust toolchain has no shared LLVM library: install one with rustup")?;
    let prefix = shell::tools_dir().join("llvm");
    fs::create_dir_all(prefix.join("lib"))?;
    for name in [llvm.file_name(), "libLLVM.so".into()] {
        let link = prefix.join("lib").join(name);
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(llvm.path(), link)?;
    }
    shell::run(
        shell::cargo()
            .args([
                "install",
                "bpf-linker",
                "--locked",
                // The work is LLVM's, so optimising the linker would only triple its build time.
                "--debug",
                "--version",
                LINKER_VERSION,
            ])
            .args([
                "--no-default-features",
                "--features",
                LINKER_FEATURE,
                "--root",
            ])
            .arg(root)
            .env("LLVM_PREFIX", prefix),
    )?;
    Ok(linker)
}

fn target_dir() -> PathBuf {
    shell::target_dir().join("ebpf")
}

fn sysroot() -> Result<PathBuf> {
    let path = shell::read(Command::new("rustc").args(["--print", "sysroot"]))?;
    Ok(path.trim_end().into())
}

/// One line of `rustc -vV`.
fn rustc_fact(name: &str) -> Result<String> {
    shell::read(Command::new("rustc").arg("-vV"))?
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(": ")?.to_owned()))
        .with_context(|| format!("rustc does not tell its {name}"))
}
