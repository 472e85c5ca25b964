//! Answers that are not the file that their URL names.

use super::responses::encodings;
use super::*;

const PAGE: &[u8] = b"<!DOCTYPE html><html><svg/>Please sign in</html>";

/// Serves `body` at `path`, in chunks of seven bytes if it is short.
fn serving(path: &str, fields: &[&str], body: &[u8]) -> (Origin, String) {
    let (fields, body) = (fields.join("\r\n"), body.to_vec());
    let (origin, url) = scripted(move |x| {
        x.head(200, &[format!("Server: a\r\n{fields}").trim_end(), "Transfer-Encoding: chunked"])?;
        for part in body.chunks(if body.len() < 2000 { 7 } else { 5000 }) {
            x.send(&[format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat())?;
        }
        x.send(b"0\r\n\r\n")
    });
    (origin, url.replace("/x", path))
}

#[tokio::test]
async fn an_error_page_for_a_binary_file_is_a_fetch_failure() {
    let rig = Rig::new(quick());
    let long = [b"\n <meta charset=latin1>caf\xe9", &[b' '; 90_000][..]].concat();
    for (path, label, body) in [
        ("/a.jpg", "text/html", PAGE),
        ("/a.JPG:large?x=1", "image/jpeg", PAGE),
        ("/https%3A%2F%2Fa.test%2Fa.png", "", &long),
        ("/a.pdf", "", b"\xef\xbb\xbf<?xml version='1.0'?><Error/>"),
        ("/a.mp4", "", b"{ \"error\": \"expired\" }"),
        ("/a.tar.gz", "text/html; charset=utf-8", b"Access denied"),
        ("/a.mp3", "audio/mpeg", b""),
        ("/a.webp", "text/plain", b"Rate limit exceeded"),
    ] {
        let (_origin, url) = serving(path, &[&format!("Content-Type: {label}")], body);
        assert_null(rig.get(&url).await, Reason::NotMedia);
        assert_null(rig.direct(&url).await.0, Reason::NotMedia);
    }
    let (_origin, url) = scripted(|x| match x.path.as_str() {
        "/x.jpg" => x.reply(302, b"", &["Location: /login"]),
        _ => x.head(200, &[]).and(x.send(PAGE)).and(hang_up()),
    });
    assert_null(rig.get(&format!("{url}.jpg")).await, Reason::NotMedia);
    rig.assert_clean();
}

#[tokio::test]
async fn media_under_any_label_and_pages_under_a_pages_url_pass() {
    let rig = Rig::new(quick());
    for (path, label, body) in [
        ("/a.jpg", "text/html", &b"\xff\xd8\xff\xe0\0\x10JFIF"[..]),
        ("/a.mp4", "application/json", &[b"<a>", &Origin::body("a", 5000)[..]].concat()),
        ("/a.pdf", "text/html", b"<br>Warning: a script's noise\n%PDF-1.4\n%%EOF"),
        ("/badge.png", "", b"<?xml version='1.0'?><svg/>"),
        ("/a.jpg", "", b"body-of /a.jpg"),
        ("/a.svg", "", b"<!-- a long licence -->"),
        ("/a.html", "text/html", PAGE),
        ("/a.jpg/view?file=b.jpg", "text/html", PAGE),
        ("/wiki/Example.png", "text/html", PAGE),
        ("/w/%D0%A4%D0%B0%D0%B9%D0%BB%3AX.jpg", "text/html", PAGE),
        ("/sitemap.xml.gz", "", b"<?xml version='1.0'?><urlset/>"),
        ("/a", "", b""),
    ] {
        let (_origin, url) = serving(path, &[&format!("Content-Type: {label}")], body);
        assert_body(rig.get(&url).await, body);
    }
    let (_origin, url) = serving("/a.jpg", &[], PAGE);
    assert_body(rig.part(&url, 0, Some(15)).await, &PAGE[..15]);
    let digest = hex::encode(<md5::Md5 as md5::Digest>::digest(PAGE));
    assert_body(read_back(rig.admit(&url).await.expect_digest(&digest)).await, PAGE);
}

#[tokio::test]
async fn a_compressed_file_that_is_labelled_as_encoded_is_stored_as_the_file() {
    let (rig, plain) = (Rig::new(quick()), Origin::body("a", 30_000));
    let packed = async |bytes: &[u8], nth: usize| encodings(bytes).await.remove(nth);
    for (path, nth) in [("/a.tar.gz", 0), ("/a.tar.zst", 6)] {
        let (coding, file) = packed(&plain, nth).await;
        assert_body(rig.get(&serving(path, &[&coding], &file).1).await, &file);
        let twice = packed(&file, nth).await.1;
        assert_body(rig.get(&serving(path, &[&coding], &twice).1).await, &file);
        assert_body(rig.get(&serving("/a.tar", &[&coding], &file).1).await, &plain);
    }
    let (coding, file) = packed(&plain, 0).await;
    for field in ["Content-Type: application/x-gzip", "Content-Disposition: a; filename=\"a.tgz\""]
    {
        assert_body(rig.get(&serving("/get", &[&coding, field], &file).1).await, &file);
    }
    let login = serving("/a.tgz", &[&coding, "Content-Type: text/html"], &packed(PAGE, 0).await.1);
    assert_null(rig.get(&login.1).await, Reason::NotMedia);

    let served = file.clone();
    let (_origin, url) = scripted(move |x| {
        let end = if x.attempt == 1 { 9000 } else { served.len() };
        x.head(200, &[&coding]).and(x.send(&served[..end])).and(hang_up())
    });
    assert_body(rig.get(&format!("{url}.gz")).await, &file);
}
