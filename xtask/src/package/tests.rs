//! The archives are read back by the system's `tar` and `sha256sum`, not by our own code.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{Arch, apk, contents, cross, write_packages};
use crate::shell;

const BINARY: &[u8] = b"the program";
const STEM: &str = "anytls-gateway_1.2.3-r1_aarch64_generic";

#[test]
fn ipk_has_opkgs_members_in_order() {
    let folder = packages();
    assert_eq!(
        listing(folder.path(), &format!("{STEM}.ipk")),
        [
            "-rw-r--r-- ./debian-binary",
            "-rw-r--r-- ./data.tar.gz",
            "-rw-r--r-- ./control.tar.gz",
        ]
    );
    let format = sh(folder.path(), "tar -xOf *.ipk ./debian-binary");
    assert_eq!(format, "2.0\n");
}

#[test]
fn ipk_installs_the_service_and_a_private_config() {
    let folder = packages();
    sh(folder.path(), "tar -xf *.ipk");
    assert_eq!(
        listing(folder.path(), "data.tar.gz"),
        [
            "drwxr-xr-x ./",
            "drwxr-xr-x ./etc/",
            "drwxr-xr-x ./etc/anytls-gateway/",
            "-rw------- ./etc/anytls-gateway/config.yaml",
            "drwxr-xr-x ./etc/init.d/",
            "-rwxr-xr-x ./etc/init.d/anytls-gateway",
            "drwxr-xr-x ./etc/uci-defaults/",
            "-rwxr-xr-x ./etc/uci-defaults/anytls-gateway",
            "drwxr-xr-x ./lib/",
            "drwxr-xr-x ./lib/upgrade/",
            "drwxr-xr-x ./lib/upgrade/keep.d/",
            "-rw-r--r-- ./lib/upgrade/keep.d/anytls-gateway",
            "drwxr-xr-x ./usr/",
            "drwxr-xr-x ./usr/bin/",
            "-rwxr-xr-x ./usr/bin/anytls-gateway",
            "drwxr-xr-x ./usr/libexec/",
            "drwxr-xr-x ./usr/libexec/rpcd/",
            "-rwxr-xr-x ./usr/libexec/rpcd/anytls-gateway",
        ]
    );
    let binary = sh(folder.path(), "tar -xOf data.* ./usr/bin/anytls-gateway");
    assert_eq!(binary.as_bytes(), BINARY);
}

#[test]
fn ipk_describes_itself() {
    let folder = packages();
    sh(folder.path(), "tar -xf *.ipk && tar -xf control.tar.gz");
    let size = sh(folder.path(), "tar -xOf data.tar.gz").len();
    let control = sh(folder.path(), "test -x postinst -a -x prerm && cat control");
    for field in [
        "Package: anytls-gateway",
        "Version: 1.2.3-r1",
        "Architecture: aarch64_generic",
        "Depends: kmod-veth, ca-bundle",
        &format!("Installed-Size: {size}"),
    ] {
        assert!(control.lines().any(|line| line == field), "{control}");
    }
    let conffiles = sh(folder.path(), "cat conffiles");
    assert_eq!(conffiles, "/etc/anytls-gateway/config.yaml\n");
}

#[test]
fn tarball_unpacks_into_one_folder() {
    let folder = packages();
    let names = listing(folder.path(), &format!("{STEM}.tar.gz"));
    assert!(names.iter().all(|line| line.contains(&format!(" {STEM}/"))));
    assert!(names.contains(&format!("-rwxr-xr-x {STEM}/anytls-gateway")));
    assert!(names.contains(&format!("-rw-r--r-- {STEM}/anytls-gateway.service")));
}

#[test]
fn checksums_cover_every_package() {
    assert_eq!(
        sh(packages().path(), "sha256sum -c *.sha256"),
        format!("{STEM}.ipk: OK\n{STEM}.tar.gz: OK\n")
    );
}

#[test]
fn packages_are_reproducible() {
    let (first, second) = (packages(), packages());
    let sums = |folder: &TempDir| sh(folder.path(), "cat *.sha256");
    assert_eq!(sums(&first), sums(&second));
    // Two runs may share a second, so look at gzip's time stamp too. `listing` checks tar's.
    let ipk = std::fs::read(first.path().join(format!("{STEM}.ipk"))).unwrap();
    assert_eq!(ipk[4..8], [0; 4]);
}

#[test]
fn apk_lists_name_the_service_and_the_shipped_config() {
    let folder = tempfile::tempdir().unwrap();
    let files = apk::with_lists(&contents::gateway(BINARY, Arch::X86_64, "1"));
    files.write(folder.path()).unwrap();
    let list = sh(folder.path(), "cat lib/apk/packages/anytls-gateway.list");
    assert!(list.contains("\n/etc/init.d/anytls-gateway\n"), "{list}");
    let check = r#"read path hash < lib/apk/packages/anytls-gateway.conffiles_static
        echo "$hash  .$path" | sha256sum -c && stat -c %a ".$path""#;
    assert_eq!(
        sh(folder.path(), check),
        "./etc/anytls-gateway/config.yaml: OK\n600\n"
    );
}

#[test]
fn versions_take_apks_form() {
    assert_eq!(contents::version("1.2.3", 1), "1.2.3-r1");
    assert_eq!(contents::version("1.2.3-rc.1", 2), "1.2.3_rc1-r2");
}

#[test]
fn a_binary_that_is_too_large_or_names_the_build_machine_is_refused() {
    let inspect = |binary: &[u8]| cross::inspect(binary, Arch::Aarch64Generic, &["/home/me"]);
    inspect(b"\xff/cargo/registry/lib.rs").unwrap();
    let error = inspect(b"\xff/home/me/lib.rs").unwrap_err();
    assert!(error.to_string().contains("/home/me"), "{error}");
    let error = inspect(&vec![0; 6656 << 10]).unwrap_err();
    assert!(error.to_string().contains("6815744"), "{error}");
}

fn packages() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let package = contents::gateway(BINARY, Arch::Aarch64Generic, "1.2.3-r1");
    write_packages(
        folder.path(),
        &package,
        Some(&contents::loose(BINARY)),
        false,
    )
    .unwrap();
    folder
}

/// Each member's mode and name. All must belong to root and carry the fixed time.
fn listing(folder: &Path, archive: &str) -> Vec<String> {
    sh(folder, &format!("tar --utc -tvzf {archive}"))
        .lines()
        .map(|line| match *line.split_whitespace().collect::<Vec<_>>() {
            [mode, "0/0", _, "2025-01-01", "00:00", name] => format!("{mode} {name}"),
            _ => panic!("wrong owner or time: {line}"),
        })
        .collect()
}

pub(super) fn sh(folder: &Path, script: &str) -> String {
    let mut sh = Command::new("sh");
    sh.args(["-c", script]).env("LC_ALL", "C");
    shell::read(sh.current_dir(folder)).unwrap()
}
