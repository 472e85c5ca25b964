//! Finds the rows whose BLOBs are damaged, so that a user can erase them and fetch them again.

use arrow_cast::display::array_value_to_string;
use blobflow_blob::Descriptor;
use blobflow_columns::column;
use blobflow_columns::secrets::without_secrets;
use blobflow_table::files::name_of;
use blobflow_table::{ReadError, ResolveError, Resolver, Scan, descriptors};
use futures::TryStreamExt;
use paimon::DataSplit;

use super::Problem;

const MOST_ROWS_A_FILE: usize = 1000;

/// Adds the rows of `part` to the problems of their files.
pub(super) async fn name_rows(
    scan: &Scan,
    part: &DataSplit,
    problems: &mut [Problem],
) -> Result<(), ReadError> {
    let (resolver, blob_columns) = (Resolver::of(scan.table()), scan.blob_columns());
    let key = scan.definition().primary_keys().last();
    let key = key.and_then(|name| column::position(scan.schema(), name));
    let first_plain = (0..scan.schema().fields().len()).find(|at| !blob_columns.contains(at));
    let Some(naming) = key.or(first_plain) else { return Ok(()) };
    let mut chunks = scan.read(part)?;
    while let Some((batch, _)) = chunks.try_next().await? {
        for row in 0..batch.num_rows() {
            for column in &blob_columns {
                for blob in descriptors(batch.column(*column), row)?.elements() {
                    let file = name_of(blob.uri());
                    let problem = problems.iter_mut().find(|it| name_of(&it.path) == file);
                    if let Some(problem) = problem.filter(|it| it.rows.len() < MOST_ROWS_A_FILE)
                        && let Err(ResolveError::Damaged { .. }) = read(&resolver, blob).await
                    {
                        let value = array_value_to_string(batch.column(naming), row)?;
                        let name = scan.schema().field(naming).name();
                        problem.rows.push(format!("{name}={}", without_secrets(&value)));
                        problem.rows.dedup();
                    }
                }
            }
        }
    }
    Ok(())
}

async fn read(resolver: &Resolver, blob: &Descriptor) -> Result<(), ResolveError> {
    resolver.stream(blob).await?.try_for_each(|_| std::future::ready(Ok(()))).await
}
