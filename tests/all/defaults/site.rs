//! A loopback server whose answers a test can change. It also serves as a proxy.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

/// A status, lines of headers, and a body.
pub type Answer = (u16, String, Vec<u8>);
type Rule = Box<dyn Fn(&str) -> Option<Answer> + Send>;

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    answers: HashMap<String, (u16, Vec<u8>)>,
    /// Dies at its next answer.
    last_time: Option<String>,
    /// Each request's head.
    requests: Vec<String>,
}

pub struct Site {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

/// What a path serves until a test changes it.
pub fn body(path: &str) -> Vec<u8> {
    format!("body of {path}").into()
}

impl Site {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = site.state.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(&socket, &state));
            }
        });
        site
    }

    /// `rule` sees each request's head first.
    pub fn with_rule(rule: impl Fn(&str) -> Option<Answer> + Send + 'static) -> Self {
        let site = Self::start();
        site.state.lock().unwrap().rule = Some(Box::new(rule));
        site
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.address)
    }

    pub fn serve(&self, path: &str, status: u16, body: impl Into<Vec<u8>>) {
        self.state.lock().unwrap().answers.insert(path.to_owned(), (status, body.into()));
    }

    pub fn kill(&self, path: &str) {
        self.serve(path, 403, "");
    }

    pub fn serve_once(&self, path: &str) {
        self.state.lock().unwrap().last_time = Some(path.to_owned());
    }

    pub fn revive(&self, path: &str) {
        self.state.lock().unwrap().answers.remove(path);
    }

    /// How many requests had this text in their heads.
    pub fn saw(&self, text: &str) -> usize {
        self.state.lock().unwrap().requests.iter().filter(|head| head.contains(text)).count()
    }
}

fn serve(mut socket: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let path = head.split(' ').nth(1)?.split('?').next()?.rsplit('/').next()?;
    let mut state = state.lock().unwrap();
    let (status, body) = state.answers.get(path).cloned().unwrap_or_else(|| (200, body(path)));
    let ruled = state.rule.as_ref().and_then(|rule| rule(&head));
    let (status, headers, body) = ruled.unwrap_or((status, String::new(), body));
    if let Some(path) = state.last_time.take_if(|last| last == path) {
        state.answers.insert(path, (403, Vec::new()));
    }
    state.requests.push(head);
    let head = format!(
        "HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), &body].concat()).ok()
}
