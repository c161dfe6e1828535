//! Cuts a URL into its parts. What makes each part valid is for the caller to say.

/// `scheme://user@host:port/path?query#fragment`, with an absent part empty. It cannot be printed,
/// since any part may be a secret.
#[derive(Clone, Copy)]
pub struct UrlParts<'a> {
    pub scheme: &'a str,
    /// With any password, and still percent-encoded.
    pub user: Option<&'a str>,
    /// The host and the port.
    pub authority: &'a str,
    /// With its leading slash.
    pub path: &'a str,
    pub query: &'a str,
    pub fragment: &'a str,
}

impl<'a> UrlParts<'a> {
    pub fn of(url: &'a str) -> Self {
        Self::split(url, false)
    }

    /// For links that have no path, and whose passwords may hold an unescaped slash.
    pub fn of_link(link: &'a str) -> Self {
        Self::split(link, true)
    }

    fn split(url: &'a str, has_slashes_in_user: bool) -> Self {
        let is_scheme = |it: &str| {
            it.chars()
                .all(|c| c.is_ascii_alphanumeric() || "+-".contains(c))
        };
        let scheme = url.split_once("://").filter(|(it, _)| is_scheme(it));
        let (scheme, rest) = scheme.unwrap_or(("", url));
        let (rest, fragment) = rest.split_once('#').unwrap_or((rest, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let slash = rest.find('/').filter(|_| !has_slashes_in_user);
        let at = rest[..slash.unwrap_or(rest.len())].rfind('@');
        let user = at.map(|at| &rest[..at]);
        let rest = &rest[at.map_or(0, |at| at + 1)..];
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Self {
            scheme,
            user,
            authority,
            path,
            query,
            fragment,
        }
    }

    pub fn has_scheme(&self, scheme: &str) -> bool {
        self.scheme.eq_ignore_ascii_case(scheme)
    }

    /// The host without brackets, and the port or nothing. `None` for a stray bracket or colon, as
    /// in an IPv6 address without brackets.
    pub fn host_and_port(&self) -> Option<(&'a str, &'a str)> {
        let (host, port) = match self.authority.strip_prefix('[') {
            Some(rest) => match rest.split_once(']')? {
                (host, "") => (host, ""),
                (host, port) => (host, port.strip_prefix(':')?),
            },
            None => (self.authority.split_once(':')).unwrap_or((self.authority, "")),
        };
        (!port.contains(':')).then_some((host, port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_ends_where_the_next_may_start() {
        let parts = |url: UrlParts<'static>| {
            let (host, port) = url.host_and_port().unwrap_or(("?", "?"));
            let user = url.user.unwrap_or("-");
            [
                url.scheme,
                user,
                host,
                port,
                url.path,
                url.query,
                url.fragment,
            ]
            .join("|")
        };
        for (url, expected) in [
            (
                "a://u:p@x@[::1]:2/b@c?d/e#f?g",
                "a|u:p@x|::1|2|/b@c|d/e|f?g",
            ),
            ("h.example/?to=http://x", "|-|h.example||/|to=http://x|"),
            ("udp://2001:db8::1", "udp|-|?|?|||"),
        ] {
            assert_eq!(parts(UrlParts::of(url)), expected);
        }
        assert_eq!(parts(UrlParts::of_link("a://p/q@h/#n")), "a|p/q|h||/||n");
    }
}
