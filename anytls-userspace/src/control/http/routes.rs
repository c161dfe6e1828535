//! Takes each request through the guards to its handler.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::json;

use super::call::{self, Call};
use super::clash::{configs, connections, live, proxies, rules};
use super::reply::{self, Problem, Reply, Response};
use super::{Api, metrics, ui};
use crate::control::{Command, View};
use crate::inbound::Permit;

impl Api {
    pub(super) async fn answer(&self, request: Request<Incoming>, permit: Arc<Permit>) -> Response {
        let origin = self.guard.listed_origin(request.headers());
        let reply = self.screen(Call { request, permit }).await;
        let mut response = reply.unwrap_or_else(Problem::into_response);
        let status = response.status();
        let headers = response.headers_mut();
        let text = HeaderValue::from_static;
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, text("nosniff"));
        // Another site could frame the dashboard, and have its buttons clicked.
        headers.insert(header::X_FRAME_OPTIONS, text("SAMEORIGIN"));
        headers
            .entry(header::CACHE_CONTROL)
            .or_insert(text("no-store"));
        if let Some(origin) = origin {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(header::VARY, text("Origin"));
        }
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            // A stranger does not keep its place among the clients.
            headers.insert(header::CONNECTION, text("close"));
        }
        response
    }

    async fn screen(&self, call: Call) -> Reply {
        let (method, headers) = (call.request.method().clone(), call.request.headers());
        let segments = call::segments(call.request.uri());
        let path: Vec<&str> = segments.iter().map(String::as_str).collect();
        // The dashboard's files are public: they hold the page that asks for the secret.
        if let (Some(folder), &Method::GET | &Method::HEAD) = (&self.settings.ui, &method) {
            let is_browser =
                call::header(headers, header::ACCEPT).is_some_and(|it| it.contains("text/html"));
            match path[..] {
                [] if is_browser => return ui::redirect(&ui::home(&self.view, folder)),
                ["ui", ..] => return ui::serve(folder, &path[1..], &call.request).await,
                _ => {}
            }
        }
        self.guard.check_origin(headers)?;
        if method == Method::OPTIONS {
            return Ok(preflight());
        }
        self.guard.check_secret(headers, call.request.uri())?;
        self.route(method.as_str(), &path, call).await
    }

    async fn route(&self, method: &str, path: &[&str], call: Call) -> Reply {
        let view = &self.view;
        let version = concat!("anytls-gateway ", env!("CARGO_PKG_VERSION"));
        match (method, path) {
            ("GET", []) => reply::json(&json!({"hello": "anytls-gateway"})),
            ("GET", ["version"]) => reply::json(&json!({"meta": true, "version": version})),
            ("GET", ["metrics"]) => self.aside(metrics::report).await,

            ("GET", ["configs"]) => configs::show(view, *self.mixed.lock()),
            ("PATCH", ["configs"]) => configs::change(view, call).await,
            ("PUT", ["configs"]) => configs::reload(view, call).await,

            ("POST", ["configs" | "upgrade", "geo"]) => rules::update_geodata(view).await,
            ("POST", ["upgrade", "ui"]) => ui::upgrade(view).await,

            ("GET", ["proxies"]) => self.aside(proxies::all).await,
            ("GET", ["group"]) => self.aside(proxies::groups).await,
            ("GET", ["proxies" | "group", name] | ["providers", "proxies", _, name])
                if path.len() == 2 || *name != "healthcheck" =>
            {
                let name = (*name).to_owned();
                self.aside(move |view| proxies::one(view, &name)).await
            }
            ("PUT", ["proxies", group]) => proxies::select(view, group, call).await,
            ("DELETE", ["proxies", group]) => proxies::unselect(view, group).await,
            (
                "GET",
                ["proxies", name, "delay"] | ["providers", "proxies", _, name, "healthcheck"],
            ) => proxies::delay(view, name, call).await,
            ("GET", ["group", name, "delay"]) => proxies::group_delay(view, name, call).await,

            ("GET", ["providers", "proxies"]) => self.aside(proxies::providers).await,
            ("GET", ["providers", "proxies", name]) => {
                let name = (*name).to_owned();
                self.aside(move |view| proxies::provider(view, &name)).await
            }
            ("PUT", ["providers", "proxies", name]) => {
                view.commands
                    .run(Command::UpdateProvider((*name).into()))
                    .await?;
                Ok(reply::done())
            }
            ("GET", ["providers", "proxies", name, "healthcheck"]) => {
                view.checks.test_provider(name).await?;
                Ok(reply::done())
            }

            ("GET", ["rules"]) => self.aside(rules::all).await,
            ("GET", ["providers", "rules"]) => self.aside(rules::providers).await,
            ("PUT", ["providers", "rules", name]) => rules::update(view, name).await,

            ("GET", ["connections"]) => connections::list(self, call).await,
            ("DELETE", ["connections"]) => Ok(connections::close_all(view)),
            ("DELETE", ["connections", id]) => Ok(connections::close(view, id)),

            ("POST", ["cache", "dns", "flush"]) => {
                view.dns.flush_cache();
                Ok(reply::done())
            }

            ("GET", ["traffic"]) => live::traffic(self, call),
            ("GET", ["memory"]) => live::memory(self, call),
            ("GET", ["logs"]) => live::logs(self, call),
            _ => Err(Problem::not_found()),
        }
    }

    async fn aside(&self, work: impl FnOnce(&View) -> Reply + Send + 'static) -> Reply {
        self.view.aside(work).await.map_err(Problem::unavailable)?
    }
}

fn preflight() -> Response {
    let mut response = reply::done();
    for (name, value) in [
        (
            "access-control-allow-methods",
            "GET, POST, PUT, PATCH, DELETE",
        ),
        (
            "access-control-allow-headers",
            "Authorization, Content-Type",
        ),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "300"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}
