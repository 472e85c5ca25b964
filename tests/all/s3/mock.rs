//! A small S3 server in memory, whose answers a test can override. It checks no signature.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::support::{Scratch, finish};

/// The head of a request, and the form if it is for STS.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    /// As sent: a proxy gets a whole URL.
    pub target: String,
    /// `BUCKET/KEY`
    pub path: String,
    pub parameters: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    fn scope(&self, index: usize) -> &str {
        let scope = self.header("authorization").split_once("Credential=");
        scope.and_then(|(_, scope)| scope.split('/').nth(index)).unwrap_or_default()
    }

    /// The ID of the key that signed it.
    pub fn key(&self) -> &str {
        self.scope(0)
    }

    pub fn region(&self) -> &str {
        self.scope(2)
    }

    pub fn is_for_sts(&self) -> bool {
        self.method == "POST" && self.path.is_empty()
    }

    pub fn completes_upload(&self) -> bool {
        self.method == "POST" && self.parameters.contains_key("uploadId")
    }
}

#[derive(Clone)]
pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into() }
    }

    pub fn error(status: u16, code: &str, message: &str) -> Self {
        Self::new(status, format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>"))
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

#[derive(Clone)]
pub enum Act {
    Serve,
    /// Answers without doing the work.
    Answer(Response),
    /// Does the work, and answers otherwise.
    ServeBut(Response),
    /// Reads the request's body at 300 kB a second.
    Sip,
    /// Sends the answer's body at 10 bytes a second.
    Drip,
    /// Reads no more, and never answers.
    Freeze,
}

/// Is true the first time only.
#[derive(Default)]
pub struct Once(AtomicBool);

impl Once {
    pub fn now(&self) -> bool {
        !self.0.swap(true, Ordering::SeqCst)
    }
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Vec<u8>>,
    uploads: BTreeMap<String, BTreeMap<u32, Vec<u8>>>,
    requests: Vec<Request>,
    frozen: Vec<TcpStream>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(script: impl Fn(&Request) -> Act + Send + Sync + 'static) -> Self {
        let (listener, script) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(script));
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::downgrade(&state);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (Some(state), script) = (shared.upgrade(), script.clone()) else { break };
                std::thread::spawn(move || exchange(client, &state, &*script));
            }
        });
        Self { endpoint, state }
    }

    pub fn put(&self, path: &str, bytes: &[u8]) {
        self.state.lock().unwrap().objects.insert(path.into(), bytes.into());
    }

    pub fn clear(&self) {
        *self.state.lock().unwrap() = State::default();
    }

    /// Shows the objects to `edit`, and forgets the requests so far.
    pub fn objects<T>(&self, edit: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        state.requests.clear();
        edit(&mut state.objects)
    }

    pub fn requests(&self, wanted: impl Fn(&Request) -> bool) -> Vec<Request> {
        self.state.lock().unwrap().requests.iter().filter(|it| wanted(it)).cloned().collect()
    }

    /// Copies the warehouse into the scratch folder, for its readers.
    pub fn download(&self, scratch: &Scratch) {
        for (path, bytes) in &self.state.lock().unwrap().objects {
            path.strip_prefix("lake/").map(|key| scratch.write(key, bytes));
        }
    }

    /// Ingests `urls.csv` into a table in the bucket `lake`.
    pub fn ingest(&self, scratch: &Scratch, options: &[&str]) -> Command {
        self.command(scratch, "s3://lake/warehouse", options)
    }

    /// Fetches these objects, each a `BUCKET/KEY`, into a local table, with both NULL policies.
    pub fn fetch(&self, scratch: &Scratch, paths: &[&str], options: &[&str]) -> Command {
        let rows = paths.iter().enumerate().map(|(id, path)| format!("{id},s3://{path}\n"));
        scratch.write("urls.csv", format!("id,url\n{}", rows.collect::<String>()));
        let mut command = self.command(scratch, "warehouse", options);
        for path in paths {
            command.args(["--allow-bucket", path.split('/').next().unwrap()]);
        }
        command.args(["--null-on-missing", "--null-on-fetch-failure"]);
        command
    }

    /// Its environment names no server but this one, and its home is the scratch folder.
    fn command(&self, scratch: &Scratch, warehouse: &str, options: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
        command.args(["ingest", "urls.csv", "--warehouse", warehouse, "--table", "t"]);
        command.args(options.iter().flat_map(|option| ["--storage-option", option]));
        std::fs::create_dir_all(scratch.path("spill")).unwrap();
        command.env_clear().current_dir(scratch.path(""));
        command.env("HOME", scratch.path("")).env("TMPDIR", scratch.path("spill"));
        command.envs([
            ("PATH", "/usr/bin:/bin"),
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ENDPOINT_URL_STS", &self.endpoint),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ACCESS_KEY_ID", "environment"),
            ("AWS_SECRET_ACCESS_KEY", "hunter2"),
            // A request that strayed to another host would end here too.
            ("ALL_PROXY", &self.endpoint),
            ("NO_PROXY", "127.0.0.1"),
        ]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

/// Expects this exit code, and gives standard error, which must hold no secret.
pub async fn log_of(command: &mut Command, code: i32) -> String {
    let (_, log) = finish(command.spawn().unwrap(), code).await;
    assert!(!log.contains("hunter2"), "{log}");
    log
}

fn parameters(text: &str) -> BTreeMap<String, String> {
    let url = url::Url::parse(&format!("http://127.0.0.1/?{text}")).unwrap();
    url.query_pairs().into_owned().collect()
}

fn read_head(from: &mut impl BufRead) -> Option<Request> {
    let mut lines = from.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else { return None };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let path = path.trim_start_matches("http://").split_once('/').unwrap_or_default().1;
    let header = |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
    Some(Request {
        method: method.into(),
        target: target.into(),
        path: path.replace("%3D", "="),
        parameters: parameters(query),
        headers: lines.filter_map(header).collect(),
    })
}

fn exchange(
    client: TcpStream,
    state: &Mutex<State>,
    script: &dyn Fn(&Request) -> Act,
) -> io::Result<()> {
    let mut from = BufReader::new(&client);
    let Some(mut request) = read_head(&mut from) else { return Ok(()) };
    let mut body = vec![0; request.header("content-length").parse().unwrap_or(0)];
    if request.is_for_sts() {
        from.read_exact(&mut body)?;
        request.parameters = parameters(&String::from_utf8_lossy(&std::mem::take(&mut body)));
    }
    state.lock().unwrap().requests.push(request.clone());
    let act = script(&request);
    if matches!(act, Act::Freeze) {
        state.lock().unwrap().frozen.push(client);
        return Ok(());
    }
    let (sips, drips) = (matches!(act, Act::Sip), matches!(act, Act::Drip));
    let pause_if = |slow| std::thread::sleep(Duration::from_millis(if slow { 100 } else { 0 }));
    for piece in body.chunks_mut(30_000) {
        from.read_exact(piece)?;
        pause_if(sips);
    }
    let serve = || state.lock().unwrap().serve(&request, body);
    let Response { status, headers, body } = match act {
        Act::Answer(response) => response,
        Act::ServeBut(response) => (serve(), response).1,
        _ => serve(),
    };
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n"
    );
    (&client).write_all(head.as_bytes())?;
    for piece in
        body.chunks(if drips { 1 } else { usize::MAX }).filter(|_| request.method != "HEAD")
    {
        (&client).write_all(piece)?;
        pause_if(drips);
    }
    Ok(())
}

impl State {
    fn serve(&mut self, request: &Request, body: Vec<u8>) -> Response {
        let (path, has) = (request.path.clone(), |name| request.parameters.contains_key(name));
        let done = |text: &str| Response::new(200, text).header("etag", "\"1\"");
        match request.method.as_str() {
            "GET" if has("list-type") => done(&self.list(request)),
            "GET" if has("uploads") => done("<ListMultipartUploadsResult/>"),
            "GET" | "HEAD" => match self.objects.get(&path) {
                Some(bytes) => read(bytes, request.header("range")).header("etag", &etag(bytes)),
                None => Response::error(404, "NoSuchKey", ""),
            },
            "POST" if has("uploads") => {
                self.uploads.insert(path, BTreeMap::new());
                done("<Result><UploadId>1</UploadId></Result>")
            }
            "PUT" if has("uploadId") => {
                let number = request.parameter("partNumber").parse().unwrap();
                self.uploads.entry(path).or_default().insert(number, body);
                done("")
            }
            "POST" if has("uploadId") => match self.uploads.remove(&path) {
                Some(parts) => {
                    self.objects.insert(path, parts.into_values().collect::<Vec<_>>().concat());
                    done(
                        " \n<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>",
                    )
                }
                None => Response::error(200, "NoSuchUpload", ""),
            },
            "PUT" if request.header("if-none-match") == "*" && self.objects.contains_key(&path) => {
                Response::error(412, "PreconditionFailed", "")
            }
            "PUT" if has_changed(request.header("if-match"), self.objects.get(&path)) => {
                Response::error(412, "PreconditionFailed", "")
            }
            "PUT" => {
                self.objects.insert(path, body);
                done("")
            }
            "DELETE" => {
                self.objects.remove(&path);
                Response::new(204, "")
            }
            _ => Response::error(501, "NotImplemented", ""),
        }
    }

    fn list(&self, request: &Request) -> String {
        let (prefix, is_flat) =
            (request.parameter("prefix"), request.parameter("delimiter").is_empty());
        let folder = format!("{}/{prefix}", request.path.trim_end_matches('/'));
        let entries = self.objects.iter().filter_map(|(path, bytes)| {
            let (name, size) = (path.strip_prefix(&folder)?, bytes.len());
            Some(match name.split_once('/').filter(|_| !is_flat) {
                Some((below, _)) => {
                    format!("<CommonPrefixes><Prefix>{prefix}{below}/</Prefix></CommonPrefixes>")
                }
                None => format!(
                    "<Contents><Key>{prefix}{name}</Key><Size>{size}</Size>\
                     <LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                ),
            })
        });
        let entries: String = entries.collect::<BTreeSet<_>>().into_iter().collect();
        format!("<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>")
    }
}

fn etag(bytes: &[u8]) -> String {
    format!("\"{:x}\"", xxhash_rust::xxh3::xxh3_64(bytes))
}

fn has_changed(expected: &str, object: Option<&Vec<u8>>) -> bool {
    !expected.is_empty() && object.is_none_or(|bytes| etag(bytes) != expected)
}

fn read(bytes: &[u8], range: &str) -> Response {
    let Some((first, last)) = range.trim_start_matches("bytes=").split_once('-') else {
        return Response::new(200, bytes);
    };
    let (first, size): (usize, _) = (first.parse().unwrap(), bytes.len());
    let last = last.parse().unwrap_or(size).min(size - 1);
    Response::new(206, &bytes[first..=last])
        .header("content-range", &format!("bytes {first}-{last}/{size}"))
}
