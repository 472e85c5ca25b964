use ::parquet::file::metadata::ParquetMetaDataReader;

use super::*;

async fn shares(folder: &Folder, count: usize) -> Vec<Vec<String>> {
    let mut shares = Vec::new();
    for index in 0..count {
        shares.push(read(folder.all().shard(index, count)).await.unwrap());
    }
    shares
}

fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

#[tokio::test]
async fn one_file_is_split_evenly_and_stays_so_when_others_appear() {
    for (name, content) in [
        ("m.csv", csv(3001).into_bytes()),
        ("m.parquet", parquet(3001, 3001)),
        ("m.parquet", parquet(3001, 1100)),
    ] {
        let folder = Folder::new();
        folder.write(name, content);
        let before = shares(&folder, 4).await;
        assert!(before.iter().all(|share| matches!(share.len(), 750 | 751)), "{name}");
        assert_eq!(sorted(before.concat()), sorted(expected(3001)));
        folder.write("a.csv", "id,url\n-,new\n");
        let mut after = shares(&folder, 4).await;
        after.iter_mut().for_each(|share| share.retain(|row| row != "-|new"));
        assert_eq!(before, after);
    }
}

#[tokio::test]
async fn files_of_one_row_do_not_pile_on_one_shard() {
    let folder = Folder::new();
    for n in 0..120 {
        folder.write(&format!("{n}.txt"), format!("u{n}"));
    }
    let shares = shares(&folder, 3).await;
    assert_eq!(sorted(shares.concat()), sorted(read(folder.all()).await.unwrap()));
    assert!(shares.iter().all(|share| share.len() >= 25));
}

#[tokio::test]
async fn a_shard_touches_only_its_own_row_groups() {
    let (folder, mut content) = (Folder::new(), parquet(4100, 100));
    let mut reading =
        Reading::open(folder.list("a.parquet", &content).shard(1, 4), None).await.unwrap();
    let mut own = reading.next().await.unwrap().unwrap();
    let position = reading.files.position();
    own.extend(reading.rest().await.unwrap());
    assert!(matches!(own.len(), 1000 | 1100));

    let footer =
        ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(content.clone()));
    for (group, first) in
        footer.unwrap().row_groups().iter().zip(expected(4100).iter().step_by(100))
    {
        for (start, length) in group.columns().iter().map(|chunk| chunk.byte_range()) {
            if !own.contains(first) {
                content[start as usize..][..length as usize].fill(0xff);
            }
        }
    }
    let files = || folder.list("a.parquet", &content).shard(1, 4);
    assert_eq!(read(files()).await.unwrap(), own);
    assert_eq!(resume(files(), &position).await.unwrap(), own[100..]);
}

#[tokio::test]
async fn another_shard_or_count_is_refused() {
    let folder = Folder::new();
    let position = position_after_one_batch(folder.list("a.csv", csv(9)).shard(1, 4)).await;
    assert_refused(resume(folder.all().shard(1, 5), &position).await, &["1/4", "1/5"]);
    assert_refused(resume(folder.all(), &position).await, &["`Files::shard` 1/4"]);
    assert_refused(read(folder.all().shard(4, 4)).await, &["counts from 0"]);
}

/// Row `n` is on host `n % 40`, which is spelled in several ways.
fn url_on_host(n: usize) -> String {
    let host = n % 40;
    match n / 40 % 4 {
        0 => format!("http://h{host}.test/{n}"),
        1 => format!("HTTPS://me@H{host}.TEST:443?{n}"),
        2 => format!("\u{200b} https://h{host}.test./{n} "),
        _ => format!("http://h{host}.test:80"),
    }
}

#[tokio::test]
async fn each_host_belongs_to_one_shard_in_every_file_and_format() {
    let urls = || Arc::new(StringArray::from_iter_values((0..2400).map(url_on_host)));
    let hosts = Arc::new(StringArray::from_iter_values((0..2400).map(|n| (n % 40).to_string())));
    let (flat, nested) = (Folder::new(), Folder::new());
    flat.write(
        "a.csv",
        format!("host,url\n{}", lines(2400, |n| format!("{},{}\n", n % 40, url_on_host(n)))),
    );
    flat.write("b.parquet", parquet_of(vec![("host", hosts), ("URL", urls())], 500));
    let record = |n| {
        format!(r#"{{"host":"{}","url":[null,"{}","http://{n}.test"]}}"#, n % 40, url_on_host(n))
    };
    nested.write("c.jsonl", lines(2400, |n| record(n) + "\n"));
    let mut owners = std::collections::BTreeMap::new();
    for (folder, rows) in [(flat, 4800), (nested, 2400)] {
        let mut all = Vec::new();
        for index in 0..4 {
            let share = read(folder.all().shard_by_host(index, 4, "url")).await.unwrap();
            assert!(share.len() >= rows / 10, "{}", share.len());
            for host in share.iter().map(|row| row.split('|').next().unwrap().to_owned()) {
                assert_eq!(*owners.entry(host).or_insert(index), index);
            }
            all.extend(share);
        }
        assert_eq!(sorted(all), sorted(read(folder.all()).await.unwrap()));
    }
    assert_eq!(owners.len(), 40);
}

#[tokio::test]
async fn by_host_rows_without_one_and_bad_records_are_each_taken_once() {
    let folder = Folder::new();
    let list = folder.write("a.csv", csv(300) + "300,\n1,2,3\n4,5,6\n7,8,9\n");
    let mut all = Vec::new();
    for index in 0..3 {
        let bad = folder.path(&format!("{index}.bad"));
        let share =
            read(Files::new(&list).shard_by_host(index, 3, "url").bad_records(&bad)).await.unwrap();
        assert!(share.len() > 70);
        assert_eq!(fs::read_to_string(bad).unwrap().lines().count(), 1);
        all.extend(share);
    }
    assert_eq!(sorted(all), sorted([expected(300), vec!["300|~".into()]].concat()));
}

#[tokio::test]
async fn a_shard_by_host_resumes_only_as_itself() {
    let folder = Folder::new();
    folder.write("a.csv", csv(3000));
    let files = || folder.all().shard_by_host(1, 4, "url");
    let mut reading = Reading::open(files(), None).await.unwrap();
    reading.next().await.unwrap();
    let (position, rest) = (reading.files.position(), reading.rest().await.unwrap());
    assert!(!rest.is_empty());
    assert_eq!(resume(files(), &position).await.unwrap(), rest);
    for other in [folder.all(), folder.all().shard(1, 4), files().shard_by_host(1, 4, "id")] {
        assert_refused(resume(other, &position).await, &["1/4 by the host in \"url\""]);
    }
    assert_refused(read(folder.all().shard_by_host(4, 4, "url")).await, &["counts from 0"]);
    let numbers = Folder::new();
    let files = numbers.list("a.parquet", parquet(9, 9)).shard_by_host(0, 2, "id");
    assert_refused(read(files).await, &["needs URLs as text"]);
}
