//! The cookies of one download. Some sites set one and redirect, to tell browsers from robots.

use hyper::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};

use super::url::Url;

const MAX_COOKIES: usize = 32;
const MAX_COOKIE_BYTES: usize = 4096;

/// They last for seconds, so their paths and dates are not looked at.
#[derive(Default)]
pub struct Cookies(Vec<Cookie>);

struct Cookie {
    name: String,
    value: String,
    host: String,
    covers_subdomains: bool,
}

impl Cookies {
    pub fn take_from(&mut self, url: &Url, answer: &HeaderMap) {
        let lines = answer.get_all(SET_COOKIE).iter();
        let lines = lines.filter(|line| line.len() <= MAX_COOKIE_BYTES);
        for cookie in lines.filter_map(|line| parse(url, line.to_str().ok()?)) {
            (self.0).retain(|old| old.name != cookie.name || old.host != cookie.host);
            if self.0.len() < MAX_COOKIES && !cookie.value.is_empty() {
                self.0.push(cookie);
            }
        }
    }

    /// A request may have only one such header, so any that it has already is extended.
    pub fn add_to(&self, url: &Url, request: &mut HeaderMap) {
        let applies = |cookie: &&Cookie| {
            url.host == cookie.host
                || (cookie.covers_subdomains && is_below(&url.host, &cookie.host))
        };
        let given = request.get_all(COOKIE).iter();
        let given = given.filter_map(|value| Some(value.to_str().ok()?.to_owned()));
        let ours = self.0.iter().filter(applies);
        let ours = ours.map(|cookie| format!("{}={}", cookie.name, cookie.value));
        let line = given.chain(ours).collect::<Vec<_>>().join("; ");
        if let Some(line) = HeaderValue::try_from(line).ok().filter(|it| !it.is_empty()) {
            request.insert(COOKIE, line);
        }
    }
}

fn parse(url: &Url, line: &str) -> Option<Cookie> {
    let (pair, attributes) = line.split_once(';').unwrap_or((line, ""));
    let (name, value) = pair.split_once('=')?;
    let mut attributes = attributes.split(';').filter_map(|it| it.split_once('='));
    let domain = attributes.find(|(key, _)| key.trim().eq_ignore_ascii_case("domain"));
    let domain = domain.map(|(_, it)| it.trim().trim_start_matches('.').to_ascii_lowercase());
    let is_own = |it: &str| it == url.host || (it.contains('.') && is_below(&url.host, it));
    domain.as_deref().is_none_or(is_own).then(|| Cookie {
        name: name.trim().into(),
        value: value.trim().into(),
        covers_subdomains: domain.is_some(),
        host: domain.unwrap_or_else(|| url.host.clone()),
    })
}

fn is_below(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain)
        .is_some_and(|it| it.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_goes_only_to_the_site_that_set_it() {
        let url = |host: &str| Url::parse(&format!("https://{host}/")).unwrap();
        let mut answer = HeaderMap::new();
        for line in [
            "a=0",
            "a=1; Path=/",
            "b=2; domain=.Site.example",
            "c=3; Domain=other.example",
            "d=4; Domain=example",
        ] {
            answer.append(SET_COOKIE, HeaderValue::from_static(line));
        }
        let mut cookies = Cookies::default();
        cookies.take_from(&url("www.site.example"), &answer);
        for (host, expected) in [
            ("www.site.example", Some("a=1; b=2")),
            ("cdn.site.example", Some("b=2")),
            ("website.example", None),
            ("other.example", None),
        ] {
            let mut request = HeaderMap::new();
            cookies.add_to(&url(host), &mut request);
            assert_eq!(request.get(COOKIE).map(|it| it.to_str().unwrap()), expected);
        }
    }
}
