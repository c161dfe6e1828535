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
            "drwxr-xr-x ./lib/",
            "drwxr-xr-x ./lib/upgrade/",
            "drwxr-xr-x ./lib/upgrade/keep.d/",
            "-rw-r--r-- ./lib/upgrade/keep.d/anytls-gateway",
            "drwxr-xr-x ./usr/",
            "drwxr-xr-x ./usr/bin/",
            "-rwxr-xr-x ./usr/bin/anytls-gateway",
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
    let files = apk::with_lists(&contents::installed(BINARY));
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
    let error = inspect(&vec![0; 6 << 20]).unwrap_err();
    assert!(error.to_string().contains("6291456"), "{error}");
}

fn packages() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let arch = Arch::Aarch64Generic;
    write_packages(folder.path(), BINARY, arch, "1.2.3-r1", false).unwrap();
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

fn sh(folder: &Path, script: &str) -> String {
    let mut sh = Command::new("sh");
    sh.args(["-c", script]).env("LC_ALL", "C");
    shell::read(sh.current_dir(folder)).unwrap()
}

/// Runs `action` of the init script, with stand-ins for procd and a config that is broken or not.
/// Returns the signals that it sent, and whether it asked for an instance.
fn init_script(state: &str, action: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let script = shell::root().join("configs/openwrt/anytls-gateway.init");
    let stand_ins = r#"PROG=true CONFIG=config PIDFILE=pid; echo 42 > pid
        enabled() { true; }; logger() { cat >/dev/null; }; kill() { echo "$1"; }
        procd_open_instance() { echo started; }; procd_set_param() { :; }
        procd_close_instance() { :; }; start() { start_service; }; stop() { stop_service; }"#;
    let all = format!(
        ". '{}'\n{stand_ins}\n{state}\n({action}) || true",
        script.display()
    );
    sh(folder.path(), &all).trim().replace('\n', " ")
}

#[test]
fn the_init_script_tells_a_restart_from_a_stop_and_boots_with_a_broken_file() {
    let (upgrade, disabled) = ("PKG_UPGRADE=1", "PKG_UPGRADE=1; enabled() { false; }");
    let (broken, with_copy) = ("PROG=false", "PROG=false; touch config.last-good");
    for (state, action, expected) in [
        ("", "stop", ""),
        ("", "restart", "-USR2 started"),
        (upgrade, "stop; start", "-USR2 started"),
        (disabled, "stop; start", ""),
        (broken, "boot", ""),
        (with_copy, "boot", "started"),
        (with_copy, "start", ""),
        (with_copy, "restart", ""),
    ] {
        assert_eq!(init_script(state, action), expected, "{state}: {action}");
    }
}
