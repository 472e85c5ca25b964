//! The rules in a `robots.txt` file (RFC 9309).
//!
//! No library serves. `robotstxt` can slice an overlong line inside a character, which panics, and
//! `texting_robots` would add `regex`, `nom` and `bstr` to the build.

/// The product name at the start of a user agent.
pub(crate) fn product(user_agent: &str) -> &str {
    user_agent.trim().split(['/', ' ']).next().unwrap_or_default()
}

/// The path patterns that apply to our user agent, each with true for `Allow`.
#[derive(Default)]
pub(crate) struct Rules(Vec<(String, bool)>);

impl Rules {
    pub fn parse(text: &str, agent: &str) -> Self {
        let (mut ours, mut anyones) = (None, Vec::new());
        let (mut names_us, mut names_anyone, mut in_rules) = (false, false, false);
        for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']) {
            let line = line.split('#').next().unwrap_or_default();
            let Some((key, value)) = line.split_once(':') else { continue };
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            if key == "user-agent" {
                if std::mem::take(&mut in_rules) {
                    (names_us, names_anyone) = (false, false);
                }
                names_anyone |= value == "*";
                if product(value).eq_ignore_ascii_case(agent) {
                    names_us = true;
                    ours.get_or_insert_with(Vec::new);
                }
            } else if key == "allow" || key == "disallow" {
                in_rules = true;
                let rule = (!value.is_empty()).then(|| (normalise(value), key == "allow"));
                if names_us {
                    ours.get_or_insert_with(Vec::new).extend(rule);
                } else if names_anyone {
                    anyones.extend(rule);
                }
            }
        }
        Self(ours.unwrap_or(anyones))
    }

    /// The longest matching pattern decides, and `Allow` wins a tie.
    pub fn allow(&self, path: &str) -> bool {
        let (rules, path) = (&self.0, normalise(path));
        let matching = rules.iter().filter(|(pattern, _)| matches(pattern, &path));
        let decisive = matching.map(|(pattern, allows)| (pattern.len(), *allows)).max();
        decisive.is_none_or(|(_, allows)| allows)
    }
}

/// Normalises percent-encoding: unreserved characters are decoded, and escapes are upper case.
fn normalise(path: &str) -> String {
    let (mut normal, mut rest) = (String::new(), path.as_bytes());
    while let [first, after @ ..] = rest {
        let escape =
            after.get(..2).filter(|_| *first == b'%').and_then(|two| hex::decode(two).ok());
        let (byte, plain) = match escape.as_deref() {
            Some(&[byte]) => (byte, byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)),
            _ => (*first, first.is_ascii_graphic()),
        };
        match plain {
            true => normal.push(byte.into()),
            false => normal.push_str(&format!("%{byte:02X}")),
        }
        rest = if escape.is_some() { &after[2..] } else { after };
    }
    normal
}

fn matches(pattern: &str, path: &str) -> bool {
    let anchored = pattern.strip_suffix('$');
    let mut parts = anchored.unwrap_or(pattern).split('*');
    let Some(mut rest) = path.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return anchored.is_none() || rest.is_empty() };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    if anchored.is_some() { rest.ends_with(last) } else { rest.contains(last) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_rule_of_our_own_group_decides() {
        let text = "\u{feff}User-agent: *\nDisallow: /\n\nuser-agent: BlobFlow/1\r\nUser-agent: b\n\
                    Disallow: /a # why\nAllow: /a/open\nDisallow: /*.gif$\nDisallow:\n\
                    Disallow: /café\nDisallow: /%7ex\nAllow: /tie\nDisallow: /tie\n\
                    User-agent: c\nDisallow: /c";
        let rules = Rules::parse(text, "blobflow");
        for path in ["/", "/a/open/1", "/x.gif?1", "/tie", "/c"] {
            assert!(rules.allow(path), "{path}");
        }
        for path in ["/a", "/about", "/x/y.gif", "/caf%c3%a9/1", "/~x"] {
            assert!(!rules.allow(path), "{path}");
        }
        assert!(!Rules::parse(text, "stranger").allow("/c/d"));
        assert!(Rules::parse("<html>", "blobflow").allow("/"));
    }
}
