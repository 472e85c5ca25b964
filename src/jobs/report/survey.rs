//! Reads a dataset for a report: rows from parts all over it, and a uniform sample of their bodies.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use blobflow_blob::arrays;
use futures::{StreamExt, TryStreamExt, stream};

use super::bodies::Body;
use super::columns::{Columns, Label};
use super::counts::Counts;
use super::{Findings, LARGEST_BODY, ReportSettings, SAMPLE_BYTES};
use crate::jobs::error::Error;
use crate::jobs::scan::Dataset;
use crate::jobs::scan::bodies::StoredBlob;
use crate::jobs::scan::view::{View, Wanted};

/// A table that is too large to count whole is sampled from at least this many of its parts.
const LEAST_PARTS: u64 = 100;
/// Where an index has no ranges, bodies come from this many shards.
const SEARCHED_SHARDS: usize = 8;
const BODIES_AT_ONCE: usize = 4;

/// The bodies with the lowest ranks so far, which are a uniform sample.
type Reservoir = BTreeMap<u64, (StoredBlob, Label)>;

pub(super) async fn survey(
    dataset: &Dataset,
    settings: &ReportSettings,
) -> Result<Findings, Error> {
    let view = View::open(dataset, &Wanted::Latest, None).await?;
    let blobs = view.blobs.iter().map(|it| (it.name.clone(), it.urls.clone().unwrap_or_default()));
    let columns = Columns::choose(&view.schema, blobs.collect(), settings)?;
    let mut names = Vec::new();
    for name in columns.names().filter(|it| view.schema.index_of(it).is_ok()) {
        names.extend((!names.contains(name)).then(|| name.clone()));
    }
    let (parts, planned_rows) = view.parts(&names, SEARCHED_SHARDS).await?;
    let is_large = planned_rows.is_some_and(|rows| rows > settings.max_rows);
    let (all_parts, spread) =
        (parts.len() as u64, if is_large { LEAST_PARTS.min(parts.len() as u64) } else { 1 });

    let (mut counts, mut picks) = (Counts::default(), Reservoir::new());
    let (mut opened, mut rows_in_them) = (0, 0);
    for mut part in parts {
        if counts.rows == settings.max_rows {
            break;
        }
        opened += 1;
        let end = settings.max_rows.min(counts.rows + settings.max_rows.div_ceil(spread));
        // A shard is read to its end, to judge the others by it.
        while (counts.rows < end || planned_rows.is_none())
            && let Some(rows) = part.try_next().await?
        {
            rows_in_them += rows.num_rows() as u64;
            let rows = rows.slice(0, rows.num_rows().min((end - counts.rows) as usize));
            counts.add_rows(&rows, &columns)?;
            add_bodies(
                &rows,
                &columns,
                view.table().is_none(),
                &mut counts,
                &mut picks,
                settings.max_bodies,
            )?;
        }
    }
    let kind = match view.table().map(|table| table.mark.id) {
        Some(0) => "Table, no snapshot".to_owned(),
        Some(snapshot) => format!("Table, snapshot {snapshot}"),
        None => "Folder".to_owned(),
    };
    Ok(Findings {
        title: view.name.clone(),
        subtitle: format!("{kind}, column {}", columns.blob),
        total_rows: match planned_rows {
            Some(rows) if is_large => rows,
            // A plan also counts erased rows, and the old versions of a primary-key table's.
            Some(_) => counts.rows,
            None => rows_in_them.saturating_mul(all_parts) / opened.max(1),
        },
        bodies: read_bodies(&view, picks, settings).await?,
        counts,
    })
}

/// The BLOB column is the first of `rows`. That of a folder lacks the elements that failed.
fn add_bodies(
    rows: &RecordBatch,
    columns: &Columns,
    is_folder: bool,
    counts: &mut Counts,
    picks: &mut Reservoir,
    most: usize,
) -> Result<(), Error> {
    for row in 0..rows.num_rows() {
        for (position, element) in arrays::positions(rows.column(0), row)?.positions_mut() {
            let blob = StoredBlob::at(rows.column(0), *element);
            counts.add_object(blob.size());
            let rank = xxhash_rust::xxh3::xxh3_64(&counts.objects.to_le_bytes());
            let has_room = picks.len() < most || picks.keys().next_back() > Some(&rank);
            if has_room && blob.size() <= LARGEST_BODY && blob.is_located() {
                let position = if is_folder {
                    columns.position_of_file(rows, row, position)?
                } else {
                    position
                };
                picks.insert(rank, (blob.detached(), columns.label(rows, row, position)?));
            }
            if picks.len() > most {
                picks.pop_last();
            }
        }
    }
    Ok(())
}

async fn read_bodies(
    view: &Arc<View>,
    picks: Reservoir,
    settings: &ReportSettings,
) -> Result<Vec<Body>, Error> {
    let mut total = 0;
    let affordable = picks.into_values().take_while(|(blob, _)| {
        total += blob.size();
        total <= SAMPLE_BYTES
    });
    let read = |(blob, label): (StoredBlob, Label)| async move {
        let (bytes, settings) = (view.read_all(vec![blob]).await?.pop(), settings.clone());
        tokio::task::spawn_blocking(move || {
            Body::examine(bytes.unwrap_or_default(), label, &settings)
        })
        .await?
    };
    stream::iter(affordable.collect::<Vec<_>>())
        .map(read)
        .buffered(BODIES_AT_ONCE)
        .try_collect()
        .await
}
