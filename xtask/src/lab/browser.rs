//! Headless Chromium on a lab host, driven over its debugging pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{Host, Process, patience, wait_for};
use crate::shell;

/// Chromium reads orders on descriptor 3 and answers on 4. It has no sandbox to offer root, as
/// which every lab runs.
const LAUNCH: &str = "exec chromium --headless --no-sandbox --disable-gpu --lang=en-US \
    --no-first-run --disable-background-networking --disable-component-update --disable-sync \
    --window-size=1400,900 --remote-debugging-pipe --user-data-dir=\"$0\" \"$@\" 3<&0 4>&0";

pub struct Browser {
    _process: Process,
    pipe: BufReader<UnixStream>,
    session: Value,
    last_id: u64,
    /// What the page's scripts threw and did not catch.
    pub exceptions: Vec<String>,
}

impl Browser {
    /// With its Debian package.
    pub const PROGRAM: (&str, &str) = ("chromium", "chromium");

    pub fn open(host: &Host, profile: &Path, flags: &[&str]) -> Result<Self> {
        shell::require(&[Self::PROGRAM])?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(patience() * 4))?;
        let mut command = host.command("sh");
        command.args(["-c", LAUNCH]).arg(profile).args(flags);
        let mut browser = Self {
            _process: Process::spawn_with_input(command, OwnedFd::from(theirs).into()),
            pipe: BufReader::new(ours),
            session: Value::Null,
            last_id: 0,
            exceptions: Vec::new(),
        };
        let mut target = browser.order("Target.createTarget", &json!({"url": "about:blank"}))?;
        target["flatten"] = true.into();
        browser.session = browser.order("Target.attachToTarget", &target)?["sessionId"].take();
        browser.order("Runtime.enable", &json!({}))?;
        Ok(browser)
    }

    pub fn visit(&mut self, url: &str) -> Result<()> {
        self.order("Page.navigate", &json!({"url": url})).map(drop)
    }

    /// Loads a page and returns its text. Fails if the site has not answered within `limit`.
    pub fn text_of(&mut self, url: &str, limit: Duration) -> Result<String> {
        self.pipe.get_ref().set_read_timeout(Some(limit))?;
        let outcome = self.order("Page.navigate", &json!({"url": url}));
        self.pipe.get_ref().set_read_timeout(Some(patience() * 4))?;
        let error = &outcome.context("no answer in time")?["errorText"];
        ensure!(error.is_null(), "{url}: {error}");
        let is_loaded = format!(
            "location.href == {} && document.readyState == 'complete'",
            json!(url)
        );
        let script = format!("{is_loaded} && document.body.innerText");
        Ok(wait_for(url, || {
            Some(self.evaluate(&script).ok()?.as_str()?.to_owned())
        }))
    }

    pub fn evaluate(&mut self, script: &str) -> Result<Value> {
        let script = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        Ok(self.order("Runtime.evaluate", &script)?["result"]["value"].take())
    }

    /// Waits until the page's text matches a JavaScript regular expression.
    pub fn wait_text(&mut self, pattern: &str) {
        let script = format!("{pattern}.test(document.body.innerText)");
        wait_for(pattern, || {
            self.evaluate(&script).ok().filter(|it| *it == true)
        });
    }

    /// Waits for the element that `find` evaluates to, and clicks its middle with the mouse.
    pub fn click(&mut self, find: &str) -> Result<()> {
        let script = format!(
            "(async () => {{
                const middle = () => {{
                    const box = ({find}).getBoundingClientRect();
                    return {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
                }};
                const before = middle();
                await new Promise(later => setTimeout(later, 500));
                return before.x == middle().x && before.y == middle().y ? before : null;
            }})()"
        );
        let mut event = wait_for(find, || {
            self.evaluate(&script).ok().filter(|it| it["x"].is_number())
        });
        (event["button"], event["clickCount"]) = ("left".into(), 1.into());
        for kind in ["mousePressed", "mouseReleased"] {
            event["type"] = kind.into();
            self.order("Input.dispatchMouseEvent", &event)?;
        }
        Ok(())
    }

    pub fn screenshot(&mut self, path: &Path) -> Result<()> {
        self.evaluate("new Promise(animated => setTimeout(animated, 1500))")?;
        let shot = self.order("Page.captureScreenshot", &json!({}))?;
        let image = BASE64_STANDARD.decode(shot["data"].as_str().context("no image")?)?;
        Ok(std::fs::write(path, image)?)
    }

    fn order(&mut self, method: &str, params: &Value) -> Result<Value> {
        self.last_id += 1;
        let mut order = json!({"id": self.last_id, "method": method, "params": params});
        if !self.session.is_null() {
            order["sessionId"] = self.session.clone();
        }
        self.pipe
            .get_mut()
            .write_all(format!("{order}\0").as_bytes())?;
        loop {
            let mut message = Vec::new();
            self.pipe.read_until(0, &mut message)?;
            ensure!(message.pop() == Some(0), "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&message)?;
            if message["method"] == "Runtime.exceptionThrown" {
                let thrown = &message["params"]["exceptionDetails"]["exception"];
                self.exceptions.push(thrown["description"].to_string());
            } else if message["id"] == self.last_id {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }
}
