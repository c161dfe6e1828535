//! The calls about UCI's settings and the YAML file. They need no running daemon.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::jobs::Job;
use crate::config::uci::{self, Section, Settings, Uci, UciMode};
use crate::config::{Error, Input, NO_NODE, Warnings, reader};
use crate::daemon::Setup;
use crate::file;

/// Only root can write to that folder.
const UPLOAD: &str = "/var/run/anytls-gateway.upload";
const MAX_EDITED_BYTES: usize = 512 << 10;

pub fn networks(uci: &Uci) -> Result<Value> {
    Ok(json!({"networks": uci::networks::read(&uci.folder)?}))
}

pub fn check_settings(mut uci: Uci, sections: Vec<Map<String, Value>>) -> Value {
    uci.draft_settings = Some(sections.into_iter().map(section).collect());
    let settings = uci.read_settings();
    let is_enabled = settings.as_ref().is_ok_and(Settings::is_enabled);
    let wants_file = settings.is_ok_and(|it| it.chosen_mode() == Some(UciMode::File));
    let mut warnings = Warnings::default();
    let error = Input::Uci(uci.clone())
        .load(&mut warnings)
        .err()
        .filter(|error| {
            // A broken file must not keep anyone from switching the gateway off.
            let counts = is_enabled || uci::option_of(error).is_some();
            counts && (wants_file || error.cause() != NO_NODE)
        });
    let outcome = error.map_or_else(|| uci.try_draft(), Err);
    verdict(outcome.map(|()| warnings.lines()))
}

fn section(fields: Map<String, Value>) -> Section {
    let text = |value: Value| match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    };
    let mut section = Section::default();
    for (name, value) in fields {
        match (name.as_str(), value) {
            (".type", value) => section.kind = text(value),
            (".name", value) => section.name = text(value),
            _ if name.starts_with('.') => {}
            (_, Value::Array(values)) => {
                section
                    .options
                    .insert(name, values.into_iter().map(text).collect());
            }
            (_, value) => {
                section.options.insert(name, vec![text(value)]);
            }
        }
    }
    section.options.retain(|_, values| {
        values.retain(|value| !value.is_empty());
        !values.is_empty()
    });
    section
}

pub fn read_file(uci: &Uci) -> Result<Value> {
    if !uci.yaml.exists() {
        return Ok(json!({"text": ""}));
    }
    let text = reader::read_text(&uci.yaml, reader::MAX_BYTES)?;
    ensure!(
        text.len() <= MAX_EDITED_BYTES,
        "the file is too large to edit here; upload a new one instead"
    );
    Ok(json!({"text": text}))
}

pub fn check_file(uci: Uci, text: Option<String>) -> Result<Value> {
    let text = text_or_upload(text)?;
    Ok(verdict(text.and_then(|text| check_text(uci, text))))
}

pub fn write_file(uci: Uci, text: Option<String>, socket: &Path) -> Result<Value> {
    let is_upload = text.is_none();
    let (path, text) = (uci.yaml.clone(), text_or_upload(text)?);
    if is_upload {
        fs::remove_file(UPLOAD)?;
    }
    let checked = text.clone().and_then(|text| check_text(uci, text));
    if let (Ok(text), Ok(_)) = (text, &checked) {
        file::replace(&path, text.as_bytes()).context("cannot save the file")?;
        (Job::Reload.start(socket, None)).context("the file is saved, but not yet in use")?;
    }
    Ok(verdict(checked))
}

/// The inner error is about the upload's content.
fn text_or_upload(text: Option<String>) -> Result<Result<String, Error>> {
    let upload = Path::new(UPLOAD);
    ensure!(
        text.is_some() || upload.is_file(),
        "there is no `text` and no upload"
    );
    Ok(text.map_or_else(|| reader::read_text(upload, reader::MAX_BYTES), Ok))
}

fn check_text(mut uci: Uci, text: String) -> Result<Vec<String>, Error> {
    uci.draft_yaml = Some(text);
    Ok(Setup::load(&Input::Uci(uci))?.warnings)
}

/// From the warnings, or else the errors.
fn verdict(outcome: Result<Vec<String>, Error>) -> Value {
    let describe = |error: Error| {
        let (section, option) = uci::option_of(&error).unzip();
        json!({
            "message": error.message(),
            "section": section,
            "option": option.flatten(),
            "line": error.line(),
            "key": Some(error.key()).filter(|key| section.is_none() && !key.is_empty()),
        })
    };
    let (warnings, errors) = match outcome {
        Ok(warnings) => (warnings, Vec::new()),
        Err(error) => (Vec::new(), error.split().map(describe).collect()),
    };
    json!({"ok": errors.is_empty(), "warnings": warnings, "errors": errors})
}

pub fn dashboard(uci: Uci) -> Result<Value> {
    let config = Input::Uci(uci).load(&mut Warnings::default())?;
    let controller = (config.controller).filter(|it| !it.address.ip().is_loopback());
    let within = || {
        let served = controller.as_ref()?.ui.as_ref()?;
        let folder = config.dashboard.as_ref()?.path.strip_prefix(served).ok()?;
        Some(Path::new("/ui").join(folder).join("").display().to_string())
    };
    let path = within();
    let controller = controller.filter(|_| path.is_some());
    Ok(json!({
        "port": controller.as_ref().map(|it| it.address.port()),
        "secret": controller.as_ref().and_then(|it| Some(it.secret.as_ref()?.expose())),
        "path": path,
    }))
}
