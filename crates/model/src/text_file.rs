//! What the readers of profiles, fault files, suppressions and reports share: decoding, line
//! numbers and the version check.

use std::cmp::Ordering;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// What is wrong with a file, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", .line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct FileError {
    pub line: Option<usize>,
    pub cause: String,
}

impl FileError {
    pub fn at(line: usize, cause: impl ToString) -> Self {
        Self {
            line: Some(line),
            cause: cause.to_string(),
        }
    }
}

impl From<String> for FileError {
    fn from(cause: String) -> Self {
        Self { line: None, cause }
    }
}

/// Reads a text file of at most `most` bytes.
pub fn read(path: &Path, most: u64) -> Result<String, FileError> {
    read_from(File::open(path).map_err(unreadable)?, most)
}

/// Reads UTF-8, or UTF-16 with a byte order mark. Invalid bytes become U+FFFD: they do no harm in a
/// comment, and [`check_encoding`] rejects them in a value.
pub fn read_from(input: impl Read, most: u64) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    let len = input.take(most + 1).read_to_end(&mut bytes);
    match len.map_err(unreadable)? as u64 > most {
        true => Err(format!("the file has more than {most} bytes").into()),
        false => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}

fn unreadable(error: std::io::Error) -> FileError {
    format!("cannot read the file: {error}").into()
}

/// Rejects a value in which [`read`] replaced invalid bytes.
pub fn check_encoding(value: &str) -> Result<(), &'static str> {
    match value.contains(char::REPLACEMENT_CHARACTER) {
        true => Err("the file must be saved as UTF-8"),
        false => Ok(()),
    }
}

/// Numbers the lines, which may end in LF, CRLF or CR. A byte order mark is stripped from each
/// line, because several files may have been concatenated.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}')))
}

/// Rejects any format version other than `ours`.
pub fn check_version(found: Option<u64>, ours: u64) -> Result<(), String> {
    match found.map(|found| found.cmp(&ours)) {
        Some(Ordering::Equal) => Ok(()),
        Some(Ordering::Greater) => Err(format!(
            "the file is for a newer softverbs; this one reads version {ours}"
        )),
        _ => Err(format!("it must be the number {ours}")),
    }
}

/// Whether a line, with its comment removed, is `version N` or `version = N`. Fails if N is not
/// `ours`.
pub fn is_version(line: &str, ours: u64) -> Result<bool, String> {
    let is_gap = |c: char| c.is_whitespace() || c == '=';
    match line.trim().split_once(is_gap) {
        Some((word, rest)) if word.eq_ignore_ascii_case("version") => {
            let number = rest.trim_start_matches(is_gap);
            check_version(number.parse().ok(), ours)
                .map_err(|why| format!("version is {}: {why}", number.escape_debug()))?;
            Ok(true)
        }
        _ => Ok(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}é\r\n\n\u{feff}b\rc";
        let wide = |order| Vec::from_iter(text.encode_utf16().flat_map::<[u8; 2], _>(order));
        let saved = [u16::to_le_bytes, u16::to_be_bytes].map(wide);
        for bytes in [text.as_bytes(), &saved[0], &saved[1]] {
            let read = read_from(bytes, 100).unwrap();
            let expected = [(1, "é"), (2, ""), (3, "b"), (4, "c")];
            assert_eq!(Vec::from_iter(lines(&read)), expected);
        }
    }

    #[test]
    fn a_file_without_an_end_is_refused() {
        let mistake = read_from(std::io::repeat(b' '), 100).unwrap_err();
        assert_eq!(mistake.to_string(), "the file has more than 100 bytes");
    }
}
