//! Turns options and the environment into an opendal operator.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use opendal::{Configurator, HttpTransporter, OperationContext, Operator};

use super::transport::Transport;
use super::{Storage, StorageError};

const RETRY_FOR: Duration = Duration::from_secs(120);

/// The URL schemes of this build.
pub(crate) const SCHEMES: &[&str] = &[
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

pub(super) fn known_scheme(scheme: &str) -> Result<String, StorageError> {
    match scheme.to_ascii_lowercase() {
        hadoops if hadoops == "s3a" => Ok("s3".into()),
        scheme if SCHEMES.contains(&scheme.as_str()) => Ok(scheme),
        scheme => Err(StorageError::Scheme(scheme)),
    }
}

/// People also spell a key as its variable or as the `aws` command's flag.
pub(super) fn canonical(key: &str) -> String {
    let key = key.trim().to_ascii_lowercase().replace('-', "_");
    key.trim_start_matches("aws_").replace("endpoint_url", "endpoint")
}

pub(super) fn operator(
    storage: &Storage,
    scheme: &str,
    name: &str,
) -> Result<Operator, StorageError> {
    let mut options = storage.options.clone();
    let retry_for =
        take(&mut options, "retry_for", "a time such as 30s", humantime::parse_duration)?;
    let asked = take(&mut options, "instance_metadata", "true or false", str::parse::<bool>)?;
    let forbidden =
        variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let instance_metadata = asked == Some(true) && !forbidden;
    let no_metadata = (!instance_metadata).to_string();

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
            let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
            options.entry("region".into()).or_insert(region.unwrap_or("us-east-1".into()));
            if let Some(endpoint) = variable("AWS_ENDPOINT_URL_S3") {
                options.entry("endpoint".into()).or_insert(endpoint);
            }
            let fixed = [("bucket", name), ("disable_ec2_metadata", &no_metadata)];
            build::<opendal_service_s3::S3Config>(options, &fixed)
        }
    }?;
    let retry_for = retry_for.or(storage.streaming).unwrap_or(RETRY_FOR);
    let transport = Transport::new(retry_for, storage.streaming.is_some(), instance_metadata)?;
    let context = OperationContext::new().with_http_transport(HttpTransporter::new(transport));
    Ok(operator.with_context(context))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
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

/// opendal ignores a key that it does not know, so a typo would send requests elsewhere.
fn build<C: Configurator + Default>(
    mut options: Options,
    fixed: &[(&str, &str)],
) -> Result<Operator, StorageError> {
    let fields = serde_json::to_value(C::default()).unwrap_or_default();
    let is_ours = |key: &str| key == "root" || fixed.iter().any(|(ours, _)| *ours == key);
    if let Some(key) = options.keys().find(|key| is_ours(key) || fields.get(key).is_none()) {
        return Err(StorageError::Option(format!(
            "`{key}` cannot be set; the usual keys are endpoint, region, profile, access_key_id, \
             secret_access_key, skip_signature, instance_metadata and retry_for"
        )));
    }
    options.extend(fixed.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())));
    let operator = C::from_iter(options).and_then(Operator::from_config);
    operator.map_err(|error| StorageError::Option(super::describe(&error)))
}
