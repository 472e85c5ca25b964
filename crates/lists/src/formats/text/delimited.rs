//! txt, CSV and TSV.
//!
//! No CSV library is used, because they handle a stray quote by joining lines, which silently loses
//! rows. Here a stray quote makes one bad record, and reading continues on the next line.

use std::io;

use arrow_array::ArrayRef;
use arrow_array::builder::{ArrayBuilder, StringBuilder};
use arrow_schema::Field;
use memchr::{memchr, memchr2, memchr3, memmem};

use super::Parser;
use super::buffer::{Record, Text, is_line_end};
use crate::RECORD_LIMIT;
use crate::error::{check_width, invalid};
use crate::formats::columns::text_field;
use crate::formats::{Format, Syntax};
use crate::names::{same_name, trim};
use crate::setting::{COLUMNS, ESCAPE, FORMAT, TSV_QUOTES};

/// How many rows are searched for the header.
const HEADER_ROWS: usize = 100;
/// A separator that never occurs within a line.
const WHOLE_LINE: u8 = b'\n';
/// Starts a list for Google's transfer service, such as Open Images'. Its columns have no names.
const TRANSFER_LIST: (&[u8], [&str; 3]) = (b"TsvHttpData-1.0", ["url", "size", "md5"]);
const UNCLOSED: &str = "a quote is never closed; write a quote inside a cell as \"\"";
const STRAY: &str =
    "a quoted cell does not end at its closing quote; write a quote inside it as \"\"";

#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    quotes: bool,
    /// Escapes a quote, or itself, in a quoted cell. A doubled quote is always accepted too.
    escape: u8,
    /// Whether to ignore spaces after a separator. True if the header has such spaces.
    spaced: bool,
}

/// The cells of one record, without their quotes.
#[derive(Default)]
struct Cells {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Cells {
    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.bytes[start..end])
    }

    /// How many cells there are, not counting blank ones at the end.
    fn filled(&self) -> usize {
        let last = self.bytes.trim_ascii_end().len();
        if last == 0 { 0 } else { self.ends.partition_point(|&end| end < last) + 1 }
    }

    fn fit(&self, columns: usize) -> bool {
        self.ends.len() >= columns && self.filled() <= columns
    }

    fn has(&self, name: &str) -> bool {
        self.iter().any(|cell| str::from_utf8(cell).is_ok_and(|cell| same_name(cell, name)))
    }
}

enum Split {
    /// The record takes this many bytes.
    Whole(usize),
    NeedsMore,
    Faulty(&'static str),
}

impl Dialect {
    fn split(self, input: &[u8], ended: bool, cells: &mut Cells) -> Split {
        cells.bytes.clear();
        cells.ends.clear();
        let spaces = |from: usize| input[from..].iter().take_while(|&&byte| byte == b' ').count();
        let mut at = 0;
        loop {
            if self.quotes && input.get(at + spaces(at)) == Some(&b'"') {
                at += spaces(at) + 1;
                loop {
                    let Some(length) = memchr2(b'"', self.escape, &input[at..]) else {
                        return if ended { Split::Faulty(UNCLOSED) } else { Split::NeedsMore };
                    };
                    cells.bytes.extend_from_slice(&input[at..at + length]);
                    let found = input[at + length];
                    at += length + 1;
                    match input.get(at) {
                        Some(&next) if next == b'"' || next == found => {
                            cells.bytes.push(next);
                            at += 1;
                        }
                        _ if found == b'"' => break,
                        _ => cells.bytes.push(found),
                    }
                }
                at += spaces(at);
            } else {
                at += if self.spaced { spaces(at) } else { 0 };
                let rest = &input[at..];
                let length = memchr3(self.separator, b'\n', b'\r', rest).unwrap_or(rest.len());
                cells.bytes.extend_from_slice(&rest[..length]);
                at += length;
            }
            cells.ends.push(cells.bytes.len());
            match input.get(at) {
                None if !ended => return Split::NeedsMore,
                None | Some(b'\n' | b'\r') => return Split::Whole(at),
                Some(&byte) if byte == self.separator => at += 1,
                Some(_) => return Split::Faulty(STRAY),
            }
        }
    }

    /// Reads the next record, blank or not. Returns false at the end.
    fn read(self, text: &mut Text, record: &mut Record, cells: &mut Cells) -> io::Result<bool> {
        if text.skip_while(is_line_end)?.is_none() {
            return Ok(false);
        }
        let mut ended = false;
        let fault = loop {
            match self.split(text.pending(), ended, cells) {
                Split::Whole(length) => {
                    text.begin(record);
                    record.extend(&text.pending()[..length]);
                    text.consume(length);
                    return Ok(true);
                }
                Split::NeedsMore if text.pending().len() <= RECORD_LIMIT => ended = !text.fill()?,
                Split::NeedsMore => {
                    let limit = RECORD_LIMIT >> 20;
                    break format!("a quote is not closed within the record limit of {limit} MiB");
                }
                Split::Faulty(fault) => break fault.to_owned(),
            }
        };
        text.read_line(record)?;
        record.fault.get_or_insert(fault);
        Ok(true)
    }

    /// A hint to append to an error message, naming a setting that might make the record readable.
    fn quoting_hint(self, record: &[u8]) -> String {
        if self.separator == b'\t' && !self.quotes && record.contains(&b'"') {
            format!("; if quotes enclose cells, set {TSV_QUOTES}")
        } else if self.quotes && self.escape == b'"' && memmem::find(record, b"\\\"").is_some() {
            format!("; if \\\" stands for a quote, as Spark writes it, set {ESCAPE} to '\\'")
        } else if self.separator == b'\t' && self.quotes && record.contains(&b'"') {
            format!("; if its quotes are only text, read it with {FORMAT} tsv")
        } else {
            String::new()
        }
    }

    /// The cells of the next record, if it is well formed.
    fn peek(self, text: &mut Text) -> io::Result<Option<Cells>> {
        let (mut record, mut cells) = (Record::default(), Cells::default());
        let found = text.look_ahead(|text| self.read(text, &mut record, &mut cells))?;
        Ok((found && record.fault.is_none()).then_some(cells))
    }

    /// Whether quotes enclose cells in the next record of a TSV file, where `self` takes them as text.
    ///
    /// Raw files such as CC3M's have quotes anywhere in a caption. So quotes count only if the record
    /// has the wrong number of cells without them, or if a CSV writer would have needed them.
    fn is_next_quoted(self, text: &mut Text, columns: usize) -> io::Result<bool> {
        text.skip_while(is_line_end)?;
        let (line, is_from_excel) = text.rest_of_line()?;
        if memchr(b'"', line).is_none() {
            return Ok(false);
        }
        let (quoting, mut raw, mut quoted) =
            (Self { quotes: true, ..self }, Cells::default(), Cells::default());
        self.split(line, true, &mut raw);
        Ok(match quoting.split(line, true, &mut quoted) {
            Split::Whole(_) if raw.fit(columns) => {
                let needs_quotes = |cell: &[u8]| {
                    cell.contains(&b'"') || is_from_excel && cell.contains(&b',') || is_url(cell)
                };
                let pairs = || raw.iter().zip(quoted.iter());
                quoted.ends.len() == raw.ends.len()
                    && pairs().any(|(written, cell)| written != cell && needs_quotes(cell))
                    && pairs().all(|(written, cell)| written != cell || !cell.contains(&b'"'))
            }
            Split::Whole(_) => quoted.fit(columns),
            Split::Faulty(UNCLOSED) => {
                let is_row_next = |text: &mut Text| {
                    text.read_line(&mut Record::default())?;
                    skip_blank_lines(text)?;
                    self.peek(text).map(|next| next.is_none_or(|cells| cells.fit(columns)))
                };
                !(raw.fit(columns) && text.look_ahead(is_row_next)?)
                    && quoting.peek(text)?.is_some_and(|cells| cells.fit(columns))
            }
            _ => false,
        })
    }
}

pub(crate) struct Delimited {
    dialect: Dialect,
    /// Whether each record decides if its quotes enclose cells.
    guesses_quotes: bool,
    has_comments: bool,
    names: Vec<String>,
    cells: Cells,
    columns: Vec<StringBuilder>,
}

impl Delimited {
    /// Reads up to the first row.
    pub fn open(text: &mut Text, format: Format, syntax: &Syntax) -> io::Result<Self> {
        let transfer_list;
        let (format, syntax) = if text.first_line()?.trim_ascii() == TRANSFER_LIST.0 {
            text.read_line(&mut Record::default())?;
            // All but the URL are optional.
            let cells = text.first_line()?.trim_ascii().split(|byte| *byte == b'\t').count();
            let usual = TRANSFER_LIST.1.iter().take(cells).map(|name| (*name).to_owned()).collect();
            let columns = if syntax.columns.is_empty() { usual } else { syntax.columns.clone() };
            transfer_list = Syntax { columns, ..syntax.clone() };
            (Format::Tsv, &transfer_list)
        } else {
            (format, syntax)
        };
        let separators = if format == Format::Tsv { b"\t,;|" } else { b",;\t|" };
        let quotes =
            format == Format::Csv || syntax.tsv_quotes == Some(true) || syntax.escape.is_some();
        let escape = syntax.escape.map_or(b'"', |escape| escape as u8);
        let dialects = separators.map(|separator| Dialect {
            separator,
            quotes: quotes || separator != b'\t',
            escape,
            spaced: false,
        });
        let (mut dialect, names) = match (format, &syntax.columns[..]) {
            (Format::Txt, columns) => {
                let name = if let [name] = columns { name } else { "url" };
                let whole = Dialect { separator: WHOLE_LINE, quotes: false, ..dialects[0] };
                (whole, vec![name.to_owned()])
            }
            (_, []) => {
                // If the column names match only after removing quotes, the file quotes its cells.
                let quoted_tabs = Dialect { separator: b'\t', quotes: true, ..dialects[0] };
                read_header(text, &[&dialects[..], &[quoted_tabs]].concat(), syntax)?
            }
            (_, names) => {
                check_width(names.len())?;
                let fitting = |cells: &Cells| {
                    (cells.filled().max(1)..=cells.ends.len()).contains(&names.len())
                };
                let found = find_row(text, &dialects, fitting, |_| false)?;
                (found.map_or(dialects[0], |(_, dialect)| dialect), names.to_vec())
            }
        };
        // With one column there is nothing to separate, and URLs hold commas.
        if syntax.columns.len() == 1 && dialect.separator != b'\t' {
            dialect.separator = WHOLE_LINE;
        }
        let columns = names.iter().map(|_| StringBuilder::new()).collect();
        Ok(Self {
            dialect,
            guesses_quotes: dialect.separator == b'\t'
                && !dialect.quotes
                && syntax.tsv_quotes.is_none(),
            has_comments: format == Format::Txt,
            names,
            cells: Cells::default(),
            columns,
        })
    }

    fn is_header(&self) -> bool {
        let matches = |(cell, name): (&[u8], &String)| {
            cell.len() <= name.len() + 8
                && str::from_utf8(cell).is_ok_and(|cell| same_name(cell, name))
        };
        self.cells.filled() == self.names.len() && self.cells.iter().zip(&self.names).all(matches)
    }
}

impl Parser for Delimited {
    fn fields(&self) -> Vec<Field> {
        self.names.iter().map(|name| text_field(name)).collect()
    }

    /// Reads the next record that is not blank, a comment or the header again.
    fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool> {
        loop {
            let mut dialect = self.dialect;
            if self.guesses_quotes {
                dialect.quotes = dialect.is_next_quoted(text, self.names.len())?;
            }
            if !dialect.read(text, record, &mut self.cells)? {
                return Ok(false);
            }
            if let Some(fault) = &mut record.fault {
                fault.push_str(&self.dialect.quoting_hint(&record.bytes));
            }
            let is_comment = self.has_comments && record.bytes.starts_with(b"#");
            if record.fault.is_some()
                || !(self.cells.filled() == 0 || is_comment || self.is_header())
            {
                return Ok(true);
            }
        }
    }

    fn append(&mut self, record: &str) -> Result<(), String> {
        let (found, expected) = (self.cells.ends.len(), self.names.len());
        if !self.cells.fit(expected) {
            let hint = self.dialect.quoting_hint(record.as_bytes());
            return Err(format!("expected {expected} cells and found {found}{hint}"));
        }
        // URL parsers drop a tab, and would join the URL to what follows it.
        if self.dialect.separator == WHOLE_LINE && self.cells.bytes.trim_ascii().contains(&b'\t') {
            let remedy = format!("name each column in {COLUMNS}, such as url,caption");
            return Err(format!("expected 1 cell and found a tab; {remedy}"));
        }
        if expected == 1 && self.cells.bytes.contains(&0) {
            return Err("the line holds a NUL byte; save the file as UTF-8".to_owned());
        }
        let cells = str::from_utf8(&self.cells.bytes).map_err(|cause| cause.to_string())?;
        let mut start = 0;
        for (column, &end) in self.columns.iter_mut().zip(&self.cells.ends) {
            column.append_option(cells.get(start..end).filter(|cell| !cell.is_empty()));
            start = end;
        }
        Ok(())
    }

    fn finish(&mut self) -> Vec<ArrayRef> {
        self.columns.iter_mut().map(ArrayBuilder::finish).collect()
    }
}

/// Looks for the first row that `accept` takes in some dialect, and counts the lines above it.
/// It gives up at a line that `is_data`.
fn find_row(
    text: &mut Text,
    dialects: &[Dialect],
    accept: impl Fn(&Cells) -> bool,
    is_data: impl Fn(&[u8]) -> bool,
) -> io::Result<Option<(usize, Dialect)>> {
    text.look_ahead(|text| {
        for above in 0..HEADER_ROWS {
            skip_blank_lines(text)?;
            if is_data(&text.first_line()?) {
                break;
            }
            let mut best: Option<(usize, Dialect)> = None;
            for dialect in dialects {
                if let Some(cells) = dialect.peek(text)?.filter(|cells| accept(cells))
                    && best.is_none_or(|(most, _)| cells.ends.len() > most)
                {
                    best = Some((cells.ends.len(), *dialect));
                }
            }
            if let Some((_, dialect)) = best {
                return Ok(Some((above, dialect)));
            }
            if !text.read_line(&mut Record::default())? {
                break;
            }
        }
        Ok(None)
    })
}

/// Stops at the start of a line, since tabs and spaces there belong to its cells.
fn skip_blank_lines(text: &mut Text) -> io::Result<()> {
    let is_padding = |byte: u8| byte.is_ascii_whitespace() && !is_line_end(byte);
    while text.look_ahead(|text| text.skip_while(is_padding))?.is_some_and(is_line_end) {
        text.skip_while(is_padding)?;
        text.skip_while(is_line_end)?;
    }
    Ok(())
}

/// Whether a cell of the line starts with a URL, whichever separator the file has.
pub(crate) fn has_url_cell(line: &[u8]) -> bool {
    line.split(|byte| b"\t,;|".contains(byte)).any(is_url)
}

fn is_url(cell: &[u8]) -> bool {
    let start = cell.iter().position(|byte| !b" \"'".contains(byte)).unwrap_or(0);
    let scheme = cell[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
    scheme > 0 && cell[start + scheme..].starts_with(b"://")
}

/// The header is the first row that names the wanted columns, or else the first of several cells.
/// A row with a URL is data, so neither it nor a row below it is the header.
fn read_header(
    text: &mut Text,
    dialects: &[Dialect],
    syntax: &Syntax,
) -> io::Result<(Dialect, Vec<String>)> {
    let named = |cells: &Cells| cells.iter().filter(|cell| !cell.trim_ascii().is_empty()).count();
    let tests: [&dyn Fn(&Cells) -> bool; 4] = [
        &|cells| syntax.wanted().all(|name| cells.has(name)),
        &|cells| syntax.wanted().any(|name| cells.has(name)),
        &|cells| named(cells) > 1,
        &|cells| named(cells) > 0,
    ];
    let found =
        tests.iter().find_map(|test| find_row(text, dialects, test, has_url_cell).transpose());
    let (above, mut dialect) = found.transpose()?.unwrap_or((0, dialects[0]));
    let (mut record, mut cells) = (Record::default(), Cells::default());
    for _ in 0..above {
        text.read_line(&mut record)?;
    }
    skip_blank_lines(text)?;
    if !dialect.read(text, &mut record, &mut cells)? {
        return Ok((dialect, Vec::new()));
    }
    let faulty = |fault: &str| invalid(format!("line {}, the header: {fault}", record.line));
    if has_url_cell(&record.bytes) {
        return Err(invalid(format!(
            "line {} holds a URL, and no header stands above it; name the columns with {COLUMNS}, \
             or remove the line if it is a title",
            record.line
        )));
    }
    if let Some(fault) = &record.fault {
        return Err(faulty(fault));
    }
    check_width(cells.filled())?;
    if cells.ends.len() == 1 && dialect.separator != b'\t' {
        dialect.separator = WHOLE_LINE;
    }
    dialect.spaced = cells.filled() > 1
        && cells.iter().take(cells.filled()).skip(1).all(|cell| cell.starts_with(b" "));
    let name = |cell| match str::from_utf8(cell) {
        Ok(name) if !name.contains('\0') => Ok(trim(name).to_owned()),
        _ => Err(faulty("the text is not UTF-8; save the file as UTF-8")),
    };
    Ok((dialect, cells.iter().take(cells.filled()).map(name).collect::<Result<_, _>>()?))
}
