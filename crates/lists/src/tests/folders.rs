use super::*;

#[tokio::test]
async fn folder_names_give_columns_however_the_files_are_named() {
    let folder = Folder::new();
    let paths = [
        folder.write("run=1/lists/lang=a%2Fb%20c/_n=007/part-0.parquet", parquet(1, 1)),
        folder.write("run=1/lists/lang=de/_n=__HIVE_DEFAULT_PARTITION__/part-0.csv", csv(1)),
        folder.write("run=1/lists/lang=en/_n=1/part-0.jsonl", r#"{"id":0,"url":"u0"}"#),
        folder.write("run=1/lists/lang=fr/_n=2/part-0.csv", "id,url,LANG\n0,u0,own\n"),
    ];
    let one_by_one = paths[1..].iter().fold(Files::new(&paths[0]), Files::and);
    let [all, matched] = ["run=1/lists", "run=1/lists/*/*/part*"].map(|it| folder.path(it));
    for files in [one_by_one, Files::new(all), Files::new(matched)] {
        let mut files = files.require("url");
        assert_eq!(names(&mut files), ["id", "url", "LANG", "_n"]);
        let rows = ["0|u0|a/b c|007", "0|u0|de|~", "0|u0|en|1", "0|u0|own|2"];
        assert_eq!(read(files).await.unwrap(), rows);
    }
    assert_eq!(read(folder.all()).await.unwrap()[2], "0|u0|en|1|1");
}

#[tokio::test]
async fn a_folder_column_of_a_late_file_is_kept() {
    let folder = Folder::new();
    for n in 0..SAMPLE_FILES {
        folder.write(&format!("{n:02}.csv"), csv(1));
    }
    folder.write("lang=en/a.csv", csv(1));
    assert_eq!(read(folder.all()).await.unwrap()[SAMPLE_FILES - 1..], ["0|u0|~", "0|u0|en"]);
}

#[tokio::test]
async fn the_same_content_in_another_partition_is_no_moved_file() {
    let folder = Folder::new();
    folder.write("day=1/a.csv", csv(1));
    let position = last_position(folder.all(), None).await;
    fs::rename(folder.path("day=1"), folder.path("day=2")).unwrap();
    assert_eq!(resume(folder.all(), &position).await.unwrap(), ["0|u0|2"]);
}

#[tokio::test]
async fn a_job_that_began_without_folder_columns_goes_on_without() {
    let folder = Folder::new();
    folder.write("lang=en/a.csv", csv(2500));
    let mut stored = postcard::to_allocvec(&position_after_one_batch(folder.all()).await).unwrap();
    let position = postcard::from_bytes(&stored).unwrap();
    assert_eq!(resume(folder.all(), &position).await.unwrap()[0], "1024|u1024|en");

    // The first byte is the version, from 0.
    stored[0] = 0;
    let position = postcard::from_bytes(&stored).unwrap();
    let mut reading = Reading::open(folder.all(), Some(&position)).await.unwrap();
    assert_eq!(reading.next().await.unwrap().unwrap(), expected(2048)[1024..]);
    let rest = resume(folder.all(), &reading.files.position()).await.unwrap();
    assert_eq!(rest, expected(2500)[2048..]);
}
