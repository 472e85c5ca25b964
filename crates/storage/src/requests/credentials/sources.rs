//! Where credentials come from, and in which order.
//!
//! If a configured source fails, that is an error. Falling back to the next source would silently
//! use another identity.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use opendal::HttpTransporter;
use reqsign_aws_v4::{
    Credential, ECSCredentialProvider, IMDSv2CredentialProvider, ProcessCredentialProvider,
    Profile, SSOCredentialProvider, SharedConfig,
};
use reqsign_core::{Context, OsEnv, ProvideCredential};
use reqsign_file_read_tokio::TokioFileRead;

use super::process::Runner;
use super::{KeyIssuer, Loaded, Role, Sts};
use crate::requests::environment::variable;
use crate::requests::error::{NO_CREDENTIALS, root_cause};
use crate::requests::patience::SHORTEST_SILENCE;
use crate::requests::transport::Transport;

/// A longer chain of roles is assumed to be a loop.
const LONGEST_ROLE_CHAIN: u32 = 8;

type Found = Loaded<Option<Credential>>;

/// The storage options that concern credentials.
pub struct Sources {
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    pub session_token: Option<String>,
    pub profile: Option<String>,
    pub issuer: Option<Arc<dyn KeyIssuer>>,
    /// A role to assume, using the credentials that the other sources give.
    pub role: Option<Role>,
    /// Whether to ignore the keys in environment variables, and the default profile.
    pub ignores_environment: bool,
    pub sts: Sts,
    pub transport: Transport,
}

impl Sources {
    /// Boxed, because assuming a role signs a request, which asks for credentials in turn.
    pub(super) fn load(&self) -> BoxFuture<'_, Loaded> {
        let load = async {
            let credential = self.first_found().await?.ok_or(NO_CREDENTIALS)?;
            match &self.role {
                Some(role) => self.sts.assume(role, credential, &self.transport).await,
                None => Ok(credential),
            }
        };
        load.boxed()
    }

    async fn first_found(&self) -> Found {
        if self.access_key_id.is_some() || self.secret_access_key.is_some() {
            return self.keys_in_options().map(Some);
        }
        if let Some(name) = &self.profile {
            return self.required_profile(name, 0).await.map(Some);
        }
        if let Some(issuer) = &self.issuer {
            return issuer.issue().await.map(|keys| Some(keys.into()));
        }
        if !self.ignores_environment {
            if let Some(keys) = keys_in_environment() {
                return Ok(Some(keys));
            }
            let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
            if let Some(credential) = self.profile(&name, 0).await? {
                return Ok(Some(credential));
            }
        }
        let identity = variable("AWS_ROLE_ARN").zip(variable("AWS_WEB_IDENTITY_TOKEN_FILE"));
        if let Some((arn, token_file)) = identity {
            let session_name = variable("AWS_ROLE_SESSION_NAME");
            let role = Role { arn, session_name, external_id: None, seconds: None };
            return self.sts.assume_as(&role, &token_file, &self.transport).await.map(Some);
        }
        match self.container().await? {
            None => self.instance().await,
            found => Ok(found),
        }
    }

    /// The key's ID can be an option while its secret stays in the environment.
    fn keys_in_options(&self) -> Loaded {
        let setting = |option: &Option<String>, name| option.clone().or_else(|| variable(name));
        let id = setting(&self.access_key_id, "AWS_ACCESS_KEY_ID");
        let secret = setting(&self.secret_access_key, "AWS_SECRET_ACCESS_KEY");
        // A session token from the environment is only valid with the secret from the environment.
        let token = variable("AWS_SESSION_TOKEN").filter(|_| self.secret_access_key.is_none());
        keys(id, secret, self.session_token.clone().or(token)).ok_or_else(|| {
            "set both the storage options access_key_id and secret_access_key".into()
        })
    }

    async fn required_profile(&self, name: &str, depth: u32) -> Loaded {
        self.profile(name, depth).await?.ok_or_else(|| {
            format!(
                "found no credentials in the profile `{name}` (check its name in \
                 ~/.aws/credentials and ~/.aws/config)"
            )
        })
    }

    /// `depth` counts the roles that led here through `source_profile`.
    async fn profile(&self, name: &str, depth: u32) -> Found {
        let origin = format!("the profile `{name}`");
        let profile = SharedConfig::new().with_profile(name).load(&self.context()).await;
        let profile = profile.map_err(|error| format!("cannot read {origin}: {error}"))?;
        let setting = |key| profile.get(key).filter(|it| !it.is_empty()).map(str::to_owned);
        let own_keys = keys(
            setting("aws_access_key_id"),
            setting("aws_secret_access_key"),
            setting("aws_session_token"),
        );
        // A profile named by `source_profile` supplies its keys, if it has any, instead of assuming
        // its role. This lets a profile name itself as its source.
        if let Some(arn) = setting("role_arn").filter(|_| depth == 0 || own_keys.is_none()) {
            let role = Role {
                arn,
                session_name: setting("role_session_name"),
                external_id: setting("external_id"),
                seconds: setting("duration_seconds"),
            };
            return self.role_of(&profile, role, depth).await.map(Some);
        }
        if own_keys.is_some() {
            return Ok(own_keys);
        }
        let signed_on = self.ask(SSOCredentialProvider::new().with_profile(name), &origin).await?;
        match (signed_on, setting("credential_process")) {
            (None, Some(command)) => {
                self.ask(ProcessCredentialProvider::new().with_command(command), &origin).await
            }
            (found, _) => Ok(found),
        }
    }

    /// Boxed, because it and `profile` call each other.
    fn role_of<'a>(
        &'a self,
        profile: &'a Profile,
        role: Role,
        depth: u32,
    ) -> BoxFuture<'a, Loaded> {
        let (name, sts) = (profile.name(), self.sts.in_region(profile.region()));
        let assume = async move {
            if let Some(token_file) = profile.get("web_identity_token_file") {
                return sts.assume_as(&role, token_file, &self.transport).await;
            }
            let source = match (profile.get("source_profile"), profile.get("credential_source")) {
                (Some(_), _) if depth == LONGEST_ROLE_CHAIN => {
                    return Err(format!("the source_profile of `{name}` leads in a circle"));
                }
                (Some(source), _) => Some(self.required_profile(source, depth + 1).await?),
                (_, Some("Environment")) => keys_in_environment(),
                (_, Some("EcsContainer")) => self.container().await?,
                (_, Some("Ec2InstanceMetadata")) => self.instance().await?,
                _ => None,
            };
            let source = source.ok_or_else(|| {
                format!(
                    "found no credentials with which the profile `{name}` could assume its role \
                     (check its source_profile or credential_source; Ec2InstanceMetadata needs \
                     the storage option instance_metadata=true)"
                )
            })?;
            sts.assume(&role, source, &self.transport).await
        };
        assume.boxed()
    }

    async fn container(&self) -> Found {
        self.ask(ECSCredentialProvider::new(), "the container's endpoint").await
    }

    async fn instance(&self) -> Found {
        match self.transport.instance_metadata {
            true => self.ask(IMDSv2CredentialProvider::new(), "the instance's metadata").await,
            false => Ok(None),
        }
    }

    async fn ask(
        &self,
        provider: impl ProvideCredential<Credential = Credential>,
        origin: &str,
    ) -> Found {
        let found = provider.provide_credential(&self.context()).await;
        found.map_err(|error| {
            format!("cannot get credentials from {origin}: {}", root_cause(&error))
        })
    }

    fn context(&self) -> Context {
        Context::new()
            .with_env(OsEnv)
            .with_file_read(TokioFileRead)
            .with_http_send(HttpTransporter::new(self.transport.clone()))
            .with_command_execute(Runner { limit: self.transport.retry_for.max(SHORTEST_SILENCE) })
    }
}

fn keys_in_environment() -> Option<Credential> {
    let token = variable("AWS_SESSION_TOKEN");
    keys(variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"), token)
}

fn keys(id: Option<String>, secret: Option<String>, token: Option<String>) -> Option<Credential> {
    Some(Credential {
        access_key_id: id?,
        secret_access_key: secret?,
        session_token: token,
        expires_in: None,
    })
}
