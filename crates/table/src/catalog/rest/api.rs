//! JSON requests to the catalog's server.

use std::collections::HashMap;
use std::fmt;

use blobflow_storage::Service;
use futures::future::BoxFuture;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::{RestCatalog, TOKEN_VARIABLE};
use crate::TableError;
use crate::setting::CATALOG_WAREHOUSE;

/// Paimon options, such as `prefix` or `s3.endpoint`.
pub(crate) type Options = HashMap<String, String>;

#[derive(Clone)]
pub(crate) struct Api {
    service: Service,
    /// With no slash at its end.
    pub url: String,
    /// What comes before each route: the URL, `/v1` and the server's prefix.
    root: String,
    headers: HeaderMap,
    /// The server's settings for its clients.
    pub options: Options,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{0}")]
    Unreachable(#[from] std::io::Error),
    #[error("it answered {status}: {message:.300}")]
    Refused { status: StatusCode, message: String },
    #[error("its answer is not that of a Paimon REST catalog ({0})")]
    Garbled(String),
}

impl ApiError {
    pub fn has_status(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }

    fn remedy(&self) -> String {
        match self {
            _ if self.has_status(StatusCode::UNAUTHORIZED) => {
                format!("set {TOKEN_VARIABLE} to a valid token")
            }
            _ if self.has_status(StatusCode::FORBIDDEN) => "use a token that may do this".into(),
            Self::Refused { status, .. } if status.is_server_error() => {
                "check the server, and run the job again".into()
            }
            _ if self.has_status(StatusCode::BAD_REQUEST) => "change what it names".into(),
            _ => format!("check its URL and {CATALOG_WAREHOUSE}"),
        }
    }
}

#[derive(Deserialize)]
struct ServerConfig {
    defaults: Option<HashMap<String, Option<String>>>,
    overrides: Option<HashMap<String, Option<String>>>,
}

impl Api {
    /// Asks the server for its settings.
    pub async fn connect(catalog: &RestCatalog) -> Result<Self, TableError> {
        let url = checked_url(&catalog.url)?;
        let mut api = Self {
            service: catalog.storage.service("the catalog")?,
            root: format!("{url}/v1"),
            url,
            headers: headers(catalog.token.as_deref())?,
            options: Options::new(),
        };
        let query = catalog.warehouse.as_ref().map(|name| format!("?warehouse={}", escape(name)));
        let config = api.get(&format!("config{}", query.unwrap_or_default())).await;
        let ServerConfig { defaults, overrides } =
            config.map_err(api.fault("read the settings"))?;
        let merged: HashMap<_, _> = defaults.into_iter().chain(overrides).flatten().collect();
        api.options = merged.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        if let Some(prefix) = api.options.get("prefix").filter(|it| !it.is_empty()) {
            api.root += &format!("/{}", escape(prefix));
        }
        let extra = api.options.iter().filter_map(|(key, value)| {
            let name = HeaderName::try_from(key.strip_prefix("header.")?).ok()?;
            Some((name, HeaderValue::try_from(value).ok()?))
        });
        api.headers.extend(extra);
        Ok(api)
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, ApiError> {
        parse(&self.send(Method::GET, route, Vec::new()).await?)
    }

    /// The server may get the request more than once. Returns the answer's body.
    pub async fn post(&self, route: &str, body: &Value) -> Result<Vec<u8>, ApiError> {
        self.send(Method::POST, route, body.to_string().into()).await
    }

    fn send<'a>(
        &'a self,
        method: Method,
        route: &'a str,
        body: Vec<u8>,
    ) -> BoxFuture<'a, Result<Vec<u8>, ApiError>> {
        Box::pin(async move {
            let request = Request::builder().method(method).uri(format!("{}/{route}", self.root));
            let mut request = request.body(body).map_err(std::io::Error::other)?;
            *request.headers_mut() = self.headers.clone();
            let (head, body) = self.service.send(request).await?.into_parts();
            if head.status.is_success() {
                return Ok(body);
            }
            let error: Value = serde_json::from_slice(&body).unwrap_or_default();
            let message = error["message"].as_str().unwrap_or("no reason");
            // A server may quote the token that it refuses.
            let token =
                self.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.rsplit(' ').next());
            let message =
                token.map_or(message.to_owned(), |token| message.replace(token, "[hidden]"));
            let message = message.trim_end_matches('.').replace(char::is_control, " ");
            Err(ApiError::Refused { status: head.status, message })
        })
    }

    /// Turns a cause into the error "cannot ACTION in the catalog at URL".
    pub fn fault(&self, action: &'static str) -> impl Fn(ApiError) -> TableError + use<> {
        let url = self.url.clone();
        move |cause| TableError::Catalog {
            action,
            url: url.clone(),
            problem: format!("{cause}; {}", cause.remedy()),
        }
    }
}

impl fmt::Debug for Api {
    /// The headers and the options may be secret.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Api").field("root", &self.root).finish_non_exhaustive()
    }
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| {
        // serde quotes a text of the wrong type, which may be a storage token.
        let problem = error.to_string();
        let around = problem.split_once('"').zip(problem.rsplit_once('"'));
        ApiError::Garbled(
            around.map_or(problem.clone(), |(head, tail)| format!("{}[hidden]{}", head.0, tail.1)),
        )
    })
}

/// Makes `text` one segment of a path, or one value of a query.
pub(crate) fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

fn checked_url(text: &str) -> Result<String, TableError> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && [url.password(), url.query(), url.fragment()] == [None; 3]
    };
    let url = Url::parse(text).ok().filter(is_plain).ok_or(TableError::CatalogSetting(
        "its URL must be http[s]://HOST[/PATH], with no user, password or query",
    ))?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn headers(token: Option<&str>) -> Result<HeaderMap, TableError> {
    let mut headers = HeaderMap::new();
    let agent = concat!("blobflow/", env!("CARGO_PKG_VERSION"));
    headers.insert(USER_AGENT, HeaderValue::from_static(agent));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    // A token that was read from a file often ends in a line break.
    if let Some(token) = token.map(str::trim).filter(|token| !token.is_empty()) {
        let value = HeaderValue::try_from(format!("Bearer {token}"));
        let refusal = TableError::CatalogSetting("its token must be one line of text");
        headers.insert(AUTHORIZATION, value.map_err(|_| refusal)?);
    }
    Ok(headers)
}
