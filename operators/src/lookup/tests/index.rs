use std::collections::BTreeMap;

use blobflow_blob::Descriptor;
use blobflow_table::TableScan;

use super::*;
use crate::lookup::Resolver;
use crate::lookup::index::Share;

fn by_id(index: &TableIndex, ids: impl IntoIterator<Item = i64>) -> Vec<Row> {
    rows_of(index.probe(&[numbers(ids)]).unwrap())
}

#[tokio::test]
async fn an_append_table_gives_every_match_and_reads_each_file_once() {
    let table = Fixture::append().await;
    let mut index = table.index(&["id"], false).await;
    assert_eq!(index.refresh().await.unwrap(), None);
    assert_eq!(by_id(&index, [1]), []);
    let mut files = table.write(&[row("a", 1, 0, "one"), ("a".into(), 2, 0, None)]).await;
    assert_eq!(index.refresh().await.unwrap(), Some(1));
    files += table.write(&[row("b", 1, 0, "")]).await;
    files += table.write(&[row("a", 1, 0, "uno")]).await;
    assert_eq!(index.refresh().await.unwrap(), Some(3));
    assert_eq!(index.refresh().await.unwrap(), Some(3));
    assert_eq!(index.files_read(), files);

    let found = index.probe(&[numbers([2, 9, 1])]).unwrap();
    assert_eq!(found.keys.values(), &[0, 2, 2, 2]);
    let ones = [row("a", 1, 0, "one"), row("b", 1, 0, ""), row("a", 1, 0, "uno")];
    assert_eq!(rows_of(found), [&[("a".into(), 2, 0, None)], &ones[..]].concat());
}

#[tokio::test]
async fn upserts_and_deletes_match_a_model_by_any_key_and_share() {
    let (table, mut random) = (Fixture::keyed().await, fastrand::Rng::with_seed(7));
    let (mut model, mut files) = (BTreeMap::new(), 0);
    let mut by_primary_key = table.index(&["id", "day"], false).await;
    let mut by_tag = Vec::new();
    for task in 0..2 {
        let settings = IndexSettings {
            keys: vec!["tag".into()],
            dir: table.dir.path().into(),
            resolver: Some(Resolver::of(&table.table)),
            share: Some(Share { task, tasks: 2 }),
            memory: Some(1 << 20),
            ..Default::default()
        };
        by_tag.push(
            TableIndex::new(TableScan::open(&table.address).await.unwrap(), settings).unwrap(),
        );
    }
    for round in 0..6 {
        for commit in 0..2 {
            let change = |at| {
                let image = (random.u8(..4) > 0).then(|| format!("{round}.{commit}.{at}").into());
                (
                    ["a", "b"][random.usize(..2)].into(),
                    random.i64(..).rem_euclid(8),
                    random.i64(0..6),
                    image,
                )
            };
            let changes: Vec<Row> = (0..10).map(change).collect();
            files += table.write(&changes).await;
            model.extend(changes.into_iter().map(|row| ((row.0.clone(), row.1), row)));
            model.retain(|_, row| row.3.is_some());
        }
        let expected: Vec<Row> = model.values().cloned().collect();
        by_primary_key.refresh().await.unwrap();
        let days = StringArray::from_iter_values((0..16).map(|key| ["a", "b"][key / 8]));
        let keys = [numbers((0..16).map(|key| key % 8)), Arc::new(days)];
        assert_eq!(rows_of(by_primary_key.probe(&keys).unwrap()), expected);
        assert_eq!(by_primary_key.files_read(), files);

        let mut shares = Vec::new();
        for index in &mut by_tag {
            index.refresh().await.unwrap();
            shares.extend(by_id(index, 0..6));
        }
        shares.sort();
        assert_eq!(shares, expected);
    }
}

#[tokio::test]
async fn a_commit_with_older_sequence_numbers_loses_as_it_does_in_paimon() {
    let table = Fixture::keyed().await;
    let stale = table.prepare(&[row("a", 1, 0, "stale")]).await;
    table.write(&[row("a", 1, 0, "first")]).await;
    table.write(&[row("a", 1, 0, "newest")]).await;
    let mut index = table.index(&["id"], false).await;
    index.refresh().await.unwrap();
    table.commit(stale).await;
    index.refresh().await.unwrap();
    assert_eq!(by_id(&index, [1]), [row("a", 1, 0, "newest")]);
}

#[tokio::test]
async fn a_sequence_field_decides_which_row_wins() {
    let table = Fixture::new(&["day", "id"], &[("bucket", "1"), ("sequence.field", "tag")]).await;
    table.write(&[row("a", 1, 9, "high"), row("a", 2, 1, "low")]).await;
    let mut index = table.index(&["id"], false).await;
    index.refresh().await.unwrap();
    table.write(&[row("a", 1, 5, "middle"), row("a", 2, 5, "middle")]).await;
    index.refresh().await.unwrap();
    assert_eq!(by_id(&index, [1, 2]), [row("a", 1, 9, "high"), row("a", 2, 5, "middle")]);
}

#[tokio::test]
async fn descriptors_point_to_the_bytes_in_both_kinds_of_table() {
    for table in [Fixture::append().await, Fixture::keyed().await] {
        let mut index = table.index(&["id"], true).await;
        for (id, image) in [(1, "bootstrap"), (2, "refresh")] {
            table.write(&[row("a", id, 0, image)]).await;
            index.refresh().await.unwrap();
            let cell = by_id(&index, [id]).remove(0).3.unwrap();
            let descriptor = Descriptor::from_bytes(&cell).unwrap();
            assert_eq!(Resolver::of(&table.table).read(&descriptor).await.unwrap(), image);
        }
    }
}

#[tokio::test]
async fn an_overwrite_an_expiry_and_a_rollback_each_rebuild_while_old_views_stay() {
    let table = Fixture::append().await;
    table.write(&[row("a", 1, 0, "old")]).await;
    let mut index = table.index(&["id"], false).await;
    index.refresh().await.unwrap();
    let old = index.view().unwrap();

    let messages = table.prepare(&[row("a", 1, 0, "new")]).await;
    table.table.new_write_builder().new_commit().overwrite(messages, None).await.unwrap();
    index.refresh().await.unwrap();
    assert_eq!(by_id(&index, [1]), [row("a", 1, 0, "new")]);
    assert_eq!(rows_of(old.probe(&[numbers([1])], 1).unwrap()), [row("a", 1, 0, "old")]);

    let snapshots = table.table.snapshot_manager();
    for id in 3..=5 {
        table.write(&[row("a", id, 0, "later")]).await;
    }
    for expired in 1..=3 {
        snapshots.delete_snapshot(expired).await.unwrap();
    }
    snapshots.write_earliest_hint(4).await.unwrap();
    assert_eq!(index.refresh().await.unwrap(), Some(5));
    assert_eq!(by_id(&index, 3..=6).len(), 3);

    snapshots.delete_snapshot(5).await.unwrap();
    snapshots.write_latest_hint(4).await.unwrap();
    table.write(&[row("a", 6, 0, "instead")]).await;
    assert_eq!(index.refresh().await.unwrap(), Some(5));
    assert_eq!(by_id(&index, 5..=6), [row("a", 6, 0, "instead")]);
}
