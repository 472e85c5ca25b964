//! Keeps secrets out of the command line, which other users can read, and out of errors.
//!
//! A setting that may be secret also comes from the variable `BLOBFLOW_NAME`, with one entry on each
//! line. There and in its flag, `@FILE` stands for the lines of a file.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Mutex;

use blobflow::runtime::lock;
use blobflow_columns::secrets::{MASK, without_secrets};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::cli::Exit;

const FLAGS: [&str; 5] =
    ["header", "kafka-option", "kafka-registry-auth", "storage-option", "fetch-storage-option"];
const LARGEST_FILE: usize = 1 << 20;

/// One value of a setting.
struct Entry {
    text: String,
    /// Where it was given. An error shows this, and never the text.
    place: String,
    /// Whether its spaces and quotes are layout, as in a file's line that is not quoted as a whole.
    is_loose: bool,
}

fn variable_of(name: &str) -> String {
    format!("BLOBFLOW_{}", name.to_uppercase().replace('-', "_"))
}

/// The `KEY=VALUE` entries of a setting, as `parse` splits them. A flag replaces the variable's
/// entries of the same key. `form` shows an entry, for errors.
pub(crate) fn parsed<K: PartialEq>(
    name: &str,
    given: &[String],
    form: &str,
    parse: impl Fn(&str, &str) -> Option<(K, String)>,
) -> Result<Vec<(K, String)>, Exit> {
    let pairs = |entries: Vec<Entry>| -> Result<Vec<_>, Exit> {
        let pair = |Entry { text, place, is_loose }| {
            let refusal = |remedy: &str| Exit::usage(format!("{place}: {remedy}"));
            let wrong_form = || refusal(&format!("use {form}"));
            let (key, value) = text.split_once('=').ok_or_else(wrong_form)?;
            let value = match in_quotes(value.trim()) {
                _ if !is_loose => value,
                None if value.contains(" #") || value.contains("\t#") => {
                    return Err(refusal(
                        "put a comment on its own line, or a value with ` #` in quotes",
                    ));
                }
                inside => inside.unwrap_or(value.trim()),
            };
            parse(key.trim(), value).ok_or_else(wrong_form)
        };
        entries.into_iter().map(pair).collect()
    };
    let flag =
        |text: &String| Entry { text: text.clone(), place: format!("--{name}"), is_loose: false };
    let (mut all, flags) = (pairs(in_variable(name)?)?, pairs(expanded(given.iter().map(flag))?)?);
    all.retain(|(key, _)| flags.iter().all(|(other, _)| other != key));
    all.extend(flags);
    Ok(all)
}

/// The keys and values of a setting such as `--storage-option`.
pub(crate) fn options(name: &str, given: &[String]) -> Result<Vec<(String, String)>, Exit> {
    parsed(name, given, "KEY=VALUE", |key, value| Some((key.to_owned(), value.to_owned())))
}

/// The lines of a setting that has only its variable.
pub(crate) fn text(name: &str) -> Result<String, Exit> {
    Ok(Vec::from_iter(in_variable(name)?.iter().map(|entry| &*entry.text)).join("\n"))
}

fn in_variable(name: &str) -> Result<Vec<Entry>, Exit> {
    let variable = variable_of(name);
    match env::var(&variable) {
        Ok(text) => expanded(lines(&text, &variable)),
        Err(VarError::NotPresent) => Ok(Vec::new()),
        Err(VarError::NotUnicode(_)) => Err(Exit::usage(format!("{variable} is not UTF-8 text"))),
    }
}

/// Puts the lines of each `@FILE` in its place.
fn expanded(entries: impl Iterator<Item = Entry>) -> Result<Vec<Entry>, Exit> {
    /// A pipe, as in `@<(vault read ...)`, can be read only once.
    static FILES: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
    let (mut all, mut files) = (Vec::new(), lock(&FILES));
    for entry in entries {
        let Some(path) = entry.text.strip_prefix('@') else {
            all.push(entry);
            continue;
        };
        if !files.contains_key(path) {
            let refusal =
                |cause| Exit::usage(format!("{}: cannot read {path}: {cause}", entry.place));
            files.insert(path.to_owned(), read(path).map_err(refusal)?);
        }
        all.extend(lines(&files[path], path));
    }
    Ok(all)
}

fn read(path: &str) -> io::Result<String> {
    let (file, mut text) = (File::open(path)?.take(LARGEST_FILE as u64 + 1), String::new());
    DecodeReaderBytesBuilder::new().strip_bom(true).build(file).read_to_string(&mut text)?;
    if text.len() > LARGEST_FILE || text.contains('\0') {
        return Err(io::Error::other("it must be a text file of up to 1 MiB"));
    }
    // A failed export leaves such a file, and requests without their token would be dead links.
    if text.trim().is_empty() {
        return Err(io::Error::other("it is empty"));
    }
    Ok(text)
}

/// The lines that are neither blank nor a comment.
fn lines<'a>(text: &'a str, source: &'a str) -> impl Iterator<Item = Entry> + 'a {
    let all = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
    all.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(move |(number, line)| {
        let (text, place) = (in_quotes(line).unwrap_or(line), format!("{source}, line {number}"));
        Entry { text: text.to_owned(), place, is_loose: text == line }
    })
}

fn in_quotes(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

/// Names the file and the variable in the help of each flag that has them.
pub(crate) fn with_help(command: clap::Command) -> clap::Command {
    let explain = |flag: clap::Arg| match flag.get_long().zip(flag.get_help()) {
        Some((name, help)) if FLAGS.contains(&name) => {
            let help = format!("{help}. Give secrets as @FILE, or in {}", variable_of(name));
            flag.help(help)
        }
        _ => flag,
    };
    command.mut_subcommands(|command| command.mut_args(explain))
}

/// Hides what clap would quote of a secret.
pub(crate) fn masked(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    // After such a flag, a stray word is likely the rest of its value, which lacked quotes or `=`.
    let is_secret = |argument: &OsString| {
        let flag = argument.to_str().and_then(|it| it.strip_prefix("--")?.split('=').next());
        flag.is_some_and(|flag| FLAGS.contains(&flag))
    };
    let hides_words = error.kind() == ErrorKind::UnknownArgument && arguments.iter().any(is_secret);
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand]
    {
        let Some(ContextValue::String(text)) = error.get(kind) else { continue };
        let is_flag = text.starts_with("--") && !text.contains([' ', '=', ':']);
        let shown = match hides_words && !is_flag {
            true => MASK.to_owned(),
            false => without_secrets(text).into_owned(),
        };
        if shown != *text {
            error.insert(kind, ContextValue::String(shown));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}
