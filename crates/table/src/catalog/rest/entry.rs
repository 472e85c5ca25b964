//! One table's entry in the catalog: looking it up, creating it and changing its schema.

use std::sync::Arc;

use blobflow_storage::{Storage, as_url};
use http::StatusCode;
use paimon::catalog::Identifier;
use paimon::spec::{Schema, SchemaChange, TableSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, ApiError, Options, escape};
use super::publisher::RestPublisher;
use super::{RestCatalog, tokens};
use crate::TableError;
use crate::store::home::Home;

#[derive(Debug)]
pub(crate) struct CatalogEntry {
    pub(super) api: Api,
    identifier: Identifier,
    /// The table's own route. Those for its commits and its tokens lie below it.
    pub(super) route: String,
    storage: Storage,
    /// What messages call the table while it has no folder.
    pub label: String,
}

/// The server's description of a table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Description {
    /// Differs from that of a dropped table with the same name.
    pub id: String,
    path: String,
    /// The catalog only lists an external table. Clients commit to its folder themselves.
    #[serde(default)]
    is_external: bool,
    schema_id: i64,
    schema: Schema,
}

impl Description {
    pub fn schema(&self) -> TableSchema {
        TableSchema::new(self.schema_id, &self.schema)
    }
}

impl CatalogEntry {
    pub(super) async fn connect(
        catalog: &RestCatalog,
        identifier: &Identifier,
    ) -> Result<Self, TableError> {
        let api = Api::connect(catalog).await?;
        let [database, table] = [identifier.database(), identifier.object()].map(escape);
        Ok(Self {
            route: format!("databases/{database}/tables/{table}"),
            label: format!("{} ({})", api.url, identifier.full_name()),
            identifier: identifier.clone(),
            storage: catalog.storage.clone(),
            api,
        })
    }

    /// `None` if the table or its database does not exist.
    pub async fn describe(&self) -> Result<Option<Description>, TableError> {
        match self.api.get(&self.route).await {
            Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(None),
            found => found.map(Some).map_err(self.api.fault("look up the table")),
        }
    }

    /// Opens the table's folder.
    pub async fn home(self: &Arc<Self>, table: &Description) -> Result<Home, TableError> {
        let path = table.path.trim_end_matches('/');
        let mut home = match as_url(path.as_ref()) {
            Some(url) => {
                let own = tokens::storage(self, url, self.storage.clone(), table.is_external);
                Home::in_bucket(own.await?.object(url)?, self.storage.clone())
            }
            None => Home::local(local_path(path).map_err(self.api.fault("find the table"))?),
        };
        home.id = Some(table.id.clone());
        if !table.is_external {
            let files = home.table(&self.identifier, table.schema(), None)?;
            let (entry, table_id) = (self.clone(), table.id.clone());
            home.publisher = Some(Arc::new(RestPublisher { entry, table_id, files }));
        }
        Ok(home)
    }

    /// Paimon's clients apply these themselves. The server only names them.
    pub fn table_defaults(&self) -> Options {
        let default = |(key, value): (&String, &String)| {
            Some((key.strip_prefix("table-default.")?.to_owned(), value.clone()))
        };
        self.api.options.iter().filter_map(default).collect()
    }

    /// Creates the table and, if need be, its database. It is no error if they exist.
    pub async fn create(&self, schema: &Schema) -> Result<(), TableError> {
        let database = self.identifier.database();
        let route = format!("databases/{}/tables", escape(database));
        let identifier = json!({"database": database, "object": self.identifier.object()});
        let table = json!({"identifier": identifier, "schema": schema});
        // Try the table first, because a token may be allowed to create tables and no databases.
        let mut created = self.add(&route, &table).await;
        if created.as_ref().is_err_and(|error| error.has_status(StatusCode::NOT_FOUND)) {
            let added = self.add("databases", &json!({"name": database, "options": {}})).await;
            added.map_err(self.api.fault("create the database"))?;
            created = self.add(&route, &table).await;
        }
        created.map_err(self.api.fault("create the table"))
    }

    async fn add(&self, route: &str, body: &Value) -> Result<(), ApiError> {
        match self.api.post(route, body).await {
            Err(error) if error.has_status(StatusCode::CONFLICT) => Ok(()),
            added => added.map(drop),
        }
    }

    pub async fn alter(&self, changes: &[SchemaChange]) -> Result<(), TableError> {
        let altered = self.api.post(&self.route, &json!({ "changes": changes })).await;
        altered.map(drop).map_err(self.api.fault("change the table's schema"))
    }
}

/// Paimon writes a folder as `file:/PATH` or `file:///PATH`, and escapes nothing in it.
fn local_path(path: &str) -> Result<String, ApiError> {
    let bare = path.strip_prefix("file://").or(path.strip_prefix("file:")).unwrap_or(path);
    match bare.starts_with('/') && !bare.split('/').any(|part| part == "..") {
        true => Ok(format!("/{}", bare.trim_start_matches('/'))),
        false => Err(ApiError::Garbled(format!("{path:?} is no absolute path"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_folder_is_absolute_and_taken_as_written() {
        for path in ["/a%20b/t", "file:/a%20b/t", "file:///a%20b/t", "file:////a%20b/t"] {
            assert_eq!(local_path(path).unwrap(), "/a%20b/t");
        }
        for path in ["", "t", "file://host/t", "/a/../t"] {
            assert!(local_path(path).is_err(), "{path}");
        }
    }
}
