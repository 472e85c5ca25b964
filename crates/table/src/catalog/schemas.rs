//! Opens a table with its latest schema, creates it, and changes its schema.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use paimon::spec::{Schema, SchemaChange, Snapshot, TableSchema};
use paimon::table::{SchemaManager, SnapshotManager};

use crate::base::names::FENCE_USER;
use crate::metadata::data_folders::written_by_blobflow;
use crate::metadata::snapshots;
use crate::store::home::Home;
use crate::{Table, TableError};

impl Table {
    /// Opens the table with its latest schema, if it exists.
    #[doc(hidden)]
    pub fn load(&self) -> BoxFuture<'_, Result<Option<paimon::Table>, TableError>> {
        Box::pin(async move {
            let Some(catalog) = &self.catalog else {
                let io = self.file_io(None)?;
                let schemas = SchemaManager::new(io.clone(), self.location().to_owned());
                let read = async {
                    let snapshots = SnapshotManager::new(io, self.location().to_owned());
                    match schemas.latest().await? {
                        // Its schema is lost, unless it has only just been created.
                        None if !snapshots.list_all_ids().await?.is_empty() => {
                            schemas.schema(0).await.map(Some)
                        }
                        found => Ok(found),
                    }
                };
                let schema = read.await.map_err(self.fault("read the schema of"))?;
                return schema.map(|schema| self.with_schema((*schema).clone())).transpose();
            };
            let Some(found) = catalog.describe().await? else { return Ok(None) };
            let home = self.home.get_or_try_init(|| catalog.home(&found)).await?;
            if home.id.as_ref() != Some(&found.id) {
                return Err(TableError::Dropped(catalog.label.clone()));
            }
            self.with_schema(found.schema()).map(Some)
        })
    }

    /// Opens a table that must exist.
    #[doc(hidden)]
    pub async fn open(&self) -> Result<paimon::Table, TableError> {
        self.load().await?.ok_or_else(|| TableError::NotFound(self.location().to_owned()))
    }

    /// The table as [`Table::create`] would make it, for checks that touch no file.
    #[doc(hidden)]
    pub fn draft(&self, schema: &Schema) -> Result<paimon::Table, TableError> {
        let nowhere = Home::local(self.location().to_owned());
        nowhere.table(&self.identifier, TableSchema::new(0, schema), None)
    }

    /// The table with this schema in place of its own. Nothing is written.
    #[doc(hidden)]
    pub fn with_schema(&self, schema: TableSchema) -> Result<paimon::Table, TableError> {
        self.home()?.table(&self.identifier, schema, None)
    }

    /// The schema with which the table was created. Its time tells the table from a dropped one at
    /// the same path.
    #[doc(hidden)]
    pub async fn first_schema(
        &self,
        table: &paimon::Table,
    ) -> Result<Arc<TableSchema>, TableError> {
        table.schema_manager().schema(0).await.map_err(self.fault("read the first schema of"))
    }

    /// Whether it has a commit, or data files that a job may be about to commit.
    #[doc(hidden)]
    pub async fn has_rows(&self, table: &paimon::Table) -> Result<bool, TableError> {
        let latest = snapshots::latest(table).await;
        let is_bare_fence = |snapshot: &Snapshot| {
            snapshot.commit_user() == FENCE_USER && snapshot.total_record_count() == Some(0)
        };
        Ok(latest.map_err(self.fault("read"))?.is_some_and(|it| !is_bare_fence(&it))
            || !written_by_blobflow(table).await.map_err(self.fault("list"))?.is_empty())
    }

    /// The options that the table's catalog gives every new table, as `table-default.KEY`.
    #[doc(hidden)]
    pub fn default_options(&self) -> HashMap<String, String> {
        self.catalog.as_ref().map(|catalog| catalog.table_defaults()).unwrap_or_default()
    }

    /// Creates the table, or opens the one that another process has just created.
    #[doc(hidden)]
    pub async fn create(&self, schema: &Schema) -> Result<paimon::Table, TableError> {
        match &self.catalog {
            Some(catalog) => catalog.create(schema).await?,
            None => self.publish_schema(&TableSchema::new(0, schema)).await?,
        }
        self.open().await
    }

    /// Changes the table's schema until `missing` finds no change left to make. It is asked again
    /// for each new schema, because another writer may have published that one.
    #[doc(hidden)]
    pub async fn alter<E: From<TableError>>(
        &self,
        mut table: paimon::Table,
        missing: impl Fn(&TableSchema) -> Result<Vec<SchemaChange>, E>,
    ) -> Result<paimon::Table, E> {
        let mut changes = missing(table.schema())?;
        while !changes.is_empty() {
            let Some(catalog) = &self.catalog else {
                let next = table.schema().apply_changes(changes).map_err(self.fault("alter"))?;
                self.publish_schema(&next).await?;
                table = self.open().await?;
                changes = missing(table.schema())?;
                continue;
            };
            // The server refuses a column that exists, even if an earlier try of this request added
            // it. So judge by the schema, and not by the answer.
            let answer = catalog.alter(&changes).await;
            table = self.open().await?;
            let left = missing(table.schema())?;
            if left == changes {
                answer?;
                return Err(self.fault("alter")("the catalog has ignored the change").into());
            }
            changes = left;
        }
        Ok(table)
    }

    async fn publish_schema(&self, schema: &TableSchema) -> Result<(), TableError> {
        let json = serde_json::to_vec_pretty(schema).map_err(self.fault("write the schema of"))?;
        self.publish("schema", &format!("schema-{}", schema.id()), json).await
    }
}
