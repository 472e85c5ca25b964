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
