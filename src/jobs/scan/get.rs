//! Reads one BLOB of any size.

use arrow_array::RecordBatch;
use arrow_cast::display::array_value_to_string;
use blobflow_blob::SideColumn;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::Scan;
use super::bodies::StoredBlob;
use super::chosen::{ChosenRows, Cursor};
use super::lease::Lease;
use crate::jobs::error::Error;

impl Scan {
    /// The bytes of the first BLOB in the chosen rows, in chunks, as it is stored. The dataset or
    /// the selection must have one BLOB column. If the BLOB is damaged, the last chunk is an error.
    pub async fn first_blob(self) -> Result<BoxStream<'static, Result<Bytes, Error>>, Error> {
        let (view, mut lease) = Lease::open(&self.settings, None).await?;
        let find = async {
            let columns = self.settings.columns.as_deref();
            let mut kept = columns
                .unwrap_or_default()
                .iter()
                .map(|it| view.column(it))
                .collect::<Result<Vec<_>, _>>()?;
            kept.extend(view.blobs_among(None).into_iter().filter(|_| columns.is_none()));
            if kept.len() != 1 || !view.is_blob(&kept[0]) {
                return Err(Error::Invalid(format!(
                    "choose one of the BLOB columns {:?}",
                    view.blobs_among(None)
                )));
            }
            kept.extend(view.column(SideColumn::Error.field(&kept[0]).name()));
            let room = (self.settings.memory / 2, self.settings.spill_dir.as_path());
            let mut chosen =
                ChosenRows::open(&view, &kept, &self.settings.choice, room, Cursor::default())
                    .await?;
            let mut why_not = "no row matches".to_owned();
            while let Some(picked) = chosen.next(RecordBatch::num_rows).await? {
                for row in 0..picked.rows.num_rows() {
                    match &StoredBlob::all_in(picked.rows.column(0), row).collect::<Vec<_>>()[..] {
                        [] => {}
                        [blob] => return Ok(blob.clone()),
                        all => {
                            return Err(Error::NoBlob(format!(
                                "the row has {} of them; scan or export it",
                                all.len()
                            )));
                        }
                    }
                    let reason =
                        picked.rows.columns().get(1).map(|it| array_value_to_string(it, row));
                    why_not =
                        format!("the row has NULL. {}", reason.transpose()?.unwrap_or_default());
                }
            }
            Err(Error::NoBlob(why_not.trim_end_matches(['.', ' ']).to_owned()))
        };
        match find.await {
            Ok(blob) => {
                let end = futures::stream::once(async move { lease.end().await })
                    .filter_map(async |()| None);
                Ok(view.stream(blob).into_stream().chain(end).boxed())
            }
            Err(error) => {
                lease.end().await;
                Err(error)
            }
        }
    }
}
