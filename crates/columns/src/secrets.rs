//! Masks the passwords and signatures in URLs, before text goes into a message or a shard.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, GenericStringArray, OffsetSizeTrait, make_array};
use arrow_schema::{ArrowError, DataType};
use xxhash_rust::xxh3::xxh3_64;

/// What stands in a secret's place.
pub const MASK: &str = "redacted";

/// A query parameter is secret if its name, without case and punctuation, ends in one of these.
const PASSWORDS: [&str; 3] = ["password", "passwd", "pwd"];
/// So are these. They cannot be guessed from a hash, and may be all that tells two objects apart.
const TOKENS: [&str; 10] = [
    "signature",
    "sig",
    "token",
    "auth",
    "jwt",
    "hmac",
    "credential",
    "secret",
    "accesskeyid",
    "apikey",
];

/// Masks the user info and the secret query parameters of each URL in `text`.
///
/// A token or a signature leaves its hash, so that different URLs stay different. Masking twice
/// changes nothing more.
pub fn without_secrets(text: &str) -> Cow<'_, str> {
    let (mut masked, mut copied, mut next) = (String::new(), 0, 0);
    while let Some(found) = text[next..].find("://") {
        let start = next + found + 3;
        let ends_url = |letter: char| letter.is_whitespace() || "\"<>`".contains(letter);
        next = text[start..].find(ends_url).map_or(text.len(), |length| start + length);
        for (secret, is_token) in secrets_in(&text[start..next]) {
            let secret = start + secret.start..start + secret.end;
            let value = &text[secret.clone()];
            if secret.start < copied || value.is_empty() || value.starts_with(MASK) {
                continue;
            }
            masked.extend([&text[copied..secret.start], MASK]);
            if is_token {
                masked += &format!("-{:016x}", xxh3_64(value.as_bytes()));
            }
            copied = secret.end;
        }
    }
    if copied == 0 { Cow::Borrowed(text) } else { Cow::Owned(masked + &text[copied..]) }
}

/// Whether [`without_secrets`] has changed this URL.
pub fn is_masked(url: &str) -> bool {
    let rest =
        Some(url).filter(|url| url.contains(MASK)).and_then(|url| Some(url.split_once("://")?.1));
    rest.is_some_and(|rest| {
        secrets_in(rest).into_iter().any(|(secret, _)| rest[secret].starts_with(MASK))
    })
}

/// The secrets in what follows a `://`, in order, and whether each is a token. That text
/// may hold further URLs, as a line of a CSV file or a proxy's URL does.
fn secrets_in(rest: &str) -> Vec<(Range<usize>, bool)> {
    let mut secrets = Vec::new();
    if rest.contains('@') {
        let mut start = 0;
        for url in rest.split("://") {
            secrets.extend(user_info(url).map(|length| (start..start + length, false)));
            start += url.len() + 3;
        }
    }
    let mut start = rest.find(['?', '#']).map_or(rest.len(), |at| at + 1);
    for pair in rest[start..].split(['&', '?', '#']) {
        if let Some((name, _)) = pair.split_once('=')
            && let Some(is_token) = kind_of_secret(name)
        {
            secrets.push((start + name.len() + 1..start + pair.len(), is_token));
        }
        start += pair.len() + 1;
    }
    secrets.sort_by_key(|(secret, _)| secret.start);
    secrets
}

/// The length of the user and password that `url` starts with.
fn user_info(url: &str) -> Option<usize> {
    let authority = url.split(['/', '?', '#']).next()?;
    // What stands where the port should is then a password with an unescaped `/`, `?` or `#`.
    let is_cut = !authority.starts_with('[')
        && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    authority.rfind('@').or_else(|| url.find('@').filter(|_| is_cut))
}

/// Whether the parameter `name` is a token. `None` if it is no secret.
fn kind_of_secret(name: &str) -> Option<bool> {
    let letters = name.chars().filter(char::is_ascii_alphanumeric);
    let name: String = letters.map(|letter| letter.to_ascii_lowercase()).collect();
    let is_among = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    (is_among(&TOKENS) || is_among(&PASSWORDS)).then(|| is_among(&TOKENS))
}

/// Applies [`without_secrets`] to each text in a column, however it is nested.
pub fn column_without_secrets(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    map_texts(values, &without_secrets)
}

/// Replaces each text in a column. It gives the same array if `change` borrows them all.
pub fn map_texts(
    values: &ArrayRef,
    change: &impl Fn(&str) -> Cow<'_, str>,
) -> Result<ArrayRef, ArrowError> {
    fn flat<O: OffsetSizeTrait>(
        values: &ArrayRef,
        change: &impl Fn(&str) -> Cow<'_, str>,
    ) -> ArrayRef {
        let texts = || values.as_string::<O>().iter().map(|text| text.map(change));
        match texts().any(|text| matches!(text, Some(Cow::Owned(_)))) {
            true => Arc::new(GenericStringArray::<O>::from_iter(texts())),
            false => values.clone(),
        }
    }
    match values.data_type() {
        DataType::Utf8 => Ok(flat::<i32>(values, change)),
        DataType::LargeUtf8 => Ok(flat::<i64>(values, change)),
        view @ DataType::Utf8View => arrow_cast::cast(
            &flat::<i32>(&arrow_cast::cast(values, &DataType::Utf8)?, change),
            view,
        ),
        _ => {
            let data = values.to_data();
            let old: Vec<_> = data.child_data().iter().cloned().map(make_array).collect();
            let new = old.iter().map(|child| map_texts(child, change));
            let new = new.collect::<Result<Vec<_>, _>>()?;
            if old.iter().zip(&new).all(|(old, new)| Arc::ptr_eq(old, new)) {
                return Ok(values.clone());
            }
            let children = new.iter().map(|child| child.to_data()).collect();
            Ok(make_array(data.into_builder().child_data(children).build()?))
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::builder::{ListBuilder, StringBuilder};

    use super::*;

    #[test]
    fn passwords_and_signatures_are_masked_wherever_a_url_stands() {
        let cases = [
            ("https://me:pw@a.test:81/x@y", "https://redacted@a.test:81/x@y"),
            ("s3://key:se/cret@bucket/x", "s3://redacted@bucket/x"),
            ("\"http://a/?sv=1&pwd=abc#top\" is bad", "\"http://a/?sv=1&pwd=redacted#top\" is bad"),
            (
                "http://a/?db-Password=AK&amp;passwd=f0&Key=cat",
                "http://a/?db-Password=redacted&amp;passwd=redacted&Key=cat",
            ),
            ("1,http://a/x,http://u:é@b/y", "1,http://a/x,http://redacted@b/y"),
            ("http://a/?pwd=http://u:p@b&x=1", "http://a/?pwd=redacted&x=1"),
        ];
        for (text, masked) in cases {
            assert_eq!(without_secrets(text), masked);
            assert!(matches!(without_secrets(masked), Cow::Borrowed(_)), "{masked}");
            assert!(!is_masked(text) && is_masked(masked), "{masked}");
        }
        for plain in ["me@a.test", "http://a:80/@me?w=1&token=", "http://[::1]/a@2x.png", "://"] {
            assert!(matches!(without_secrets(plain), Cow::Borrowed(_)), "{plain}");
        }
    }

    #[test]
    fn urls_that_differ_only_in_a_token_stay_different() {
        let [first, second] = ["0123456789abcdef0", "0123456789abcdef1"].map(|token| {
            without_secrets(&format!("http://a/get?X-Amz-Signature={token}")).into_owned()
        });
        assert!(first != second && !first.contains("0123456789abcdef"), "{first}");
    }

    #[test]
    fn a_cell_that_does_not_convert_is_quoted_without_its_password() {
        let cells: ArrayRef = Arc::new(arrow_array::StringArray::from(vec!["http://me:pw@a/"]));
        let field = arrow_schema::Field::new("id", DataType::Int64, true);
        let error = crate::convert::convert(&cells, &field).unwrap_err().to_string();
        assert!(error.contains("'http://redacted@a/'"), "{error}");
    }

    #[test]
    fn a_slice_of_a_nested_column_is_masked() {
        let lists = |url: &str| -> ArrayRef {
            let mut lists = ListBuilder::new(StringBuilder::new());
            lists.extend([Some(vec![Some("first")]), None, Some(vec![None, Some(url)])]);
            Arc::new(lists.finish().slice(1, 2))
        };
        let masked = column_without_secrets(&lists("http://u:p@a/")).unwrap();
        assert_eq!(&masked, &lists("http://redacted@a/"));
    }
}
