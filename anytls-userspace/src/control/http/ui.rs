//! A dashboard's files, from `external-ui`.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use futures_util::stream::try_unfold;
use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, CONTENT_LENGTH, ETAG, HeaderValue, IF_NONE_MATCH, LOCATION};
use hyper::{Request, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tokio::task::spawn_blocking;

use super::call::header;
use super::reply::{self, Problem, Reply};
use crate::control::{Command, Fetches, ListKind, View};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const CHUNK: u64 = 64 * 1024;
/// Nothing else is served, so a config or a key that strays into the folder stays private.
const KINDS: [(&str, &str); 20] = [
    ("html", "text/html; charset=utf-8"),
    ("js", "text/javascript"),
    ("mjs", "text/javascript"),
    ("css", "text/css"),
    ("json", "application/json"),
    ("webmanifest", "application/manifest+json"),
    ("wasm", "application/wasm"),
    ("svg", "image/svg+xml"),
    ("png", "image/png"),
    ("jpg", "image/jpeg"),
    ("jpeg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
    ("avif", "image/avif"),
    ("ico", "image/x-icon"),
    ("woff", "font/woff"),
    ("woff2", "font/woff2"),
    ("ttf", "font/ttf"),
    ("otf", "font/otf"),
    ("eot", "application/vnd.ms-fontobject"),
];

enum Found {
    Folder,
    File {
        file: File,
        kind: &'static str,
        length: u64,
        version: String,
    },
}

pub async fn serve(folder: &Path, path: &[&str], request: &Request<Incoming>) -> Reply {
    let mut relative = relative(path).ok_or_else(Problem::not_found)?;
    if request.uri().path().ends_with('/') {
        relative.push("index.html");
    }
    let folder = folder.to_owned();
    let found = spawn_blocking(move || open(&folder, &relative)).await;
    let Ok(Some(Found::File {
        file,
        kind,
        length,
        version,
    })) = found
    else {
        if let Ok(Some(Found::Folder)) = found {
            // The page's links are relative to a folder. Two leading slashes would name a host.
            return redirect(&format!(
                "/{}/",
                request.uri().path().trim_start_matches('/')
            ));
        }
        return Err(Problem::not_found());
    };
    if header(request.headers(), IF_NONE_MATCH) == Some(&version) {
        let mut response = reply::empty(StatusCode::NOT_MODIFIED);
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        return Ok(response);
    }
    let chunks = try_unfold(file.take(length), |mut rest| async {
        let read = move || {
            let mut chunk = Vec::new();
            (&mut rest).take(CHUNK).read_to_end(&mut chunk)?;
            io::Result::Ok((!chunk.is_empty()).then(|| (chunk.into(), rest)))
        };
        spawn_blocking(read).await?
    });
    let mut response = reply::streamed(kind, chunks);
    let headers = response.headers_mut();
    headers.insert(CONTENT_LENGTH, length.into());
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.extend(
        version
            .try_into()
            .map(|version: HeaderValue| (ETAG, version)),
    );
    Ok(response)
}

pub async fn upgrade(view: &View) -> Reply {
    let update = Command::UpdateList(ListKind::Dashboard, Fetches::DASHBOARD.into());
    view.commands.run(update).await?;
    Ok(reply::done())
}

/// The path of the dashboard's page, which `external-ui-name` puts in a subfolder.
pub fn home(view: &View, served: &Path) -> String {
    let unpacked = view.fetches.dashboard().map(|download| download.path);
    let inside = unpacked
        .as_ref()
        .and_then(|it| it.strip_prefix(served).ok());
    let inside = inside.filter(|_| !served.join("index.html").exists());
    let parts = inside.into_iter().flatten();
    parts.fold("/ui/".into(), |path, part| {
        let part = percent_encode(part.as_encoded_bytes(), ESCAPED);
        format!("{path}{part}/")
    })
}

pub fn redirect(path: &str) -> Reply {
    let mut response = reply::empty(StatusCode::TEMPORARY_REDIRECT);
    let location = path.try_into().map_err(|_| Problem::not_found())?;
    response.headers_mut().insert(LOCATION, location);
    Ok(response)
}

/// Refuses `..`, hidden files, and slashes that came encoded.
fn relative(path: &[&str]) -> Option<PathBuf> {
    let is_plain = |name: &&str| !name.starts_with('.') && !name.contains(['/', '\\', '\0']);
    path.iter().all(is_plain).then(|| path.iter().collect())
}

fn open(folder: &Path, relative: &Path) -> Option<Found> {
    let folder = folder.canonicalize().ok()?;
    // A symbolic link may lead anywhere.
    let path = folder
        .join(relative)
        .canonicalize()
        .ok()
        .filter(|it| it.starts_with(&folder))?;
    if path.is_dir() {
        return Some(Found::Folder);
    }
    let extension = path.extension()?;
    let (_, kind) = KINDS
        .iter()
        .find(|(known, _)| extension.eq_ignore_ascii_case(known))?;
    // Opening a named pipe would wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(&path)
        .ok()?;
    let about = file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let length = about.len();
    let version = format!(
        "\"{:x}-{:x}-{length:x}\"",
        about.ctime(),
        about.ctime_nsec()
    );
    Some(Found::File {
        file,
        kind,
        length,
        version,
    })
}
