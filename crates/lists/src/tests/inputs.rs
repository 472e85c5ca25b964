use std::time::Duration;

use arrow_array::{Float64Array, Int64Array};

use super::*;

const INTERVAL: Duration = Duration::from_millis(20);

#[tokio::test]
async fn folders_and_globs_give_each_list_once_in_order() {
    let folder = Folder::new();
    for name in ["b.txt", "a[1].txt", "sub/c.TXT", ".d.txt", "_tmp/e.txt", "f.txt.part", "_SUCCESS"]
    {
        folder.write(name, name);
    }
    folder.write("README", "README");
    std::os::unix::fs::symlink(folder.path(""), folder.path("sub/loop")).unwrap();
    assert_eq!(read(folder.all()).await.unwrap(), ["a[1].txt", "b.txt", "sub/c.TXT"]);
    assert_eq!(read(folder.all().format(Format::Txt)).await.unwrap()[0], "README");
    let files = Files::new(folder.path("sub/../b.txt")).and(folder.path("*.txt"));
    assert_eq!(read(files).await.unwrap(), ["b.txt", "a[1].txt"]);
    assert_eq!(read(Files::new(folder.path("a[1].txt"))).await.unwrap(), ["a[1].txt"]);
    for absent in ["*.csv", "typo.txt"] {
        assert_refused(read(folder.all().and(folder.path(absent))).await, &["no list", absent]);
    }
}

#[tokio::test]
async fn later_files_are_matched_by_name() {
    let folder = Folder::new();
    folder.write("a.csv", "id,url\n007,a\n");
    folder.write("b.csv", "url;size;ID\nb;9;2\n");
    folder.write("c.jsonl", r#"{"url":"c"}"#);
    folder.write("d.parquet", parquet(1, 1));
    assert_eq!(read(folder.all()).await.unwrap(), ["007|a|~", "2|b|9", "~|c|~", "0|u0|~"]);
}

#[tokio::test]
async fn a_late_file_loses_no_column_and_no_value() {
    let folder = Folder::new();
    for n in 0..SAMPLE_FILES {
        folder.write(&format!("{n:02}.parquet"), parquet(1, 1));
    }
    let with_id = |id: ArrayRef| {
        let url = Arc::new(StringArray::from(vec!["u"]));
        folder.write("z.parquet", parquet_of(vec![("id", id), ("url", url)], 1));
    };
    with_id(Arc::new(Int64Array::from(vec![5])));
    assert_eq!(read(folder.all()).await.unwrap()[SAMPLE_FILES], "5|u");
    with_id(Arc::new(Float64Array::from(vec![1.5])));
    assert_refused(read(folder.all()).await, &["z.parquet", "\"id\"", "Int32"]);
    folder.write("y.csv", "url,extra\nu,1\n");
    assert_refused(read(folder.all()).await, &["y.csv", "extra", "first input"]);
}

#[tokio::test]
async fn counters_reach_the_total_also_after_a_resume() {
    let folder = Folder::new();
    let contents = [csv(3000).into_bytes(), gzip(&csv(3000)), parquet(3000, 1000)];
    let total = contents.iter().map(Vec::len).sum::<usize>() as u64;
    for (name, content) in ["a.csv", "b.csv.gz", "c.parquet"].iter().zip(contents) {
        folder.write(name, content);
    }
    let position = position_after_one_batch(folder.all()).await;
    let mut reading = Reading::open(folder.all(), Some(&position)).await.unwrap();
    let context = reading.context.clone();
    let counts = || ["bytes_total", "bytes_read", "rows"].map(|name| context.counter(name).get());
    reading.next().await.unwrap();
    assert_eq!(counts(), [total, csv(2048).len() as u64 - 1, 1024]);
    reading.rest().await.unwrap();
    assert_eq!(counts(), [total, total, 9000 - 1024]);
}

/// A named pipe, which is read as standard input is, and its writing end.
fn pipe(folder: &Folder) -> (PathBuf, std::thread::JoinHandle<fs::File>) {
    let path = folder.path("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let to_open = path.clone();
    let writer = std::thread::spawn(move || {
        let mut writer = fs::File::create(to_open).unwrap();
        writer.write_all(csv(2).as_bytes()).unwrap();
        writer
    });
    (path, writer)
}

#[tokio::test]
async fn a_pipe_flows_as_it_is_written_and_cannot_resume() {
    let folder = Folder::new();
    let (path, writer) = pipe(&folder);
    let mut files = Files::new(&path);
    assert!(!files.can_resume() && !Files::new("-").can_resume() && folder.all().can_resume());
    assert_eq!(names(&mut files), ["id", "url"]);
    let mut reading = Reading::open(files, None).await.unwrap();
    assert_eq!(reading.next().await.unwrap(), Some(expected(2)));
    writer.join().unwrap().write_all(b"2,u2").unwrap();
    assert_eq!(reading.rest().await.unwrap(), ["2|u2"]);
    assert_refused(resume(Files::new(&path), &reading.files.position()).await, &["cannot resume"]);
}

#[tokio::test]
async fn cancelling_ends_a_wait_on_a_silent_pipe() {
    let folder = Folder::new();
    let (path, _writer) = pipe(&folder);
    let mut reading = Reading::open(Files::new(path), None).await.unwrap();
    reading.next().await.unwrap();
    assert!(futures::poll!(reading.files.next()).is_pending());
    reading.context.token().cancel();
    assert!(matches!(reading.files.next().await, Err(TaskError::Cancelled)));
}

#[tokio::test]
async fn following_takes_files_as_they_appear_and_survives_a_restart() {
    let folder = Folder::new();
    let mut reading = Reading::open(folder.all().follow(INTERVAL), None).await.unwrap();
    assert!(tokio::time::timeout(3 * INTERVAL, reading.next()).await.is_err());
    let publish = |name: &str, content: &str| {
        fs::rename(folder.write("next.csv.tmp", content), folder.path(name)).unwrap();
    };
    publish("m.csv", "id,url\n1,m\n");
    assert_eq!(reading.next().await.unwrap().unwrap(), ["1|m"]);
    publish("a.csv", "id,url\n2,a\n");
    assert_eq!(reading.next().await.unwrap().unwrap(), ["2|a"]);
    fs::rename(folder.path("m.csv"), folder.path("moved.csv")).unwrap();
    publish("n.csv", "id,url\n4,n\n");
    assert_eq!(reading.next().await.unwrap().unwrap(), ["4|n"]);
    // The same list, published again at another time, is new.
    fs::remove_file(folder.path("a.csv")).unwrap();
    let again = folder.write("again.tmp", "id,url\n2,a\n");
    fs::File::open(&again).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::rename(again, folder.path("b.csv")).unwrap();
    assert_eq!(reading.next().await.unwrap().unwrap(), ["2|a"]);
    let position = reading.files.position();
    publish("z.csv", "id,url\n3,z\n");
    let mut reading = Reading::open(folder.all().follow(INTERVAL), Some(&position)).await.unwrap();
    assert_eq!(reading.next().await.unwrap().unwrap(), ["3|z"]);
}

#[tokio::test]
async fn following_leaves_a_file_alone_until_it_has_rested() {
    let folder = Folder::new();
    let files =
        folder.list("a.txt", "half a li").columns(["url"]).follow(Duration::from_secs(3600));
    let mut reading = Reading::open(files, None).await.unwrap();
    assert!(tokio::time::timeout(5 * INTERVAL, reading.next()).await.is_err());
}

#[tokio::test]
async fn a_folder_loses_no_list_for_its_name() {
    let folder = Folder::new();
    folder.write("000000_0", parquet(1, 1));
    folder.write("a.csv.bz2", bzip2("id,url\n1,u1\n"));
    folder.write("part-00000", "id,url\n2,u2\n");
    folder.write("part-00001.gz", gzip(r#"{"id":3,"url":"u3"}"#));
    folder.write("README", "These lists have a url column.\nhttp://a/about\n");
    folder.write("SOURCE", "http://a/about is where these came from\n");
    folder.write("TERMS", "http://a/terms\n\nPlease read them.\n");
    folder.write("a.csv.bak", csv(9));
    folder.write("a.csv.1", csv(9));
    folder.write("a.csv.2.gz", gzip("id,url\n0,u0\n"));
    let zip =
        |member: &str| [b"PK\x03\x04", &[0; 22][..], &[5, 0, 0, 0], member.as_bytes()].concat();
    folder.write("photos.zip", zip("a.jpg"));
    assert_eq!(read(folder.all()).await.unwrap(), expected(4));
    let xz = b"\xfd7zXZ\0".to_vec();
    for (name, content) in [("b.csv.xz", xz.clone()), ("b.xz", xz), ("b.zip", zip("b.csv"))] {
        let path = folder.write(name, content);
        assert_refused(read(folder.all()).await, &[name, "save it as text"]);
        fs::remove_file(path).unwrap();
    }
    let bare = Folder::new();
    bare.write("part-00000", "http://a/1\n");
    bare.write("urls.001", "http://a/2\nhttp://a/a b c\nhttp://a/3");
    assert_eq!(read(bare.all()).await.unwrap().len(), 4);
}

#[tokio::test]
async fn following_takes_an_unended_line_only_once_its_writer_has_gone() {
    let folder = Folder::new();
    let mut writer = fs::File::create(folder.path("a.csv")).unwrap();
    writer.write_all(b"id,url\n1,/img/12").unwrap();
    folder.write("b.csv", "id,url\n2,whole");
    let mut reading = Reading::open(folder.all().follow(INTERVAL), None).await.unwrap();
    assert_eq!(reading.next().await.unwrap().unwrap(), ["2|whole"]);
    writer.write_all(b"34\n").unwrap();
    assert_eq!(reading.next().await.unwrap().unwrap(), ["1|/img/1234"]);
}
