//! A REST catalog on loopback, with the routes of Paimon's OpenAPI file that concern one table.
//!
//! Like Paimon's own servers it writes schemas and snapshots into the table's folder. A script can
//! disturb any request.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use paimon::spec::{Schema, TableSchema};
use serde_json::{Value, json};

pub const TOKEN: &str = "hunter2";
/// The only warehouse. Like the prefix, it needs escaping.
pub const WAREHOUSE: &str = "lake & pond";

#[derive(Clone)]
pub struct Request {
    pub method: String,
    /// The path after `/v1` and the prefix, as sent.
    pub route: String,
    pub body: Value,
}

impl Request {
    pub fn is_commit(&self) -> bool {
        self.route.ends_with("/commit")
    }
}

#[derive(Clone, Copy)]
pub enum Act {
    Serve,
    /// Answers with this status, without doing the work.
    Fail(u16),
    /// Does the work, and closes the connection without an answer.
    LoseAnswer,
    /// Accepts a commit, and writes its snapshot only at [`Server::write_files`].
    DelayFiles,
}

pub struct Table {
    pub id: String,
    pub path: String,
    pub is_external: bool,
    pub schema: TableSchema,
    pub snapshots: Vec<Value>,
    /// The rows of each partition, by its spec as JSON, summed over the commits' statistics.
    pub rows: BTreeMap<String, i64>,
}

type WriteFile = dyn Fn(&str, &[u8]) + Send;

pub struct State {
    /// Where new tables go.
    root: String,
    write: Box<WriteFile>,
    unwritten: Vec<(String, Vec<u8>)>,
    databases: BTreeSet<String>,
    /// By `DATABASE.NAME`, as in a path.
    pub tables: BTreeMap<String, Table>,
    pub requests: Vec<Request>,
    /// The answer of the token route. If it is set, the server tells clients to ask for it.
    pub storage_token: Option<Value>,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

type Script = dyn Fn(&Request) -> Act + Send + Sync;

impl Server {
    /// Keeps its tables below `folder`, as a warehouse would.
    pub fn start(folder: &Path, script: impl Fn(&Request) -> Act + Send + Sync + 'static) -> Self {
        Self::listen(
            format!("file:{}", folder.display()),
            Box::new(write_file),
            None,
            Arc::new(script),
        )
    }

    pub fn in_bucket(url: &str, write: impl Fn(&str, &[u8]) + Send + 'static) -> Self {
        Self::listen(url.to_owned(), Box::new(write), None, Arc::new(|_| Act::Serve))
    }

    /// Also gives the certificate that a client must trust, as PEM.
    pub fn with_tls(folder: &Path) -> (Self, String) {
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = rustls::ServerConfig::builder_with_provider(provider);
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = tls.with_single_cert(vec![own.cert.der().clone()], key.into()).unwrap();
        let (root, script) = (folder.display().to_string(), Arc::new(|_: &Request| Act::Serve));
        (Self::listen(root, Box::new(write_file), Some(tls.into()), script), own.cert.pem())
    }

    fn listen(
        root: String,
        write: Box<WriteFile>,
        tls: Option<Arc<rustls::ServerConfig>>,
        script: Arc<Script>,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}/api", listener.local_addr().unwrap());
        let (unwritten, databases, tables, requests, storage_token) = Default::default();
        let state = State { root, write, unwritten, databases, tables, requests, storage_token };
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::downgrade(&state);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(state) = shared.upgrade() else { break };
                let (script, tls) = (script.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(tls) => {
                        let session = rustls::ServerConnection::new(tls).unwrap();
                        exchange(rustls::StreamOwned::new(session, client), &state, &*script)
                    }
                    None => exchange(client, &state, &*script),
                });
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn count(&self, wanted: impl Fn(&Request) -> bool) -> usize {
        self.state().requests.iter().filter(|it| wanted(it)).count()
    }

    /// The snapshots of `default.t` that the server has accepted.
    pub fn snapshots(&self) -> Vec<Value> {
        self.state().tables.get("default.t").map(|it| it.snapshots.clone()).unwrap_or_default()
    }

    pub fn write_files(&self) {
        self.state().write_files();
    }
}

fn write_file(path: &str, bytes: &[u8]) {
    let path = Path::new(path.trim_start_matches("file:"));
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut draft = tempfile::NamedTempFile::new_in(path.ancestors().nth(4).unwrap()).unwrap();
    draft.write_all(bytes).unwrap();
    draft.persist(path).unwrap();
}

fn exchange(client: impl Read + Write, state: &Mutex<State>, script: &Script) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let lines = client.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|it| it.split_once(": "));
        fields.find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1)
    };
    let first: Vec<_> = head.first().map_or("", String::as_str).split(' ').collect();
    let [method, target, _] = first[..] else { return Ok(()) };
    let mut body = vec![0; header("content-length").map_or(0, |it| it.parse().unwrap())];
    client.read_exact(&mut body)?;

    // pypaimon writes a space as `+`, and escapes the warehouse's name twice.
    let target = target.replace("%2B%2526%2B", "+%26+").replace('+', "%20");
    let config = target.strip_prefix("/api/v1/").filter(|it| it.starts_with("config"));
    let route = target.strip_prefix("/api/v1/a%20prefix/").filter(|_| header("x-tenant").is_some());
    let request = Request {
        method: method.to_owned(),
        route: config.or(route).unwrap_or_default().to_owned(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
    };
    let act = script(&request);
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let answer = match act {
        _ if header("authorization") != Some(&format!("Bearer {TOKEN}")) => Err((401, "UNKNOWN")),
        Act::Fail(status) => Err((status, "UNKNOWN")),
        _ => state.serve(&request),
    };
    if request.method == "POST" && !matches!(act, Act::DelayFiles) {
        state.write_files();
    }
    drop(state);
    let (status, body) = match answer {
        _ if matches!(act, Act::LoseAnswer) => return Ok(()),
        Ok(Value::Null) => (200, String::new()),
        Ok(body) => (200, body.to_string()),
        Err((code, kind)) => {
            let about = header("authorization").filter(|_| code == 401).unwrap_or(kind);
            let message = format!("Trouble with {about}");
            (code, json!({"code": code, "resourceType": kind, "message": message}).to_string())
        }
    };
    let (client, length) = (client.get_mut(), body.len());
    let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {length}\r\nconnection: close");
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    client.flush()
}

/// An error is a status and a resource type.
type Answer = Result<Value, (u16, &'static str)>;

impl State {
    fn serve(&mut self, Request { method, route, body }: &Request) -> Answer {
        match (method.as_str(), &route.split('/').collect::<Vec<_>>()[..]) {
            ("GET", ["config" | "config?warehouse=lake%20%26%20pond"]) => Ok(json!({
                "defaults": {"prefix": "overridden", "header.x-tenant": "test", "table-default.snapshot.time-retained": "30 d", "table-default.owner": "lake"},
                "overrides": {
                    "prefix": "a prefix",
                    "data-token.enabled": self.storage_token.is_some().to_string(),
                },
            })),
            // The first page has only one.
            ("GET", ["databases"]) => Ok(
                json!({ "databases": Vec::from_iter(self.databases.iter().take(1)), "nextPageToken": "a/b" }),
            ),
            ("GET", ["databases?pageToken=a%2Fb"]) => {
                Ok(json!({ "databases": Vec::from_iter(self.databases.iter().skip(1)) }))
            }
            ("GET", ["databases", database, "tables"]) => {
                let names =
                    self.tables.keys().filter_map(|it| it.strip_prefix(&format!("{database}.")));
                Ok(json!({ "tables": Vec::from_iter(names), "nextPageToken": null }))
            }
            ("POST", ["databases"]) => {
                let is_new = self.databases.insert(body["name"].as_str().unwrap().to_owned());
                is_new.then_some(Value::Null).ok_or((409, "DATABASE"))
            }
            (_, ["databases", name, ..]) if !self.databases.contains(*name) => {
                Err((404, "DATABASE"))
            }
            ("POST", ["databases", database, "tables"]) => self.create(database, body),
            (method, ["databases", database, "tables", name, rest @ ..]) => {
                let table = self.tables.get_mut(&format!("{database}.{name}"));
                let table = table.ok_or((404, "TABLE"))?;
                match (method, rest) {
                    ("GET", []) => Ok(json!({
                        "id": table.id, "database": database, "name": name, "path": table.path,
                        "isExternal": table.is_external, "schemaId": table.schema.id(),
                        "schema": table.schema,
                    })),
                    ("GET", ["snapshot"]) => {
                        let latest = table.snapshots.last().ok_or((404, "SNAPSHOT"))?;
                        // pypaimon requires the statistics, and no test reads them.
                        Ok(json!({"snapshot": {
                            "snapshot": latest, "recordCount": 0, "fileSizeInBytes": 0,
                            "fileCount": 0, "lastFileCreationTime": 0,
                        }}))
                    }
                    ("GET", ["token"]) => self.storage_token.clone().ok_or((403, "TABLE")),
                    ("POST", []) => {
                        let changes = serde_json::from_value(body["changes"].clone()).unwrap();
                        let next = table.schema.apply_changes(changes);
                        table.schema = next.map_err(|_| (409, "COLUMN"))?;
                        self.unwritten.push(table.schema_file());
                        Ok(Value::Null)
                    }
                    ("POST", ["commit"]) if body["tableId"] != table.id => Err((404, "TABLE")),
                    ("POST", ["commit"]) => {
                        let file = table.commit(body);
                        let success = file.is_some();
                        self.unwritten.extend(file);
                        Ok(json!({ "success": success }))
                    }
                    _ => Err((404, "UNKNOWN")),
                }
            }
            _ => Err((404, "UNKNOWN")),
        }
    }

    fn create(&mut self, database: &str, body: &Value) -> Answer {
        let name = body["identifier"]["object"].as_str().unwrap();
        let key = format!("{database}.{name}");
        if self.tables.contains_key(&key) {
            return Err((409, "TABLE"));
        }
        let schema: Schema = serde_json::from_value(body["schema"].clone()).unwrap();
        let table = Table {
            id: format!("id-{}", self.requests.len()),
            path: format!("{}/{database}.db/{name}", self.root),
            is_external: false,
            schema: TableSchema::new(0, &schema),
            snapshots: Vec::new(),
            rows: BTreeMap::new(),
        };
        self.unwritten.push(table.schema_file());
        self.tables.insert(key, table);
        Ok(Value::Null)
    }

    fn write_files(&mut self) {
        self.unwritten.drain(..).for_each(|(path, bytes)| (self.write)(&path, &bytes));
    }
}

impl Table {
    fn schema_file(&self) -> (String, Vec<u8>) {
        let path = format!("{}/schema/schema-{}", self.path, self.schema.id());
        (path, serde_json::to_vec(&self.schema).unwrap())
    }

    /// Gives the snapshot's file, if the request builds on the latest snapshot.
    fn commit(&mut self, request: &Value) -> Option<(String, Vec<u8>)> {
        let latest = self.snapshots.last().unwrap_or(&Value::Null);
        if request["baseSnapshotUuid"] != latest["uuid"] {
            return None;
        }
        let snapshot = &request["snapshot"];
        assert_eq!(snapshot["id"], self.snapshots.len() + 1);
        self.snapshots.push(snapshot.clone());
        for partition in request["statistics"].as_array().unwrap() {
            let rows = self.rows.entry(partition["spec"].to_string()).or_default();
            *rows += partition["recordCount"].as_i64().unwrap();
        }
        let path = format!("{}/snapshot/snapshot-{}", self.path, snapshot["id"]);
        Some((path, snapshot.to_string().into()))
    }
}
