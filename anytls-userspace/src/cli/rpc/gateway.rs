//! The calls that the running daemon answers.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::control::{self, Request, Status, is_stopped};
use crate::outbound::TestOptions;

const MAX_FAILURES: usize = 100;

/// A stopped gateway has nothing to list, which is no error.
fn list(socket: &Path, request: &Request) -> Result<Vec<Value>> {
    if is_stopped(socket) {
        return Ok(Vec::new());
    }
    control::ask(socket, request)
}

pub fn nodes(socket: &Path) -> Result<Value> {
    if is_stopped(socket) {
        return Ok(json!({"groups": [], "nodes": [], "providers": [], "main": null}));
    }
    let mut answer: Value = control::ask(socket, &Request::Nodes)?;
    let nodes = answer["nodes"].as_array_mut().into_iter().flatten();
    for node in nodes.filter_map(Value::as_object_mut) {
        node.remove("history");
    }
    let status: Status = control::ask(socket, &Request::Status)?;
    answer["main"] = status.main_exit.into();
    Ok(answer)
}

pub fn lists(socket: &Path) -> Result<Value> {
    Ok(json!({"lists": list(socket, &Request::Lists)?}))
}

pub fn devices(socket: &Path) -> Result<Value> {
    Ok(json!({"devices": list(socket, &Request::Devices)?}))
}

pub fn failures(socket: &Path) -> Result<Value> {
    let mut failures = list(socket, &Request::FailedFlows)?;
    failures.truncate(MAX_FAILURES);
    Ok(json!({"failures": failures}))
}

pub fn select(socket: &Path, group: String, member: Option<String>) -> Result<Value> {
    control::ask::<()>(socket, &Request::Select { group, member })?;
    Ok(json!({}))
}

pub fn test(socket: &Path, name: Option<String>) -> Result<Value> {
    let probe = TestOptions {
        url: None,
        timeout: None,
    };
    let results: Value = control::ask(socket, &Request::Test { name, probe })?;
    Ok(json!({"results": results}))
}

pub fn update(socket: &Path, name: Option<String>) -> Result<Value> {
    let lists: Value = control::ask(socket, &Request::UpdateLists(name))?;
    Ok(json!({"lists": lists}))
}
