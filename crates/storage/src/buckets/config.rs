//! Turns options and the environment into an open bucket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use opendal::{Configurator, HttpTransporter, OperationContext, Operator};
use url::Url;

use super::bucket::{Bucket, OpenBucket};
use super::parts::PartSizes;
use crate::requests::credentials::{Credentials, Role, Sources, Sts};
use crate::requests::environment::variable;
use crate::requests::region::DEFAULT_REGION;
use crate::requests::signer::Signer;
use crate::requests::transport::Transport;
use crate::{Storage, StorageError};

const RETRY_FOR: Duration = Duration::from_secs(120);

/// The URL schemes of this build.
pub const SCHEMES: &[&str] = &[
    "s3",
    "s3a",
    #[cfg(feature = "oss")]
    "oss",
    #[cfg(feature = "gcs")]
    "gs",
    #[cfg(feature = "azure")]
    "azblob",
];

type Options = BTreeMap<String, String>;

pub(crate) fn known_scheme(scheme: &str) -> Result<String, StorageError> {
    match scheme.to_ascii_lowercase() {
        hadoops if hadoops == "s3a" => Ok("s3".into()),
        scheme if SCHEMES.contains(&scheme.as_str()) => Ok(scheme),
        scheme => Err(StorageError::Scheme(scheme)),
    }
}

/// Normalizes an option's key, so that `AWS_ENDPOINT_URL` and `endpoint-url` both mean `endpoint`.
pub(crate) fn canonical(key: &str) -> String {
    let key = key.trim().to_ascii_lowercase().replace('-', "_");
    let key = key.trim_start_matches("aws_");
    key.replace("endpoint_url_sts", "sts_endpoint").replace("endpoint_url", "endpoint")
}

pub(crate) fn open(storage: &Storage, scheme: &str, name: &str) -> Result<Bucket, StorageError> {
    let mut options = storage.options.clone();
    let retry_for = take_retry_for(&mut options, storage.streaming)?;
    let mut part_sizes =
        take(&mut options, "part_size", "between 5MiB and 5GiB", PartSizes::parse)?;
    let forbidden =
        variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let instance_metadata = take_flag(&mut options, "instance_metadata")? && !forbidden;
    let no_metadata = (!instance_metadata).to_string();
    let mut transport = Transport::new(retry_for, storage.streaming.is_some(), instance_metadata)?;

    let operator = match scheme {
        #[cfg(feature = "oss")]
        "oss" => build::<opendal_service_oss::OssConfig>(options, &[("bucket", name)]),
        #[cfg(feature = "gcs")]
        "gs" => build::<opendal_service_gcs::GcsConfig>(
            options,
            &[("bucket", name), ("disable_vm_metadata", &no_metadata)],
        ),
        #[cfg(feature = "azure")]
        "azblob" => build::<opendal_service_azblob::AzblobConfig>(options, &[("container", name)]),
        _ => {
            let ignores_environment = take_flag(&mut options, "disable_config_load")?;
            let (endpoint, region) = locate(&mut options, ignores_environment)?;
            part_sizes.get_or_insert(PartSizes::suited_to(&endpoint, &region));
            let unsigned = take_flag(&mut options, "skip_signature")?
                | take_flag(&mut options, "allow_anonymous")?;
            let sources = Sources {
                access_key_id: take_text(&mut options, "access_key_id"),
                secret_access_key: take_text(&mut options, "secret_access_key"),
                session_token: take_text(&mut options, "session_token"),
                profile: take_text(&mut options, "profile"),
                issuer: storage.key_issuer.clone(),
                role: take_role(&mut options)?,
                ignores_environment,
                sts: take_sts(&mut options, &endpoint, &region)?,
                transport: transport.for_credentials(),
            };
            let credentials = (!unsigned).then(|| Credentials::from(sources));
            transport = transport.signed_by(Signer::new("s3", region, credentials));
            // Our transport signs each attempt itself. opendal would sign a request only once, so a
            // retry could use neither fresh credentials nor another region.
            let fixed = [
                ("bucket", name),
                ("disable_ec2_metadata", &no_metadata),
                ("skip_signature", "true"),
            ];
            build::<opendal_service_s3::S3Config>(options, &fixed)
        }
    }?;
    let context = OperationContext::new().with_http_transport(HttpTransporter::new(transport));
    Ok(Bucket(Arc::new(OpenBucket {
        root: format!("{scheme}://{name}"),
        operator: operator.with_context(context),
        single_writer: storage.single_writer,
        part_sizes: part_sizes.unwrap_or_default(),
        found_exclusive: Default::default(),
        lacks_conditions: Default::default(),
    })))
}

/// Resolves an S3 bucket's `endpoint` and `region` from the options, the environment and the
/// defaults. It stores them in `options` and returns them.
fn locate(options: &mut Options, ignores_environment: bool) -> Result<(Url, String), StorageError> {
    let region = take_text(options, "region")
        .or_else(|| ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(variable))
        .unwrap_or_else(|| DEFAULT_REGION.into());
    let general = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_S3_ENDPOINT"];
    let endpoint = take_text(options, "endpoint")
        .or_else(|| variable("AWS_ENDPOINT_URL_S3"))
        .or_else(|| general.into_iter().find_map(variable).filter(|_| !ignores_environment));
    let endpoint = endpoint.as_deref().unwrap_or("https://s3.amazonaws.com");
    let endpoint = parse_endpoint("endpoint", endpoint)?;
    options.insert("endpoint".into(), endpoint.to_string());
    options.insert("region".into(), region.clone());
    Ok((endpoint, region))
}

fn parse_endpoint(key: &str, text: &str) -> Result<Url, StorageError> {
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{text}")).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| StorageError::Option(format!("`{key}` must be an http:// or https:// URL")))
}

pub(crate) fn take_retry_for(
    options: &mut Options,
    default: Option<Duration>,
) -> Result<Duration, StorageError> {
    let given = take(options, "retry_for", "a time such as 30s", humantime::parse_duration)?;
    Ok(given.or(default).unwrap_or(RETRY_FOR))
}

fn take_role(options: &mut Options) -> Result<Option<Role>, StorageError> {
    let seconds = take(options, "assume_role_duration_seconds", "a number", str::parse::<u32>)?;
    let (session_name, external_id) =
        (take_text(options, "role_session_name"), take_text(options, "external_id"));
    let seconds = seconds.map(|seconds| seconds.to_string());
    Ok(take_text(options, "role_arn").map(|arn| Role { arn, session_name, external_id, seconds }))
}

fn take_sts(options: &mut Options, store: &Url, region: &str) -> Result<Sts, StorageError> {
    let named = take_text(options, "sts_endpoint").or_else(|| variable("AWS_ENDPOINT_URL_STS"));
    let named = named.map(|text| parse_endpoint("sts_endpoint", &text)).transpose()?;
    let general = variable("AWS_ENDPOINT_URL").and_then(|text| parse_endpoint("", &text).ok());
    Ok(Sts::new(named, general, store, region))
}

fn take_text(options: &mut Options, key: &str) -> Option<String> {
    options.remove(key).filter(|value| !value.is_empty())
}

/// Removes a boolean option and parses it, accepting the same words as opendal.
fn take_flag(options: &mut Options, key: &str) -> Result<bool, StorageError> {
    let flag = take(options, key, "true or false", |text| match &*text.to_ascii_lowercase() {
        "true" | "on" => Ok(true),
        "false" | "off" => Ok(false),
        _ => Err(()),
    });
    flag.map(Option::unwrap_or_default)
}

fn take<T, E>(
    options: &mut Options,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, StorageError> {
    let value = options.remove(key).map(|value| parse(&value)).transpose();
    value.map_err(|_| StorageError::Option(format!("`{key}` must be {expected}")))
}

/// Builds the operator, and rejects unknown options. opendal would ignore them, so a mistyped
/// `endpoint` would send requests to the default server.
fn build<C: Configurator + Default>(
    mut options: Options,
    fixed: &[(&str, &str)],
) -> Result<Operator, StorageError> {
    let fields = serde_json::to_value(C::default()).unwrap_or_default();
    let is_ours = |key: &str| key == "root" || fixed.iter().any(|(ours, _)| *ours == key);
    if let Some((key, value)) =
        options.iter().find(|(key, _)| is_ours(key) || fields.get(key).is_none())
    {
        // Without its own `=`, an option is cut at a secret's, such as the padding of Base64.
        let is_name = key.chars().all(|it| it.is_ascii_alphanumeric() || "_.".contains(it));
        let is_shown = is_name && !value.trim_matches('=').is_empty();
        let key = if is_shown { format!("`{key}`") } else { "one of the keys".to_owned() };
        return Err(StorageError::Option(format!(
            "{key} cannot be set; the usual keys are endpoint, region, profile, access_key_id, \
             secret_access_key, role_arn, skip_signature, instance_metadata and retry_for"
        )));
    }
    let values: Vec<_> = options.values().cloned().collect();
    options.extend(fixed.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())));
    let operator = C::from_iter(options).and_then(Operator::from_config);
    operator.map_err(|error| {
        // opendal quotes a value that it cannot parse.
        let hide = |text: String, value: &String| {
            text.replace(&format!("'{value}'"), "[hidden]")
                .replace(&format!("{value:?}"), "[hidden]")
        };
        StorageError::Option(values.iter().fold(crate::describe(&error), hide))
    })
}
