//! Finds the endpoint of a bucket that turns out to be in another region.
//!
//! Only the region's name is taken from a redirect. The host is derived from the configured
//! endpoint, so that a response cannot send our requests or session token to another server.

use http::Uri;

pub(crate) const DEFAULT_REGION: &str = "us-east-1";

const AWS_DOMAINS: [&str; 3] = [".amazonaws.com", ".amazonaws.com.cn", ".amazonaws.eu"];

pub(crate) fn is_aws_host(host: &str) -> bool {
    AWS_DOMAINS.iter().any(|domain| host.ends_with(domain))
}

/// Whether `name` has the form of `eu-west-1` or `us-gov-east-1`. Other labels under AWS's domains,
/// such as `s3` and `compute-1`, lead to hosts that its customers control.
pub(crate) fn is_aws_region(name: &str) -> bool {
    let Some((words, number)) = name.rsplit_once('-') else { return false };
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_lowercase());
    words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok()
}

/// Whether `name` is safe to use as the region in a signature. Stores other than AWS name their
/// regions freely, so only its characters and length are checked.
pub(crate) fn is_region(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
    (1..=64).contains(&name.len()) && name.chars().all(is_plain)
}

pub(crate) fn aws_sts_endpoint(region: &str) -> String {
    let [usual, china, sovereign] = AWS_DOMAINS;
    let domain = match region.split('-').next() {
        Some("cn") => china,
        Some("eusc") => sovereign,
        _ => usual,
    };
    format!("https://sts.{region}{domain}/")
}

/// The same request at `region`'s endpoint. `None` unless it is for a public S3 endpoint of AWS.
pub(crate) fn relocate(uri: &Uri, region: &str) -> Option<Uri> {
    let host = uri.host().filter(|_| is_aws_region(region))?;
    let (labels, domain) =
        AWS_DOMAINS.iter().find_map(|domain| Some((host.strip_suffix(domain)?, domain)))?;
    let labels: Vec<_> = labels.split('.').collect();
    let (bucket, service) = match labels.as_slice() {
        [bucket @ .., service @ ("s3" | "s3-fips"), "dualstack", old] if is_aws_region(old) => {
            (bucket, vec![*service, "dualstack"])
        }
        [bucket @ .., service @ ("s3" | "s3-fips"), old] if is_aws_region(old) => {
            (bucket, vec![*service])
        }
        [bucket @ .., old]
            if *old == "s3" || old.strip_prefix("s3-").is_some_and(is_aws_region) =>
        {
            (bucket, vec!["s3"])
        }
        _ => return None,
    };
    let labels = [bucket, &service, &[region]].concat().join(".");
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    let mut parts = uri.clone().into_parts();
    parts.authority = Some(format!("{labels}{domain}{port}").parse().ok()?);
    Uri::from_parts(parts).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(host: &str, region: &str) -> Option<String> {
        let uri = relocate(&format!("https://{host}/a%20b?uploads").parse().unwrap(), region)?;
        assert_eq!(uri.path_and_query().unwrap(), "/a%20b?uploads");
        uri.host().map(str::to_owned)
    }

    #[test]
    fn an_aws_endpoint_keeps_its_kind_and_its_bucket() {
        for (from, to) in [
            ("s3.us-east-1", "s3.eu-west-2"),
            ("s3", "s3.eu-west-2"),
            ("s3-us-west-1", "s3.eu-west-2"),
            ("us-east-1.s3.us-east-1", "us-east-1.s3.eu-west-2"),
            ("lake.s3-fips.dualstack.us-east-1", "lake.s3-fips.dualstack.eu-west-2"),
        ] {
            let found = moved(&format!("{from}.amazonaws.com"), "eu-west-2");
            assert_eq!(found, Some(format!("{to}.amazonaws.com")));
        }
        let china = moved("s3.cn-north-1.amazonaws.com.cn", "cn-northwest-1");
        assert_eq!(china.unwrap(), "s3.cn-northwest-1.amazonaws.com.cn");
    }

    #[test]
    fn no_other_host_is_changed_and_no_other_name_is_a_region() {
        for host in [
            "127.0.0.1:9000",
            "s3.us-east-1.example.com",
            "s3.us-east-1.amazonaws.com.example.com",
            "s3.us-east-1.notamazonaws.com",
            "bucket.vpce-1a2b.s3.us-east-1.vpce.amazonaws.com",
            "api.execute-api.us-east-1.amazonaws.com",
            "lake.s3-accelerate.amazonaws.com",
        ] {
            assert_eq!(moved(host, "eu-west-2"), None, "{host}");
        }
        for region in ["", "s3", "compute-1", "s3-website-us-east-1", "x.eu-west-2", "a/eu-west-2"]
        {
            assert_eq!(moved("s3.us-east-1.amazonaws.com", region), None, "{region}");
        }
    }
}
