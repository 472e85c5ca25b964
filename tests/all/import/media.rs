//! `--expect`, and AVIF. `tests/media/make.sh` has made the files.

use std::path::Path;

use super::*;
use crate::support::files_in;

const FILES: &str = "in --format files --null-on-fetch-failure --max-failure-ratio 1";

/// Copies the files of a kind into the folder `in`, as `edit` leaves them.
fn copy(scratch: &Scratch, kind: &str, prefix: &str, edit: impl Fn(&[u8]) -> &[u8]) -> usize {
    let all = files_in(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/media").join(kind));
    for file in &all {
        let name = file.file_name().unwrap().display();
        scratch.write(&format!("in/{prefix}{name}"), edit(&fs::read(file).unwrap()));
    }
    all.len()
}

fn whole(kind: &str) -> Scratch {
    let scratch = Scratch::new();
    copy(&scratch, kind, "", |all| all);
    scratch
}

/// Silence in 8 bits, 1,000 times a second. Without a size, it is written as a pipe gets it.
fn wav(seconds: u32, has_size: bool) -> Vec<u8> {
    let size = |more| if has_size { seconds * 1000 + more } else { u32::MAX };
    let format = [16, 1 << 16 | 1, 1000, 1000, 8 << 16 | 1].map(u32::to_le_bytes).concat();
    let samples = vec![128; seconds as usize * 1000];
    [
        b"RIFF",
        &size(36).to_le_bytes()[..],
        b"WAVEfmt ",
        &format,
        b"data",
        &size(0).to_le_bytes(),
        &samples,
    ]
    .concat()
}

#[tokio::test]
async fn videos_are_described_alike_in_memory_and_in_a_spill_file() {
    let scratch = whole("video");
    let site = crate::defaults::site::Site::start();
    let url = |file: &std::path::PathBuf| {
        let name = file.file_name().unwrap().to_str().unwrap();
        site.serve(name, 200, fs::read(file).unwrap());
        format!("{name},{}\n", site.url(name))
    };
    scratch.write(
        "a.csv",
        "path,url\n".to_owned() + &files_in(scratch.path("in")).iter().map(url).collect::<String>(),
    );
    for input in [FILES, "a.csv --spill-threshold 100"] {
        ingest(&scratch, &format!("{input} --expect video")).await;
        assert_eq!(
            table(&scratch, "path blob_format blob_duration blob_codec blob_width blob_height")
                .await,
            [
                "av1.mp4|mp4|2.0|av1|48|32",
                "fragments.mp4|mp4|2.0|h264|48|32",
                "hevc.mp4|mp4|2.0|hevc|48|32",
                "index-first.mp4|mp4|2.0|h264|48|32",
                "index-last.mp4|mp4|2.0|h264|48|32",
                "live.webm|webm|2.0|vp8|48|32",
                "mjpeg.mov|mov|2.0|mjpeg|48|32",
                "turned.mp4|mp4|2.0|h264|32|48",
                "vp9.webm|webm|2.0|vp9|48|32",
            ]
        );
        for row in scratch.rows().await {
            assert_eq!(
                row["blob"],
                Cell::Bytes(fs::read(scratch.path("in").join(row["path"].text())).unwrap())
            );
        }
        drop_table(&scratch);
    }
}

#[tokio::test]
async fn recordings_and_documents_are_described() {
    let scratch = whole("audio");
    scratch.write("in/plain.wav", wav(2, true));
    scratch.write("in/piped.wav", wav(2, false));
    ingest(&scratch, &format!("{FILES} --expect audio --min-duration 1.9 --max-duration 2.2"))
        .await;
    assert_eq!(
        table(&scratch, "path blob_format blob_codec blob_sample_rate blob_channels").await,
        [
            "piped.wav|wav|pcm_u8|1000|1",
            "plain.wav|wav|pcm_u8|1000|1",
            "steps.flac|flac|flac|8000|1",
            "tone.m4a|mp4|aac|8000|1",
            "tone.mp3|mp3|mp3|8000|1",
            "tone.ogg|ogg|vorbis|8000|1",
            "tone.opus|ogg|opus|48000|1",
        ]
    );
    let scratch = whole("pdf");
    summary(&scratch, "download in --format files --expect pdf --output out").await;
    assert_eq!(
        folder(&scratch, "out", "path blob_pages").await,
        ["linear.pdf|3", "locked.pdf|-", "plain.pdf|3"]
    );
}

#[tokio::test]
async fn what_is_cut_short_is_refused() {
    for kind in ["video", "audio", "pdf"] {
        let (scratch, mut count) = (Scratch::new(), 0);
        for percent in [10, 50, 85] {
            count += copy(&scratch, kind, &format!("{percent}-"), |all| {
                &all[..all.len() * percent / 100]
            });
        }
        if kind == "audio" {
            count += 1;
            scratch.write("in/cut.wav", &wav(2, true)[..1800]);
        }
        if kind == "video" {
            let fragments = include_bytes!("../../media/video/fragments.mp4");
            let last = fragments.windows(4).rposition(|it| it == b"moof").unwrap();
            scratch.write("in/85-fragments.mp4", &fragments[..last - 4]);
        }
        assert_eq!(ingest(&scratch, &format!("{FILES} --expect {kind}")).await, count as u64);
        let mut others = table(&scratch, "path blob_error").await;
        others.retain(|it| !it.ends_with("|bad_media"));
        assert_eq!(others, [""; 0]);
    }
}

#[tokio::test]
async fn another_kind_and_a_playlist_are_refused() {
    for (kind, others) in
        [("video", ["audio", "pdf"]), ("audio", ["video", "avif"]), ("pdf", ["video", "audio"])]
    {
        let scratch = Scratch::new();
        scratch.write("in/live.mp4", "#EXTM3U\n#EXTINF:2,\n0.ts\n");
        let count =
            1 + others.map(|other| copy(&scratch, other, "", |all| all)).iter().sum::<usize>();
        ingest(&scratch, &format!("{FILES} --expect {kind}")).await;
        assert_eq!(table(&scratch, "blob_error").await, vec!["wrong_kind"; count], "{kind}");
    }
}

#[tokio::test]
async fn durations_filter_with_no_null_policy_also_in_a_later_run() {
    let scratch = Scratch::new();
    for seconds in [1, 2] {
        scratch.write(&format!("in/{seconds}.wav"), wav(seconds, true));
    }
    ingest(&scratch, "in --format files --expect audio --min-duration 2s --max-duration 3s").await;
    scratch.write("in/4.wav", wav(4, true));
    ingest(&scratch, "in --format files").await;
    assert_eq!(
        table(&scratch, "path blob_duration blob_error").await,
        ["1.wav|-|duration", "2.wav|2.0|-", "4.wav|-|duration"]
    );
}

#[tokio::test]
async fn a_damaged_file_costs_only_its_row() {
    let mut random = fastrand::Rng::with_seed(28);
    for kind in ["video", "audio", "pdf"] {
        let scratch = Scratch::new();
        let count: usize = (0..30).map(|n| copy(&scratch, kind, &format!("{n}-"), |all| all)).sum();
        let mut files = files_in(scratch.path("in"));
        files.sort();
        for file in files {
            let mut bytes = fs::read(&file).unwrap();
            for at in [random.usize(..bytes.len()), random.usize(..200)] {
                bytes[at] = random.choice([0, 1, 0x7f, 0xff]).unwrap();
            }
            fs::write(file, bytes).unwrap();
        }
        assert_eq!(ingest(&scratch, &format!("{FILES} --expect {kind}")).await, count as u64);
    }
}

#[cfg(feature = "avif")]
#[tokio::test]
async fn avif_is_decoded_upright_in_each_variant() {
    let scratch = whole("avif");
    copy(&scratch, "avif", "cut-", |all| &all[..all.len() / 2]);
    ingest(&scratch, &format!("{FILES} --images")).await;
    let rows = table(&scratch, "path blob_width blob_height blob_error").await;
    let (cut, rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|it| it.starts_with("cut-"));
    assert!(cut.iter().all(|it| it.ends_with("|bad_image")), "{cut:?}");
    assert_eq!(
        rows,
        [
            "alpha.avif|32|16|-",
            "deep.avif|32|16|-",
            "moving.avif|32|16|-",
            "plain.avif|32|16|-",
            "turned.avif|16|32|-"
        ]
    );
}
