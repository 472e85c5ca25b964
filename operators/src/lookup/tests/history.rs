//! Snapshots that the BLOB sink never makes, as the index and the table source see them.

use std::fs;
use std::time::Duration;

use blobflow_blob::Descriptor;
use blobflow_runtime::{FailPoints, Source, TaskContext, TaskError};

use super::*;
use crate::lookup::{ReadError, Resolver};
use crate::source::TableSource;

impl Fixture {
    async fn overwrite(&self, rows: &[Row]) {
        let messages = self.prepare(rows).await;
        self.table.new_write_builder().new_commit().overwrite(messages, None).await.unwrap();
    }

    /// The crate cannot compact, so this replaces all files and relabels the snapshot.
    async fn compact_to(&self, rows: &[Row]) {
        self.overwrite(rows).await;
        let snapshots = self.table.snapshot_manager();
        let latest = snapshots.get_latest_snapshot_id().await.unwrap().unwrap();
        let path = snapshots.snapshot_path(latest);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("OVERWRITE", "COMPACT"))
            .unwrap();
    }

    async fn follower(&self) -> TableSource {
        let mut source = TableSource::new(self.address.clone()).follow(Duration::from_millis(1));
        let context = TaskContext::for_test(self.dir.path(), FailPoints::default());
        source.open(&context, None).await.unwrap();
        source
    }
}

async fn next_rows(source: &mut TableSource) -> Result<Vec<Row>, ReadError> {
    loop {
        match source.next().await {
            Ok(batches) => match batches.unwrap().pop() {
                Some(rows) => return Ok(to_rows(&rows)),
                None => continue,
            },
            Err(TaskError::Failed(cause)) => return Err(*cause.downcast().unwrap()),
            Err(other) => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_follower_starts_on_an_empty_table_passes_a_compaction_and_reports_an_overwrite() {
    let table = Fixture::append().await;
    let mut source = table.follower().await;
    let (first, second) = ([row("a", 1, 0, "one")], [row("a", 2, 0, "two")]);
    table.write(&first).await;
    table.compact_to(&first).await;
    table.write(&second).await;
    table.overwrite(&first).await;
    assert_eq!(next_rows(&mut source).await.unwrap(), first);
    assert_eq!(next_rows(&mut source).await.unwrap(), second);
    assert!(matches!(next_rows(&mut source).await, Err(ReadError::Rewritten { snapshot: 4, .. })));
}

#[tokio::test]
async fn a_compaction_keeps_cached_bytes_and_renews_cached_descriptors() {
    let (table, rows) = (Fixture::append().await, [row("a", 1, 0, "one")]);
    let files = table.write(&rows).await;
    let (mut bytes, mut descriptors) =
        (table.index(&["id"], false).await, table.index(&["id"], true).await);
    let cached = async |index: &mut TableIndex| {
        index.refresh().await.unwrap();
        rows_of(index.probe(&[numbers([1])]).unwrap())
    };
    cached(&mut bytes).await;
    let old = cached(&mut descriptors).await;
    table.compact_to(&rows).await;
    assert_eq!(cached(&mut bytes).await, rows);
    assert_eq!(bytes.files_read(), files);
    assert_ne!(cached(&mut descriptors).await, old);
}

#[tokio::test]
async fn a_descriptor_field_gives_its_own_descriptor_or_the_bytes_behind_it() {
    let options = [
        ("row-tracking.enabled", "true"),
        ("data-evolution.enabled", "true"),
        ("blob-descriptor-field", "image"),
    ];
    let table = Fixture::new(&[], &options).await;
    let file = table.dir.path().join("elsewhere");
    fs::write(&file, "0123456789").unwrap();
    let stored = Descriptor::new(file.to_str().unwrap(), 2, Some(3));
    table.write(&[("a".into(), 1, 0, Some(stored.to_bytes()))]).await;
    for (as_descriptor, wanted) in [(true, stored.to_bytes()), (false, b"234".to_vec())] {
        let mut index = table.index(&["id"], as_descriptor).await;
        index.refresh().await.unwrap();
        assert_eq!(rows_of(index.probe(&[numbers([1])]).unwrap())[0].3, Some(wanted));
    }
    assert_eq!(Resolver::of(&table.table).read(&stored).await.unwrap(), "234");
}

#[tokio::test]
async fn a_failed_refresh_keeps_the_old_rows_and_can_be_repeated() {
    let table = Fixture::append().await;
    table.write(&[row("a", 1, 0, "old")]).await;
    let mut index = table.index(&["id"], false).await;
    index.refresh().await.unwrap();
    table.write(&[row("a", 1, 0, "new")]).await;
    table.write(&[row("b", 1, 0, "newer")]).await;
    let (partition, aside) =
        (format!("{}/day=b", table.address.location()), table.dir.path().join("aside"));
    fs::rename(&partition, &aside).unwrap();
    assert!(matches!(index.refresh().await, Err(ReadError::Table(_))));
    assert_eq!(index.probe(&[numbers([1])]).unwrap().rows.num_rows(), 1);
    fs::rename(&aside, &partition).unwrap();
    index.refresh().await.unwrap();
    assert_eq!(index.probe(&[numbers([1])]).unwrap().rows.num_rows(), 3);
}

#[tokio::test]
async fn a_new_table_with_another_schema_is_refused() {
    let table = Fixture::append().await;
    table.write(&[row("a", 1, 0, "old")]).await;
    let mut index = table.index(&["id"], false).await;
    index.refresh().await.unwrap();
    fs::remove_dir_all(table.address.location()).unwrap();
    let other = Schema::builder().column("id", DataType::BigInt(BigIntType::new()));
    table.address.create(&other.build().unwrap()).await.unwrap();
    assert!(matches!(index.refresh().await, Err(ReadError::Replaced(_))));
}
