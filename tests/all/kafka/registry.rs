//! A schema registry on loopback, with the part of Confluent's API that readers use.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

#[derive(Default)]
pub struct State {
    pub pages: HashMap<String, Value>,
    /// The header without which it answers 401.
    pub authorization: Option<&'static str>,
    /// It answers everything with this status and a web page. With 0 it hangs up.
    pub broken: Option<u16>,
    pub requests: usize,
}

pub struct Registry {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Registry {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let (status, body) = shared.lock().unwrap().answer(&head);
                if status != 0 {
                    let length = body.len();
                    let _ = write!(
                        client,
                        "HTTP/1.1 {status} -\r\ncontent-length: {length}\r\n\r\n{body}"
                    );
                }
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Adds `entry` under `id`, and as the newest version of `subject`, whose number is also `id`.
    pub fn add(&self, subject: &str, id: u32, entry: Value) {
        let versions = format!("/subjects/{subject}/versions");
        let paths = [
            format!("/schemas/ids/{id}"),
            format!("{versions}/{id}"),
            format!("{versions}/latest"),
        ];
        self.state().pages.extend(paths.map(|path| (path, entry.clone())));
    }
}

impl State {
    fn answer(&mut self, head: &[String]) -> (u16, String) {
        self.requests += 1;
        let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
        let given = head.iter().find_map(|line| line.strip_prefix("authorization: "));
        let code = if path.starts_with("/schemas/") { 40403 } else { 40401 };
        match (self.broken, self.pages.get(path)) {
            (Some(status), _) => (status, "<html>Sorry</html>".to_owned()),
            _ if given != self.authorization => (401, format!("{given:?} is wrong")),
            (_, Some(page)) => (200, page.to_string()),
            _ => (404, json!({"error_code": code, "message": "not found"}).to_string()),
        }
    }
}
