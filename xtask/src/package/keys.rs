//! The keys that sign a feed. They are their owner's, and stay outside the checkout.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::shell;

/// OpenWrt's usign reads the keys and signatures of this program.
const SIGNIFY: &str = "signify-openbsd";
const OPKG_SECRET: &str = "opkg.sec";
const OPKG_PUBLIC: &str = "opkg.pub";
const APK_SECRET: &str = "apk.pem";

pub struct Keys(PathBuf);

impl Keys {
    /// `public` are the folders that must never hold them.
    pub fn open(folder: &Path, create: bool, public: &[&Path]) -> Result<Self> {
        let folder = resolve(folder)?;
        for place in public {
            ensure!(
                !folder.starts_with(resolve(place)?),
                "keep the keys outside {}, from where they could be published",
                place.display()
            );
        }
        shell::require(&[(SIGNIFY, SIGNIFY), ("openssl", "openssl")])?;
        let keys = Self(folder);
        let exist = [OPKG_SECRET, APK_SECRET]
            .iter()
            .any(|it| keys.0.join(it).exists());
        let shown = keys.0.display();
        ensure!(
            !(create && exist),
            "{shown} has keys already, which routers may trust: leave out --new-keys"
        );
        ensure!(
            create || exist,
            "{shown} has no keys: give --new-keys to make them"
        );
        if create {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&keys.0)?;
            keys.run(
                SIGNIFY,
                &[
                    "-G",
                    "-n",
                    "-c",
                    "anytls-gateway",
                    "-s",
                    OPKG_SECRET,
                    "-p",
                    OPKG_PUBLIC,
                ],
            )?;
            keys.run(
                "openssl",
                &[
                    "ecparam",
                    "-name",
                    "prime256v1",
                    "-genkey",
                    "-noout",
                    "-out",
                    APK_SECRET,
                ],
            )?;
        }
        Ok(keys)
    }

    /// Writes `FILE.sig`.
    pub fn sign_for_opkg(&self, file: &Path) -> Result<()> {
        let mut signify = Command::new(SIGNIFY);
        signify.args(["-S", "-s"]).arg(self.0.join(OPKG_SECRET));
        shell::run(signify.arg("-m").arg(file))
    }

    /// The name under which opkg looks for the public key, and the key.
    pub fn opkg_public(&self) -> Result<(String, String)> {
        let text = fs::read_to_string(self.0.join(OPKG_PUBLIC)).context(OPKG_PUBLIC)?;
        let encoded = text.lines().nth(1).unwrap_or_default();
        let key = BASE64_STANDARD.decode(encoded).context(OPKG_PUBLIC)?;
        let id = key.get(2..10).context("opkg.pub holds no key")?;
        let id = format!("{:016x}", u64::from_be_bytes(id.try_into()?));
        Ok((id, format!("untrusted comment: anytls-gateway\n{encoded}")))
    }

    pub fn apk_secret(&self) -> PathBuf {
        self.0.join(APK_SECRET)
    }

    pub fn apk_public(&self) -> Result<String> {
        self.run("openssl", &["ec", "-in", APK_SECRET, "-pubout"])
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        shell::read(Command::new(program).args(arguments).current_dir(&self.0))
    }
}

/// With links followed, as far as it exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|it| it.exists()).unwrap_or(&path);
    Ok(existing.canonicalize()?.join(path.strip_prefix(existing)?))
}
