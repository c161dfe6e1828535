//! `cargo xtask feed`: a folder of signed packages for any web server, and a script that adds it
//! to a router.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::contents::{self, Package};
use super::keys::Keys;
use super::{Arch, Build, Tree, apk, ipk, luci};
use crate::shell;

const SCRIPT: &str = include_str!("../../../configs/openwrt/add-feed.sh");
const INSTALLED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/feed-installed.sh");
const REMOVING_HOOK: &str = include_str!("../../../configs/openwrt/hooks/feed-removing.sh");

#[derive(clap::Args)]
pub struct Args {
    /// Where routers will find the folder
    #[arg(long, value_parser = url)]
    url: String,
    /// The folder with your signing keys, outside the checkout
    #[arg(long, value_name = "FOLDER")]
    keys: PathBuf,
    /// Make the keys, the first time
    #[arg(long)]
    new_keys: bool,
    /// Only these architectures [default: all]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// Where to write it [default: target/feed]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    #[command(flatten)]
    build: Build,
}

pub(super) struct Feed<'a> {
    pub folder: &'a Path,
    pub url: &'a str,
    pub keys: &'a Keys,
    pub with_apk: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = (args.output.clone()).unwrap_or_else(|| shell::target_dir().join("feed"));
    let architectures = match &args.arch[..] {
        [] => Arch::value_variants(),
        chosen => chosen,
    };
    args.build.check(architectures)?;
    let version = args.build.version();
    let page = luci::package(&shell::root().join("luci"), &version)?;
    let feed = Feed {
        folder: &folder,
        url: &args.url,
        keys: &Keys::open(&args.keys, args.new_keys, &[shell::root(), &folder])?,
        with_apk: apk::tool_is_installed(),
    };
    for &arch in architectures {
        let gateway = contents::gateway(&args.build.binary(arch)?, arch, &version);
        feed.write_packages(arch, &[&gateway, &page])?;
    }
    feed.write_script(architectures)?;
    if !feed.with_apk {
        eprintln!("xtask: no apk feed (for OpenWrt 25.12): that needs apk-tools 3 on the PATH");
    }
    println!(
        "Publish {} at {}. Then, on a router:",
        folder.display(),
        args.url
    );
    println!("  wget -O - {}/add-feed.sh | sh", args.url);
    Ok(())
}

impl Feed<'_> {
    pub fn write_packages(&self, arch: Arch, packages: &[&Package]) -> Result<()> {
        let [for_opkg, for_apk] = ["opkg", "apk"].map(|it| self.folder.join(it).join(arch.name()));
        // An earlier run's files would pass for this one's.
        for folder in [&for_opkg, &for_apk].into_iter().filter(|it| it.exists()) {
            fs::remove_dir_all(folder)?;
        }
        self.write_for_opkg(&for_opkg, packages)?;
        if self.with_apk {
            apk::write_feed(&for_apk, packages, &self.keys.apk_secret())?;
        }
        Ok(())
    }

    fn write_for_opkg(&self, folder: &Path, packages: &[&Package]) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut index = String::new();
        for package in packages {
            let bytes = ipk::build(package)?;
            index += &ipk::index_entry(package, &bytes);
            fs::write(folder.join(package.stem() + ".ipk"), bytes)?;
        }
        // usign hashes wrongly at these two lengths, and so would refuse a good signature.
        if matches!((64 + index.len()) % 128, 110 | 111) {
            index += "\n\n";
        }
        let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
        gzip.write_all(index.as_bytes())?;
        fs::write(folder.join("Packages.gz"), gzip.finish()?)?;
        fs::write(folder.join("Packages"), index)?;
        self.keys.sign_for_opkg(&folder.join("Packages"))
    }

    pub fn write_script(&self, architectures: &[Arch]) -> Result<()> {
        let (id, opkg_key) = self.keys.opkg_public()?;
        let apk_key = self.with_apk.then(|| self.keys.apk_public()).transpose()?;
        let names: Vec<_> = architectures.iter().map(|arch| arch.name()).collect();
        let script = SCRIPT
            .replace("@OPKG_KEY_ID@", &id)
            .replace("@OPKG_KEY@", &opkg_key)
            .replace("@APK_KEY@", apk_key.unwrap_or_default().trim())
            .replace("@ARCHITECTURES@", &names.join(" "))
            .replace("@URL@", self.url);
        let wrapped = ipk::build(&script_package(&script))?;
        fs::write(self.folder.join("anytls-gateway-feed.ipk"), wrapped)?;
        Ok(fs::write(self.folder.join("add-feed.sh"), script)?)
    }
}

/// Runs the script, for those who can upload a package and have no shell.
fn script_package(script: &str) -> Package {
    Package {
        name: "anytls-gateway-feed",
        version: "1".into(),
        description: "Adds the feed of anytls-gateway, and its key",
        section: "net",
        arch: None,
        depends: &["libc"],
        companion: None,
        files: Tree::default().with("usr/share/anytls-gateway-feed/add-feed.sh", 0o755, script),
        config: None,
        opkg_hooks: &[("postinst", INSTALLED_HOOK), ("prerm", REMOVING_HOOK)],
        apk_hooks: &[],
    }
}

/// It goes into a shell script, and into lines that spaces divide.
pub(super) fn url(text: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._~:/%[]+".contains(c);
    ensure!(
        (text.starts_with("https://") || text.starts_with("http://")) && text.chars().all(is_plain),
        "expected a plain URL such as https://example.org/feed"
    );
    Ok(text.trim_end_matches('/').into())
}
