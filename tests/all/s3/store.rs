//! A folder on an S3 server, a server that can be killed, and a relay that meddles with requests.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::support::{PATIENCE, Scratch};

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run under .ci/with-s3"))
}

/// Reaches the server with `curl`, which shares no code with what is tested.
pub struct Folder {
    pub endpoint: String,
    bucket: String,
    prefix: String,
}

impl Folder {
    pub fn new() -> Self {
        Self::at(variable("AWS_ENDPOINT_URL"))
    }

    pub fn at(endpoint: String) -> Self {
        let bucket = variable("BLOBFLOW_TEST_S3").trim_start_matches("s3://").to_owned();
        Self { endpoint, bucket, prefix: format!("{:x}/", fastrand::u64(..)) }
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{}{key}", self.bucket, self.prefix)
    }

    fn address(&self, key: &str) -> String {
        format!(
            "{}/{}/{}",
            self.endpoint,
            self.bucket,
            escape(&format!("{}{key}", self.prefix), "/")
        )
    }

    fn curl(&self, requests: &str) -> String {
        let user =
            format!("{}:{}", variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"));
        let mut list = tempfile::NamedTempFile::new().unwrap();
        list.write_all(requests.as_bytes()).unwrap();
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail-with-body", "--fail-early", "--create-dirs", "--user", &user]);
        curl.args([
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]);
        let output = curl.arg("--config").arg(list.path()).output().unwrap();
        let [reply, errors] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success(), "{reply}{errors}");
        reply.into_owned()
    }

    pub fn put(&self, key: &str, file: &Path) {
        self.curl(&format!("url = {}\nupload-file = {file:?}\n", self.address(key)));
    }

    fn keys_in(&self, query: &str) -> Vec<String> {
        let reply = self.curl(&format!("url = {}/{}?{query}\n", self.endpoint, self.bucket));
        let keys = reply.split("<Key>").skip(1).filter_map(|it| it.split_once("</Key>"));
        keys.filter_map(|(key, _)| key.strip_prefix(&self.prefix)).map(String::from).collect()
    }

    /// The keys that hold `part`.
    pub fn keys(&self, part: &str) -> Vec<String> {
        let mut keys = Vec::<String>::new();
        loop {
            let after = format!("{}{}", self.prefix, keys.last().map_or("", String::as_str));
            let (prefix, after) = (escape(&self.prefix, ""), escape(&after, ""));
            match self.keys_in(&format!("list-type=2&prefix={prefix}&start-after={after}")) {
                page if page.is_empty() => break,
                page => keys.extend(page),
            }
        }
        keys.retain(|key| key.contains(part));
        keys
    }

    /// The keys of multipart uploads that are neither complete nor aborted.
    pub fn open_uploads(&self) -> Vec<String> {
        self.keys_in("uploads=")
    }

    /// Copies the warehouse into the scratch folder, for its readers.
    pub fn download(&self, scratch: &Scratch) {
        let _ = std::fs::remove_dir_all(scratch.path("warehouse"));
        self.copy("warehouse/", scratch);
    }

    /// Copies the objects whose keys hold `part` into the scratch folder.
    pub fn copy(&self, part: &str, scratch: &Scratch) {
        let request = |key: &String| {
            format!("url = {}\noutput = {:?}\n", self.address(key), scratch.path(key))
        };
        let requests: String = self.keys(part).iter().map(request).collect();
        if !requests.is_empty() {
            self.curl(&requests);
        }
    }

    /// `blobflow ARGUMENTS` for the table `t` in this folder's `warehouse`.
    pub fn command(&self, scratch: &Scratch, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
        command.args(arguments).args(["--warehouse", &self.url("warehouse"), "--table", "t"]);
        std::fs::create_dir_all(scratch.path("spill")).unwrap();
        command.current_dir(scratch.path("")).env("TMPDIR", scratch.path("spill"));
        command.env("AWS_ENDPOINT_URL", &self.endpoint).env("NO_PROXY", "*");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// An endpoint in front of the server. `meddle` sees each request's head, and may block.
    pub fn relay(&self, meddle: impl Fn(&str) -> Relay + Send + Sync + 'static) -> String {
        let (listener, meddle) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(meddle));
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let server = self.endpoint.trim_start_matches("http://").to_owned();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, meddle) = (server.clone(), meddle.clone());
                std::thread::spawn(move || relay(client, &server, &*meddle));
            }
        });
        endpoint
    }
}

fn escape(text: &str, kept: &str) -> String {
    let byte = |it: u8| match it.is_ascii_alphanumeric()
        || b"-_.".contains(&it)
        || kept.contains(it as char)
    {
        true => (it as char).to_string(),
        false => format!("%{it:02X}"),
    };
    text.bytes().map(byte).collect()
}

pub enum Relay {
    Pass,
    /// Answers with this status, and never asks the server.
    Answer(u16),
    /// The server does the work, and only this many bytes of its response arrive.
    Cut(u64),
}

fn relay(mut client: TcpStream, server: &str, meddle: &dyn Fn(&str) -> Relay) -> io::Result<()> {
    let (mut request, mut head) = (BufReader::new(&client), String::new());
    while request.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    request.read_exact(&mut body)?;
    let most = match meddle(&head) {
        Relay::Pass => u64::MAX,
        Relay::Cut(bytes) => bytes,
        Relay::Answer(status) => {
            return write!(
                client,
                "HTTP/1.1 {status} -\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            );
        }
    };
    let (mut server, mut response) = (TcpStream::connect(server)?, Vec::new());
    server.write_all(format!("{}\r\nconnection: close\r\n\r\n", head.trim_end()).as_bytes())?;
    server.write_all(&body)?;
    server.read_to_end(&mut response)?;
    io::copy(&mut response.as_slice().take(most), &mut client).map(drop)
}

/// A server of a test's own, which takes its settings from the environment.
pub struct Server {
    home: tempfile::TempDir,
    address: String,
    process: Option<Child>,
}

impl Server {
    pub fn start() -> (Self, Folder) {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let folder = Folder::at(format!("http://{address}"));
        let mut server = Self { home: tempfile::tempdir().unwrap(), address, process: None };
        std::fs::create_dir_all(server.home.path().join("data").join(&folder.bucket)).unwrap();
        server.revive();
        (server, folder)
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn revive(&mut self) {
        let mut minio = Command::new(variable("BLOBFLOW_TEST_MINIO"));
        minio.args([
            "server",
            "--quiet",
            "--address",
            &self.address,
            "--certs-dir",
            "certs",
            "data",
        ]);
        minio.current_dir(self.home.path()).stdout(Stdio::null()).stderr(Stdio::null());
        self.process = Some(minio.spawn().unwrap());
        let (started, health) =
            (Instant::now(), format!("http://{}/minio/health/cluster", self.address));
        while !Command::new("curl").args(["-sf", &health]).output().unwrap().status.success() {
            assert!(started.elapsed() < PATIENCE, "the server did not start");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
