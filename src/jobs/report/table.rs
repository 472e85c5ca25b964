//! Reads a table for a report: rows from parts all over it, and a uniform sample of their bodies.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use arrow_select::filter::filter_record_batch;
use blobflow_blob::{Descriptor, SOURCE_OPTION};
use blobflow_table::{ErasedRows, ReadError, Resolver, Scan, Table, descriptors};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::DataSplit;

use super::bodies::Body;
use super::columns::{Columns, Label};
use super::counts::Counts;
use super::{Findings, LARGEST_BODY, ReportSettings, SAMPLE_BYTES, rank, shuffled};
use crate::jobs::error::Error;

/// A table that is too large to count whole is sampled from at least this many of its parts.
const LEAST_PARTS: u64 = 100;
const BODIES_AT_ONCE: usize = 4;

/// The bodies with the lowest ranks so far, which are a uniform sample.
type Reservoir = BTreeMap<u64, (Descriptor, Label)>;

pub(super) async fn survey(table: &Table, settings: &ReportSettings) -> Result<Findings, Error> {
    let whole = Scan::open(table).await?;
    let with_urls = |at: usize| {
        let blob = whole.schema().field(at).name().clone();
        let urls = whole.definition().options().get(&format!("{SOURCE_OPTION}{blob}")).cloned();
        (blob, urls.unwrap_or_default())
    };
    let blobs = whole.blob_columns().into_iter().map(with_urls).collect();
    let columns = Columns::choose(whole.schema(), blobs, settings)?;
    let (erased, mut erased_rows) = (ErasedRows::of(&whole).await?, 0);
    let names = columns.names().filter(|it| whole.schema().index_of(it).is_ok());
    let scan = whole.project(names.chain(erased.columns(&whole)).collect::<Vec<_>>())?;
    let snapshot = scan.latest().await?.id;
    let parts = shuffled(scan.plan_whole(snapshot).await?);
    let rows_in = |part: &DataSplit| part.merged_row_count().unwrap_or(part.row_count());
    let planned_rows = parts.iter().map(rows_in).sum::<i64>().cast_unsigned();
    let is_whole = planned_rows <= settings.max_rows;
    let spread = if is_whole { 1 } else { LEAST_PARTS.min(parts.len() as u64) };

    let (mut counts, mut picks) = (Counts::default(), Reservoir::new());
    for part in &parts {
        let end = settings.max_rows.min(counts.rows + settings.max_rows.div_ceil(spread));
        let mut chunks = scan.read(part)?;
        while counts.rows < end
            && let Some((rows, _)) = chunks.try_next().await?
        {
            let shown: Vec<_> = erased.among(&rows)?.into_iter().map(|it| !it).collect();
            erased_rows += shown.iter().filter(|is_shown| !**is_shown).count() as u64;
            let rows = filter_record_batch(&rows, &shown.into())?;
            let rows = rows.slice(0, rows.num_rows().min((end - counts.rows) as usize));
            counts.add_rows(&rows, &columns)?;
            add_bodies(&rows, &columns, &mut counts, &mut picks, settings.max_bodies)?;
        }
    }
    let version = if snapshot > 0 { format!("snapshot {snapshot}") } else { "no snapshot".into() };
    Ok(Findings {
        title: table.name(),
        subtitle: format!("Table, {version}, column {}", columns.blob),
        // The plan also counts the old versions of a primary-key table's rows.
        total_rows: if is_whole { counts.rows } else { planned_rows - erased_rows },
        bodies: read_bodies(&Resolver::of(scan.table()), picks, settings).await?,
        counts,
    })
}

/// The BLOB column is the first of `rows`.
fn add_bodies(
    rows: &RecordBatch,
    columns: &Columns,
    counts: &mut Counts,
    picks: &mut Reservoir,
    most: usize,
) -> Result<(), Error> {
    for row in 0..rows.num_rows() {
        for (position, blob) in descriptors(rows.column(0), row)?.positions_mut() {
            let Some(size) = blob.length() else { continue };
            counts.add_object(size);
            let rank = rank(counts.objects);
            let has_room = picks.len() < most || picks.keys().next_back() > Some(&rank);
            if has_room && size <= LARGEST_BODY {
                picks.insert(rank, (blob.clone(), columns.label(rows, row, position)?));
            }
            if picks.len() > most {
                picks.pop_last();
            }
        }
    }
    Ok(())
}

async fn read_bodies(
    resolver: &Resolver,
    picks: Reservoir,
    settings: &ReportSettings,
) -> Result<Vec<Body>, Error> {
    let mut total = 0;
    let affordable = picks.into_values().take_while(|(blob, _)| {
        total += blob.length().unwrap_or(0);
        total <= SAMPLE_BYTES
    });
    let read = |(blob, label): (Descriptor, Label)| async move {
        let bytes = resolver.read(&blob).await.map_err(ReadError::from)?;
        let settings = settings.clone();
        tokio::task::spawn_blocking(move || Body::examine(bytes, label, &settings)).await?
    };
    stream::iter(affordable.collect::<Vec<_>>())
        .map(read)
        .buffered(BODIES_AT_ONCE)
        .try_collect()
        .await
}
