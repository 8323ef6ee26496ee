//! Which names belong together: a site's twins, and a domain's hosts.

use psl::Type;

/// The name that a host shares with its `www.`.
pub fn site_name(mut host: &str) -> &str {
    while let Some(rest) = host.strip_prefix("www.").filter(|rest| rest.contains('.')) {
        host = rest;
    }
    host
}

/// A name and each of its parents, from the longest to the shortest.
pub fn with_parents(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}

/// Whether a host is `domain`, its twin, or a name under it.
pub fn is_under(host: &str, domain: &str) -> bool {
    site_name(host) == site_name(domain)
        || host.strip_suffix(domain).is_some_and(|it| it.ends_with('.'))
}

/// Such as `co.uk` or `github.io`, under which unrelated people have their names.
pub fn is_public_suffix(name: &str) -> bool {
    psl::suffix_str(name) == Some(name)
}

/// The domain that a name is registered under. A name that is itself a public suffix is its own.
///
/// The private section of the Public Suffix List is passed over, since it tells apart the tenants
/// of one platform, who share its servers.
pub fn registrable(name: &str) -> &str {
    let name = site_name(name);
    let mut rest = name;
    let suffix_length = loop {
        let Some(suffix) = psl::suffix(rest.as_bytes()) else { return name };
        let text = &rest[rest.len() - suffix.as_bytes().len()..];
        match text.split_once('.') {
            Some((_, parent)) if suffix.typ() == Some(Type::Private) => rest = parent,
            _ => break text.len(),
        }
    };
    with_parents(name).take_while(|it| it.len() > suffix_length).last().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Host;

    #[test]
    fn only_a_leading_www_makes_a_twin() {
        let names = ["www.a.test", "www.www.a.test", "www2.a.test", "b.www.a.test", "www.test"];
        assert_eq!(names.map(site_name), ["a.test", "a.test", names[2], names[3], names[4]]);
    }

    #[test]
    fn a_domain_follows_the_icann_section_alone() {
        for (host, domain) in [
            ("a.b.example.com", Some("example.com")),
            ("shop.example.co.uk", Some("example.co.uk")),
            ("alice.github.io", Some("github.io")),
            ("github.io", Some("github.io")),
            ("x.y.compute.amazonaws.com", Some("amazonaws.com")),
            ("a.shop.co.ck", Some("shop.co.ck")),
            ("www.gov.uk", Some("gov.uk")),
            ("one.blogs.test", Some("blogs.test")),
            ("localhost", Some("localhost")),
            ("192.0.2.1", None),
            ("[2001:db8::1]", None),
        ] {
            assert_eq!(host.parse::<Host>().unwrap().domain(), domain, "{host}");
        }
    }
}
