use std::collections::HashSet;

use arrow_array::Int64Array;
use arrow_schema::{DataType, Field, Schema};
use blobflow_runtime::BoxError;
use futures::StreamExt;

use super::*;

fn filter(condition: &str) -> RowFilter {
    condition.parse().unwrap()
}

/// The same 3,000 rows in each format. Row N has the URL `uN`, and N modulo 1,100 as its `key`.
fn in_each_format(folder: &Folder) -> [PathBuf; 4] {
    let csv = format!("id,junk,url,key\n{}", lines(3000, |n| format!("{n},x,u{n},{}\n", n % 1100)));
    let json =
        |n| format!("{{\"id\":{n},\"j{}\":1,\"url\":\"u{n}\",\"key\":{}}}\n", n % 9, n % 1100);
    let numbers = |modulus| Arc::new(Int32Array::from_iter_values((0..3000).map(|n| n % modulus)));
    let urls = Arc::new(StringArray::from_iter_values((0..3000).map(|n| format!("u{n}"))));
    let columns: Vec<(_, ArrayRef)> =
        vec![("id", numbers(3000)), ("junk", numbers(7)), ("URL", urls), ("key", numbers(1100))];
    [
        folder.write("a.csv.gz", gzip(&csv)),
        folder.write("a.csv", csv),
        folder.write("a.jsonl", lines(3000, json)),
        folder.write("a.parquet", parquet_of(columns, 700)),
    ]
}

fn rows(ids: impl IntoIterator<Item = usize>) -> Vec<String> {
    ids.into_iter().map(|n| format!("{n}|u{n}")).collect()
}

/// Reads with a new run after every batch.
async fn read_through_kills(files: impl Fn() -> Files) -> Vec<String> {
    let (mut all, mut position) = (Vec::new(), None);
    loop {
        let mut reading = Reading::open(files(), position.as_ref()).await.unwrap();
        let Some(batch) = reading.next().await.unwrap() else { return all };
        all.extend(batch);
        position = Some(reading.files.position());
    }
}

#[tokio::test]
async fn every_format_gives_the_same_choice_through_kills() {
    let folder = Folder::new();
    for path in in_each_format(&folder) {
        let files = || {
            let files = Files::new(&path).require("url").select([" ID"]).distinct("Key");
            files.filter(filter("id NOT BETWEEN 100 AND 199 AND id <> 1250")).limit(1090)
        };
        assert_eq!(names(&mut files()), ["id", "url"]);
        let wanted = rows((0..100).chain(200..1100).chain(1200..1250).chain(1251..1291));
        assert_eq!(read(files()).await.unwrap(), wanted, "{path:?}");
        assert_eq!(read_through_kills(files).await, wanted, "{path:?}");
    }
}

#[tokio::test]
async fn a_higher_limit_goes_on_with_the_next_row() {
    let folder = Folder::new();
    for path in in_each_format(&folder) {
        let files = || Files::new(&path).require("url").select(["id"]).distinct("key");
        assert!(read(files().limit(0)).await.unwrap().is_empty());
        let first = last_position(files().limit(10), None).await;
        assert!(resume(files().limit(10), &first).await.unwrap().is_empty());
        assert_eq!(resume(files().limit(1030), &first).await.unwrap(), rows(10..1030));
        assert_eq!(resume(files(), &first).await.unwrap(), rows(10..1100));
        assert_refused(resume(files().limit(9), &first).await, &["10 rows", "raise the limit"]);
    }
}

#[tokio::test]
async fn rows_that_are_left_out_are_no_bad_records() {
    let folder = Folder::new();
    let target = Arc::new(Schema::new(vec![Field::new("id", DataType::Int64, true)]));
    let files = || folder.list("a.csv", "id,url\n0,u0\nx,skip\n1,u1\n2,too,many\n");
    let chosen = || files().fit_to(target.clone()).filter(filter("url <> 'skip'"));
    assert_eq!(read(chosen().limit(2)).await.unwrap(), rows(0..2));
    assert_refused(read(chosen()).await, &["line 5"]);
    assert_refused(read(files().fit_to(target.clone()).limit(2)).await, &["line 3"]);
    assert_eq!(
        read(files().fit_to(target).select(["url"]).limit(2)).await.unwrap(),
        ["u0", "skip"]
    );
}

#[tokio::test]
async fn parquet_reads_only_the_columns_that_it_needs() {
    let folder = Folder::new();
    let mut bytes = parquet(100, 100);
    // The first column's first page starts after the four magic bytes.
    bytes[4..40].fill(0xff);
    let files = || Files::new(folder.path("a.parquet")).require("url");
    folder.write("a.parquet", &bytes);
    assert!(read(files()).await.is_err());
    let position = last_position(files().select(["url"]).limit(99), None).await;
    bytes[4..40].fill(0xfe);
    folder.write("a.parquet", &bytes);
    assert_eq!(resume(files().select(["url"]), &position).await.unwrap(), ["u99"]);
}

#[tokio::test]
async fn columns_that_are_not_selected_may_differ_between_lists() {
    let folder = Folder::new();
    for n in 0..40 {
        folder.write(&format!("lang={}/{n:02}.csv", n % 2), format!("url,c{n},id\nu{n},x,{n}\n"));
    }
    folder.write("z.jsonl", "{\"id\":40,\"url\":\"u40\",\"new\":[1]}");
    let files = folder.all().select(["id", "url"]).filter(filter("lang = 1 OR lang IS NULL"));
    assert_eq!(read(files).await.unwrap(), rows((1..40).step_by(2).chain([40])));
}

#[tokio::test]
async fn a_column_that_the_lists_lack_is_refused_with_those_that_they_have() {
    let folder = Folder::new();
    let files = || folder.list("a.csv", "id,url,junk\n").select(["id"]);
    assert_refused(read(files().select(["di"])).await, &["Files::select", "\"di\"", "junk"]);
    assert_refused(read(files().distinct("key")).await, &["Files::distinct", "junk"]);
    assert_refused(read(files().filter(filter("id = en"))).await, &["single quotes"]);
    assert_refused(read(files().skip_existing("id")).await, &["Files::existing"]);
    let unstored = files().skip_existing("junk").existing(Numbers(0));
    assert_refused(read(unstored).await, &["add it to `Files::select`"]);
    assert!(read(folder.list("empty.csv", "\n").distinct("key")).await.unwrap().is_empty());
}

#[tokio::test]
async fn distinct_keeps_every_null_and_spills_to_disk() {
    let folder = Folder::new();
    let key = |n: usize| if n.is_multiple_of(100) { String::new() } else { (n % 9000).to_string() };
    folder.write(
        "a.csv",
        format!("id,url,key\n{}", lines(12_000, |n| format!("{n},u{n},{}\n", key(n)))),
    );
    let files = || folder.all().select(["id"]).distinct("key").memory(0);
    let wanted = rows((0..9000).chain((9000..12_000).step_by(100)));
    assert_eq!(read_through_kills(files).await, wanted);
}

#[tokio::test]
async fn distinct_remembers_earlier_runs_and_refuses_when_it_cannot() {
    let folder = Folder::new();
    let files = || folder.all().distinct("url");
    let first = folder.write("a.csv", csv(3));
    let position = last_position(files(), None).await;
    folder.write("a.csv", csv(4) + "9,u0\n");
    folder.write("b.csv", csv(6));
    assert_eq!(resume(files(), &position).await.unwrap(), rows(3..6));
    fs::remove_file(first).unwrap();
    assert_refused(resume(files(), &position).await, &["a.csv", "Files::skip_existing"]);
}

#[tokio::test]
async fn shards_share_the_distinct_values_and_the_limit() {
    let folder = Folder::new();
    for path in in_each_format(&folder) {
        let (mut distinct, mut limited) = (Vec::new(), HashSet::new());
        for shard in 0..3 {
            let files = || Files::new(&path).require("url").select(["id"]).shard(shard, 3);
            let share = read_through_kills(|| files().distinct("key")).await;
            assert!(share.len() > 300, "{} rows", share.len());
            distinct.extend(share);
            limited.extend(read(files().limit(100)).await.unwrap());
        }
        let mut wanted = rows(0..1100);
        wanted.sort();
        distinct.sort();
        assert_eq!((distinct, limited.len()), (wanted, 100), "{path:?}");
    }
}

#[tokio::test]
async fn a_job_refuses_another_choice_unless_it_has_taken_no_row() {
    let folder = Folder::new();
    folder.write("a.csv", csv(2000));
    let files = || folder.all();
    let plain = position_after_one_batch(files()).await;
    let others = [
        files().select(["id"]),
        files().filter(filter("id > 1")),
        files().distinct("id"),
        files().limit(5000),
    ];
    for other in others {
        assert_refused(resume(other, &plain).await, &["began without", "JobBuilder::name"]);
    }
    let filtered = position_after_one_batch(files().filter(filter("id < 1030"))).await;
    assert_refused(resume(files(), &filtered).await, &["with `Files::filter` \"id < 1030\""]);
    let respelled = files().filter(filter("ID<1030"));
    assert_eq!(resume(respelled, &filtered).await.unwrap(), rows(1024..1030));

    let nothing = last_position(files().filter(filter("id < 0")), None).await;
    assert_eq!(resume(files().filter(filter("id < 2")), &nothing).await.unwrap(), rows(0..2));
}

/// A destination whose version N holds the integers below N. This is its latest version.
#[derive(Debug)]
struct Numbers(i64);

#[async_trait::async_trait]
impl ExistingValues for Numbers {
    async fn read(&self, _: &str, version: Option<i64>) -> Result<(i64, ValueBatches), BoxError> {
        let version = version.unwrap_or(self.0);
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(0..version));
        Ok((version, futures::stream::iter([Ok(values)]).boxed()))
    }
}

#[tokio::test]
async fn existing_values_are_those_of_the_start_until_the_input_has_ended() {
    let folder = Folder::new();
    folder.write("a.csv", csv(4000) + "007,padded\n");
    let files = |latest| folder.all().skip_existing("id").existing(Numbers(latest)).memory(0);
    let killed = position_after_one_batch(files(2500)).await;
    assert_eq!(resume(files(3500), &killed).await.unwrap(), rows(3072..4000));

    let ended = last_position(files(3500), Some(&killed)).await;
    folder.write("b.csv", csv(4002));
    assert_eq!(resume(files(4000), &ended).await.unwrap(), rows(4000..4002));
}

#[tokio::test]
async fn a_cell_that_the_condition_cannot_read_is_a_bad_record() {
    let folder = Folder::new();
    let files = |condition| {
        let content = "id;url;n\n0;u0;0,9\n1;u1;0,125\n2;u2;N/A\n3;u3;1,234\n4;u4;1234,5\n";
        folder.list("a.csv", content).select(["id"]).filter(filter(condition))
    };
    assert_refused(read(files("n >= 0.5")).await, &["line 5", "`n` holds \"1,234\"", "0.5"]);
    let setting_aside = files("n >= 0.5").bad_records(folder.path("bad"));
    assert_eq!(read(setting_aside).await.unwrap(), rows([0, 4]));
    assert_eq!(fs::read_to_string(folder.path("bad")).unwrap().lines().count(), 1);
    assert_eq!(read(files("n < 0.5 OR id = 3")).await.unwrap(), rows([1, 3]));
}

#[tokio::test]
async fn the_limit_is_the_total_however_unevenly_the_rows_fall_to_shards() {
    let folder = Folder::new();
    let on_one_host = |n| format!("{n},http://a/{n}\n");
    folder.write("a.csv", format!("id,url\n{}", lines(7, on_one_host)));
    folder.write("b.parquet", parquet(60, 20));
    folder.write("c.csv", format!("id,url\n{}", lines(90, on_one_host)));
    type Split = fn(Files, usize) -> Files;
    let ways: [(Split, u64); 5] = [
        (|files, index| files.shard(index, 4), 157),
        (|files, index| files.shard(index, 4).filter(filter("id < 11 OR id = 50")), 31),
        (|files, index| files.shard(index, 4).distinct("id"), 90),
        (|files, index| files.shard_by_host(index, 4, "url"), 157),
        (|files, index| files.shard_by_host(index, 4, "url").distinct("id"), 90),
    ];
    for (way, (split, all)) in ways.into_iter().enumerate() {
        let (mut positions, mut total) = ([const { None }; 4], 0);
        for limit in [3, 15, all - 1, all + 9] {
            for (index, position) in positions.iter_mut().enumerate() {
                let files = split(folder.all(), index).limit(limit);
                let mut reading = Reading::open(files, position.as_ref()).await.unwrap();
                total += reading.rest().await.unwrap().len() as u64;
                *position = Some(reading.files.position());
            }
            assert_eq!(total, limit.min(all), "way {way}");
        }
    }
}
