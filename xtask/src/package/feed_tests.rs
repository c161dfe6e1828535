//! The web page's package, and the feed as a router would take it in.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::feed::{Feed, url};
use super::keys::Keys;
use super::tests::sh;
use super::tree::Tree;
use super::{Arch, contents, lmo, luci};

const URL: &str = "https://feed.example/a";

const PO: &str = r#"msgid ""
msgstr ""
"Language: zh_Hans\n"
"Plural-Forms: nplurals=1; plural=0;\n"

# A comment
msgid "Node"
msgstr "节点"

msgid "Say \"hi\" "
"…"
msgstr "说"

msgctxt "ab"
msgid "Log"
msgstr "日志"

msgid "%d a"
msgid_plural "%d as"
msgstr[0] "%d 个"

msgid "Nodes"
msgstr "x"

msgid "Ok…!é"
msgstr "y"

msgid "Untranslated"
msgstr ""
"#;

#[test]
fn translations_are_stored_under_the_keys_that_lucis_compiler_gives_them() {
    let lmo = lmo::compile(PO).unwrap();
    let number = |at: usize| u32::from_be_bytes(lmo[at..at + 4].try_into().unwrap()) as usize;
    let entries = (number(lmo.len() - 4)..lmo.len() - 4)
        .step_by(16)
        .map(|at| {
            let text = &lmo[number(at + 8)..][..number(at + 12)];
            (number(at), str::from_utf8(text).unwrap())
        });
    assert_eq!(
        entries.collect::<Vec<_>>(),
        [
            (0, "nplurals=1; plural=0;"),
            (0x4ad6_606e, "节点"),
            (0x7022_a343, "x"),
            (0x75c5_ee0b, "y"),
            (0x7768_bcb2, "日志"),
            (0xda99_bb92, "%d 个"),
            (0xeb46_3622, "说"),
        ]
    );
    for bad in [
        "msgid \"a",
        "msgstr \"a\"",
        &"msgid \"a\"\nmsgstr \"b\"\n".repeat(2),
    ] {
        lmo::compile(bad).unwrap_err();
    }
}

/// Has `feed`, `keys`, and an `etc` as a router's.
fn feed() -> TempDir {
    let top = tempfile::tempdir().unwrap();
    let files = Tree::default()
        .with("luci/htdocs/view/a.js", 0o600, "view")
        .with("luci/root/usr/share/a.json", 0o600, "{}")
        .with("luci/po/zh_Hans/anytls-gateway.po", 0o600, PO)
        .with("etc/opkg/customfeeds.conf", 0o644, "# mine\nsrc/gz other x")
        .with(
            "etc/openwrt_release",
            0o644,
            "DISTRIB_ARCH='aarch64_cortex-a76'",
        );
    files.write(top.path()).unwrap();
    let arch = Arch::Aarch64CortexA76;
    let page = luci::package(&top.path().join("luci"), "1-r1").unwrap();
    let feed = Feed {
        folder: &top.path().join("feed"),
        url: URL,
        keys: &Keys::open(&top.path().join("keys"), true, &[]).unwrap(),
        with_apk: false,
    };
    let gateway = contents::gateway(b"the program", arch, "1-r1");
    feed.write_packages(arch, &[&gateway, &page]).unwrap();
    feed.write_script(&[arch]).unwrap();
    top
}

/// Runs the script under busybox, on the folder's own `etc`.
const ADD_FEED: &str = "sed s,/etc/,./etc/,g feed/add-feed.sh | busybox sh";

#[test]
fn the_key_that_the_script_adds_verifies_the_index_and_the_index_each_package() {
    let top = feed();
    let sh = |script: &str| sh(top.path(), script);
    sh(ADD_FEED);
    sh(ADD_FEED);
    assert_eq!(
        sh("cat etc/opkg/customfeeds.conf"),
        format!("# mine\nsrc/gz other x\nsrc/gz anytls_gateway {URL}/opkg/aarch64_cortex-a76\n")
    );
    // opkg finds the key by the eight bytes that the signature names.
    let verify = r#"id=$(tail -1 feed/opkg/*/Packages.sig | base64 -d | od -An -tx1 -j2 -N8 | tr -d ' ')
        signify-openbsd -V -p "etc/opkg/keys/$id" -x feed/opkg/*/Packages.sig -m index 2>&1 || true"#;
    sh("gunzip -c feed/opkg/*/Packages.gz > index");
    assert_eq!(sh(verify), "Signature Verified\n");
    let sums = r#"awk '/^Filename/ {name = $2} /^SHA256sum/ {print $2 "  " name}' index > sums
        cd feed/opkg/* && sha256sum -c ../../../sums"#;
    assert_eq!(
        sh(sums),
        "anytls-gateway_1-r1_aarch64_cortex-a76.ipk: OK\nluci-app-anytls-gateway_1-r1_all.ipk: OK\n"
    );
    assert!(sh("cat index").contains("Depends: luci-base, anytls-gateway (>= 1-r1)\n"));
    sh("sed -i s/1-r1/1-r2/ index");
    assert!(sh(verify).contains("verification failed"));

    assert_eq!(
        sh("tar -xOf feed/opkg/*/luci*.ipk ./data.tar.gz | tar -tz | grep -v /$"),
        "./etc/uci-defaults/luci-app-anytls-gateway\n./usr/lib/lua/luci/i18n/anytls-gateway.zh-cn.lmo\n\
         ./usr/share/a.json\n./www/view/a.js\n"
    );
    let hook = |name: &str| {
        sh(&format!(
            "tar -xf feed/anytls-gateway-feed.ipk && tar -xf data.tar.gz && tar -xf control.tar.gz
             sed -i 's,/etc/,./etc/,g; s,/usr/,./usr/,' {name} usr/share/*/add-feed.sh
             busybox sh {name}; grep -c anytls etc/opkg/customfeeds.conf; ls etc/opkg/keys | wc -l"
        ))
    };
    assert_eq!(hook("prerm"), "0\n0\n");
    assert!(hook("postinst").ends_with("\n1\n1\n"));
    for (change, words) in [
        ("mkdir etc/apk", "no packages for apk"),
        (
            "echo DISTRIB_ARCH=mips > etc/openwrt_release",
            "nothing for mips",
        ),
    ] {
        let printed = sh(&format!("{change}\n{ADD_FEED} 2>&1 || true"));
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
fn installing_the_page_gives_its_files_a_new_date() {
    let hook = include_str!("../../../configs/openwrt/hooks/luci-changed.sh");
    let hook = ["/www/", "/etc/", "/tmp/"]
        .iter()
        .fold(hook.to_owned(), |it, top| it.replace(top, &top[1..]));
    let top = tempfile::tempdir().unwrap();
    let view = "www/luci-static/resources/view/anytls-gateway/a.js";
    let files = Tree::default()
        .with("hook", 0o644, hook)
        .with(view, 0o644, "");
    files.write(top.path()).unwrap();
    let script = format!("touch -d 2025-01-01 {view}; busybox sh hook; find www -type f -mtime -1");
    assert_eq!(sh(top.path(), &script), format!("{view}\n"));
}

#[test]
fn keys_are_never_replaced_made_unasked_or_kept_where_they_could_be_published() {
    let top = feed();
    let refusal = |folder: &str, create, public: &[&Path]| {
        let keys = Keys::open(&top.path().join(folder), create, public);
        keys.err().unwrap().to_string()
    };
    assert!(refusal("keys", true, &[]).contains("has keys already"));
    assert!(refusal("kyes", false, &[]).contains("has no keys"));
    std::os::unix::fs::symlink("feed", top.path().join("link")).unwrap();
    assert!(
        refusal("link/keys", true, &[&top.path().join("feed")]).contains("keep the keys outside")
    );
    assert!(!fs::exists(top.path().join("feed/keys")).unwrap());

    assert_eq!(url("https://feed.example/a/").unwrap(), URL);
    url("https://feed.example/it's").unwrap_err();
}
