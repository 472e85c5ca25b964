//! Opens a table with its latest schema, creates it, and changes its schema.

use paimon::spec::{Schema, SchemaChange, TableSchema};
use paimon::table::SchemaManager;

use super::home::Home;
use super::{Table, TableError};

impl Table {
    /// Opens the table with its latest schema, if it exists.
    #[doc(hidden)]
    pub async fn load(&self) -> Result<Option<paimon::Table>, TableError> {
        let Some(catalog) = &self.catalog else {
            let schemas = SchemaManager::new(self.file_io(None)?, self.location().to_owned());
            let schema = schemas.latest().await.map_err(self.fault("read the schema of"))?;
            return schema.map(|schema| self.with_schema((*schema).clone())).transpose();
        };
        let Some(found) = catalog.describe().await? else { return Ok(None) };
        let home = self.home.get_or_try_init(|| catalog.home(&found)).await?;
        if home.id.as_ref() != Some(&found.id) {
            return Err(TableError::Dropped(catalog.label.clone()));
        }
        self.with_schema(found.schema()).map(Some)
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

    /// The table's creation time, which distinguishes it from a dropped table at the same path.
    #[doc(hidden)]
    pub async fn birth(&self, table: &paimon::Table) -> Result<i64, TableError> {
        let first = table.schema_manager().schema(0).await;
        Ok(first.map_err(self.fault("read the first schema of"))?.time_millis())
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

    /// Gives the table these options, in a new schema if it lacks any.
    #[doc(hidden)]
    pub async fn set_options(
        &self,
        table: paimon::Table,
        options: &[(String, String)],
    ) -> Result<paimon::Table, TableError> {
        let missing = |schema: &TableSchema| {
            let missing = options.iter().filter(|(key, it)| schema.options().get(key) != Some(it));
            Ok(missing.cloned().map(|(key, value)| SchemaChange::set_option(key, value)).collect())
        };
        self.alter(table, missing).await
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
