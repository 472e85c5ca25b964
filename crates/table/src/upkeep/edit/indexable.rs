//! Lets Paimon build a vector index on a column that was added to existing rows.
//!
//! Paimon indexes no row from the first file on whose schema lacks the column, even if a later layer
//! has the values. That includes the BLOB files, which are too large to write again. So each such file
//! is listed anew under the current schema. It moves up a level for that, as in Paimon's own upgrade of
//! a file: a removal and an addition of one identity would cancel out.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::Field;
use paimon::spec::{CommitKind, DataFileMeta, TableSchema};

use super::Editor;
use crate::write::row_writer::is_vector;
use crate::{ReadError, Rewriter, TableScan};

impl Editor {
    /// Does so if any of `columns` is an `ARRAY<FLOAT>` of an append table. It changes no data file.
    pub async fn make_indexable(&self, columns: &[String]) -> Result<(), ReadError> {
        let scan = TableScan::open(&self.0).await?;
        let fields = columns.iter().filter_map(|name| scan.schema().field_with_name(name).ok());
        let vectors: Vec<_> =
            fields.filter(|it| is_vector(it.data_type())).map(Field::name).collect();
        let mut is_done = vectors.is_empty() || scan.has_primary_key();
        while !is_done {
            let mut rewriter = Rewriter::open(&self.0).await?;
            let relisted = Box::pin(relist(&mut rewriter, &vectors)).await;
            rewriter.close().await;
            is_done = relisted?;
        }
        Ok(())
    }
}

/// Returns false if another writer came between.
async fn relist(rewriter: &mut Rewriter, vectors: &[&String]) -> Result<bool, ReadError> {
    let (scan, mut replacements) = (rewriter.scan(), Vec::new());
    let (manager, mut schemas) =
        (scan.table().schema_manager(), HashMap::<_, Arc<TableSchema>>::new());
    for part in rewriter.plan().await? {
        let mut replacement = rewriter.start_over(vec![part.clone()]);
        for file in part.data_files() {
            let then = match schemas.get(&file.schema_id) {
                Some(schema) => schema.clone(),
                None => manager.schema(file.schema_id).await.map_err(scan.fault())?,
            };
            let has = |name: &&String| then.fields().iter().any(|it| it.name() == *name);
            if !vectors.iter().all(has)
                && let Some(new) = under(scan.definition(), &then, file)
            {
                replacement.removed.push(file.clone());
                replacement.added.push(new);
            }
            schemas.insert(file.schema_id, then);
        }
        replacements.extend((!replacement.added.is_empty()).then_some(replacement));
    }
    Ok(replacements.is_empty()
        || !rewriter.commit(replacements, CommitKind::COMPACT).await?.contains(&false))
}

/// The file's entry under the schema `now`, unless one of its columns has been altered since `then`.
fn under(now: &TableSchema, then: &TableSchema, file: &DataFileMeta) -> Option<DataFileMeta> {
    let all = || then.fields().iter().map(|it| it.name().to_owned()).collect();
    let written: Vec<_> = file.write_cols.clone().unwrap_or_else(all);
    let is_unchanged = |name: &String| {
        let [now, then] = [now, then].map(|it| it.fields().iter().find(|it| it.name() == name));
        now.map(|it| (it.id(), it.data_type())) == then.map(|it| (it.id(), it.data_type()))
    };
    (then.id() < now.id() && written.iter().all(is_unchanged)).then(|| DataFileMeta {
        schema_id: now.id(),
        level: file.level + 1,
        write_cols: Some(written),
        ..file.clone()
    })
}
