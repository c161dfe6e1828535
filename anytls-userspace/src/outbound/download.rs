//! Downloads through any exit, and through another when that one is blocked.

use std::collections::HashMap;
use std::io::BufRead;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::health::Tier;
use super::relay::Outbounds;
use crate::config::{Download, Secret, Target};
use crate::net::class::is_never_public;
use crate::net::http::{self, Connection, Cookies, Error, MAX_REDIRECTS, USER_AGENT, Url};
use crate::net::{Address, race};

/// For each 32 MiB that a download may have.
const DOWNLOAD_LIMIT: Duration = Duration::from_mins(5);
/// A censor often just drops packets, so the next way does not wait for a timeout.
const HEAD_START: Duration = Duration::from_millis(1500);
/// At the first start, the nodes arrive by a download of their own.
const NODE_WAIT: Duration = Duration::from_secs(10);
const NODE_POLL: Duration = Duration::from_millis(50);
const MAX_IDLE: usize = 16;
const IDLE_LIMIT: Duration = Duration::from_secs(5);
const MAX_REDIRECT_BODY: usize = 16 << 10;
const MAX_HOSTS: usize = 256;

pub struct Get<'a> {
    pub download: &'a Download,
    /// The way to try first, unless the download has a `proxy`, which is then the only one.
    /// A subscription goes direct while its `proxy` leads nowhere.
    pub first: Target,
    /// Not so for a subscription, which is where nodes come from.
    pub waits_for_nodes: bool,
    pub known_version: Option<Version>,
}

/// The header that asks a server to spare us a copy that we have.
#[derive(Clone)]
pub struct Version(HeaderName, HeaderValue);

impl Version {
    pub fn of(answer: &HeaderMap) -> Option<Self> {
        let ask = |given, name| Some(Self(name, answer.get(given)?.clone()));
        ask(header::ETAG, header::IF_NONE_MATCH)
            .or_else(|| ask(header::LAST_MODIFIED, header::IF_MODIFIED_SINCE))
    }
}

/// Downloads that overlap in time. They share connections, and what they learn about each host.
pub struct Batch {
    outbounds: Arc<Outbounds>,
    idle: Mutex<Vec<(Instant, Link)>>,
    winners: Mutex<HashMap<String, Way>>,
}

#[derive(Clone, PartialEq)]
enum Way {
    To(Target),
    /// Whichever group or node is left to try, once there are nodes.
    Detour,
}

const DIRECT: Way = Way::To(Target::Direct);

struct Link {
    origin: Url,
    way: Way,
    connection: Connection,
}

/// One try at a download, through all its redirects.
struct Attempt<'a> {
    batch: &'a Batch,
    get: &'a Get<'a>,
    ways: Vec<Way>,
    /// The way of the last connection, unless none could be made.
    taken: Option<Way>,
}

impl Batch {
    pub fn new(outbounds: Arc<Outbounds>) -> Self {
        Self {
            outbounds,
            idle: Mutex::default(),
            winners: Mutex::default(),
        }
    }

    /// `read` gets the body as it arrives, on another thread, and again if another way is tried.
    /// `None` if the known version is still current. The error holds no part of the URL.
    pub async fn get<T: Send + 'static>(
        &self,
        get: &Get<'_>,
        read: impl Fn(&mut dyn BufRead) -> T + Clone + Send + 'static,
    ) -> Result<Option<Response<T>>, String> {
        let url = Url::parse(get.download.url.expose()).map_err(|error| error.to_string())?;
        let size_limit = get.download.size_limit;
        let time_limit = DOWNLOAD_LIMIT * u32::try_from(size_limit.div_ceil(32 << 20)).unwrap_or(1);
        let mut attempt = Attempt {
            batch: self,
            get,
            ways: self.ways(get, &url),
            taken: None,
        };
        let mut first_error = None;
        loop {
            let (read, trying) = (read.clone(), &mut attempt);
            let url = url.clone();
            let whole = async move {
                let Some((answer, link)) = Box::pin(trying.follow(url)).await? else {
                    return Ok(None);
                };
                let (head, body) = answer.into_parts();
                let body = http::consume(body, size_limit, read).await?;
                self.keep(link);
                Ok(Some(Response::from_parts(head, body)))
            };
            let error = match timeout(time_limit, whole).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => error,
                Err(elapsed) => Error::from(elapsed),
            };
            let is_blocked = match error {
                Error::Io(_) | Error::Tls(_) | Error::Timeout(_) => true,
                Error::Status(status) => matches!(status.as_u16(), 403 | 451),
                _ => false,
            };
            let first_error = first_error.get_or_insert_with(|| error.to_string());
            match attempt.taken.take() {
                Some(way) if is_blocked && attempt.ways.len() > 1 => {
                    attempt.ways.retain(|other| *other != way);
                }
                _ => return Err(first_error.clone()),
            }
        }
    }

    fn ways(&self, get: &Get<'_>, url: &Url) -> Vec<Way> {
        if let Some(proxy) = &get.download.proxy {
            // Templates name a group that is empty until this very subscription has come.
            if !get.waits_for_nodes && self.outbounds.end_of(proxy).is_none() {
                return vec![DIRECT];
            }
            return vec![Way::To(proxy.clone())];
        }
        if matches!(url.address, Address::Ip(server) if is_never_public(server.ip())) {
            return vec![DIRECT];
        }
        let first = Way::To(get.first.clone());
        // What the rules send through a node goes direct only under TLS.
        let direct = url.secure.then_some(DIRECT);
        let ways = if !self.has_nodes() && matches!(get.first, Target::Proxy(_)) {
            [Some(first), direct, Some(Way::Detour)]
        } else if self.is_proxied(&get.first) {
            [Some(first), Some(Way::Detour), direct]
        } else {
            [Some(DIRECT), Some(Way::Detour), None]
        };
        ways.into_iter().flatten().collect()
    }

    fn has_nodes(&self) -> bool {
        self.outbounds.exits.table().nodes().next().is_some()
    }

    fn is_proxied(&self, target: &Target) -> bool {
        matches!(self.outbounds.resolve(target.clone()), Target::Proxy(_))
    }

    fn detour(&self, tried: &Target) -> Option<Target> {
        let table = self.outbounds.exits.table();
        let groups = table.groups.iter().map(|group| &group.config.name);
        let nodes = table.nodes().map(|node| &node.node.name);
        let others = groups.chain(nodes).cloned().map(Target::Proxy);
        let all = table.sources.detour.clone().into_iter().chain(others);
        let usable = all.filter(|target| {
            let has_nodes = (table.group(target.name())).is_none_or(|group| group.has_nodes);
            target != tried && has_nodes && self.is_proxied(target)
        });
        let mut usable = usable.peekable();
        let first = usable.peek().cloned();
        // A `select` group stays on its node though that is down.
        usable.find(|target| !self.is_down(target)).or(first)
    }

    fn is_down(&self, target: &Target) -> bool {
        let exits = &self.outbounds.exits;
        let end = (exits.get(target.name())).and_then(|exit| exit.end(&exits.context));
        end.is_none_or(|end| end.standing(&exits.context, None).tier == Tier::Down)
    }

    fn keep(&self, link: Link) {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
        if idle.len() < MAX_IDLE {
            idle.push((Instant::now(), link));
        }
    }

    fn reuse(&self, url: &Url, ways: &[Way]) -> Option<Link> {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
        let fits = |link: &Link| link.origin.is_same_origin(url) && ways.contains(&link.way);
        let index = idle.iter().rposition(|(_, link)| fits(link))?;
        Some(idle.remove(index).1)
    }
}

impl Attempt<'_> {
    async fn follow(&mut self, mut url: Url) -> Result<Option<(Response<Incoming>, Link)>, Error> {
        let mut headers = header_map(&self.get.download.headers)?;
        if let Some(Version(name, value)) = self.get.known_version.clone() {
            headers.insert(name, value);
        }
        let mut cookies = Cookies::default();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = url.request().body(Bytes::new()).map_err(|_| Error::Url)?;
            request.headers_mut().extend(headers.clone());
            cookies.add_to(&url, request.headers_mut());
            let (answer, link) = self.ask(&url, request).await?;
            let status = answer.status();
            if status == StatusCode::NOT_MODIFIED && self.get.known_version.is_some() {
                self.batch.keep(link);
                return Ok(None);
            } else if status.is_success() && status != StatusCode::PARTIAL_CONTENT {
                return Ok(Some((answer, link)));
            }
            let location = answer.headers().get(header::LOCATION);
            let location = location.filter(|_| status.is_redirection());
            let location = location.ok_or(Error::Status(status))?;
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()))?;
            if url.secure && !next.secure {
                return Err(Error::Downgrade);
            }
            if !next.is_same_origin(&url) {
                for private in [header::AUTHORIZATION, header::COOKIE, header::HOST] {
                    headers.remove(private);
                }
            }
            cookies.take_from(&url, answer.headers());
            let rest = http::read_body(answer.into_body(), MAX_REDIRECT_BODY);
            if let Ok(Ok(_)) = timeout(HEAD_START, rest).await {
                self.batch.keep(link);
            }
            url = next;
        }
        Err(Error::Redirects)
    }

    async fn ask(
        &mut self,
        url: &Url,
        request: Request<Bytes>,
    ) -> Result<(Response<Incoming>, Link), Error> {
        // The server may have closed it meanwhile.
        if let Some(mut link) = self.batch.reuse(url, &self.ways)
            && let Ok(answer) = link.connection.start(request.clone()).await
        {
            self.taken = Some(link.way.clone());
            return Ok((answer, link));
        }
        self.taken = None;
        let mut link = self.connect(url).await?;
        self.taken = Some(link.way.clone());
        let answer = link.connection.start(request).await?;
        let mut winners = self.batch.winners.lock();
        if winners.len() < MAX_HOSTS {
            winners.insert(url.host.clone(), link.way.clone());
        }
        Ok((answer, link))
    }

    /// Only connections race, so a server never gets the request twice at once.
    async fn connect(&self, url: &Url) -> Result<Link, Error> {
        let mut ways = self.ways.clone();
        let winner = self.batch.winners.lock().get(&url.host).cloned();
        ways.sort_by_key(|way| Some(way) != winner.as_ref());
        let (ways, failures) = (&ways, &Mutex::new(Vec::new()));
        let start = |index: usize| -> crate::net::BoxFuture<'_, Result<Connection, ()>> {
            Box::pin(async move {
                let target = self.target(&ways[index]).await.ok_or(())?;
                let stream = self.batch.outbounds.connect(&target, url.address.clone());
                let opened = async { http::open(url, stream.await?).await }.await;
                opened.map_err(|error| failures.lock().push((index, target, error)))
            })
        };
        if let Some(Ok((index, connection))) = race(ways.len(), HEAD_START, start).await {
            return Ok(Link {
                origin: url.clone(),
                way: ways[index].clone(),
                connection,
            });
        }
        let mut failures = failures.lock();
        failures.sort_by_key(|(index, ..)| *index);
        let words = failures.iter().map(|(_, target, error)| match target {
            _ if failures.len() == 1 => error.to_string(),
            Target::Direct => format!("directly: {error}"),
            _ => format!("through {}: {error}", target.name()),
        });
        Err(Error::Unreachable(words.collect::<Vec<_>>().join("; ")))
    }

    async fn target(&self, way: &Way) -> Option<Target> {
        let deadline = Instant::now() + NODE_WAIT;
        let may_wait = self.get.waits_for_nodes && *way != DIRECT;
        while may_wait && !self.batch.has_nodes() && Instant::now() < deadline {
            sleep(NODE_POLL).await;
        }
        match way {
            Way::To(target) => Some(target.clone()),
            Way::Detour => self.batch.detour(&self.get.first),
        }
    }
}

fn header_map(given: &[(String, Secret)]) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        let name = HeaderName::try_from(name).map_err(|_| Error::Header)?;
        let value = HeaderValue::try_from(value.expose()).map_err(|_| Error::Header)?;
        headers.try_append(name, value).map_err(|_| Error::Header)?;
    }
    for (name, value) in [(header::USER_AGENT, USER_AGENT), (header::ACCEPT, "*/*")] {
        headers
            .entry(name)
            .or_insert(HeaderValue::from_static(value));
    }
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    Ok(headers)
}
