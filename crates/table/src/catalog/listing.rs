//! Lists the tables of a warehouse or a catalog.

use std::path::Path;

use blobflow_storage::Storage;
use serde_json::Value;

use super::rest::api::{Api, escape};
use super::table::identifier;
use crate::{RestCatalog, Table, TableError};

impl Table {
    /// The tables in `warehouse`, sorted by name.
    pub async fn all_in(
        warehouse: impl AsRef<Path>,
        storage: &Storage,
    ) -> Result<Vec<Self>, TableError> {
        let warehouse = warehouse.as_ref();
        let any = Self::with_storage(warehouse, "a.b", storage)?;
        let (io, root) = (any.file_io(None)?, any.location().trim_end_matches("/a.db/b"));
        let refuse = |reason: String| TableError::Warehouse { path: warehouse.to_owned(), reason };
        if any.object().is_none() && !Path::new(root).is_dir() {
            return Err(refuse("there is no such folder".into()));
        }
        let folders = async |path: &str| {
            let all = io.list_status(path).await.map_err(|error| refuse(error.to_string()))?;
            let paths = all.iter().filter(|it| it.is_dir).map(|it| it.path.trim_end_matches('/'));
            Ok::<Vec<_>, TableError>(
                paths.map(|it| crate::base::names::name_of(it).to_owned()).collect(),
            )
        };
        let mut tables = Vec::new();
        for database in folders(root).await?.iter().filter_map(|it| it.strip_suffix(".db")) {
            for table in folders(&format!("{root}/{database}.db")).await? {
                let name = format!("{database}.{table}");
                let Ok(table) = Self::with_storage(warehouse, &name, storage) else { continue };
                if folders(table.location()).await?.iter().any(|it| it == "schema") {
                    tables.push(table);
                }
            }
        }
        tables.sort_by_key(Self::name);
        Ok(tables)
    }
}

impl RestCatalog {
    /// Its tables' names as `DATABASE.NAME`, sorted.
    pub async fn table_names(&self) -> Result<Vec<String>, TableError> {
        let (api, mut names) = (Api::connect(self).await?, Vec::new());
        for database in all_pages(&api, "databases", "databases").await? {
            let route = format!("databases/{}/tables", escape(&database));
            let tables = all_pages(&api, &route, "tables").await?;
            names.extend(tables.iter().map(|table| format!("{database}.{table}")));
        }
        names.retain(|name| identifier(name).is_ok());
        names.sort();
        Ok(names)
    }
}

/// The names under `key` in each page of `route`.
async fn all_pages(api: &Api, route: &str, key: &str) -> Result<Vec<String>, TableError> {
    let (mut names, mut query) = (Vec::new(), String::new());
    loop {
        let page: Value =
            api.get(&format!("{route}{query}")).await.map_err(api.fault("list tables"))?;
        let found = page[key].as_array().into_iter().flatten().filter_map(Value::as_str);
        let before = names.len();
        names.extend(found.map(str::to_owned));
        match page["nextPageToken"].as_str().filter(|it| !it.is_empty() && names.len() > before) {
            Some(token) => query = format!("?pageToken={}", escape(token)),
            None => return Ok(names),
        }
    }
}
