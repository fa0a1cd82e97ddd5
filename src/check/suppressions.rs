//! The suppressions file: findings that a user has seen and accepts.
//!
//! ```text
//! version 1
//! # rule, then a function, source file or library anywhere in the finding's stacks
//! overlapping-buffers pp_post_recv
//! * libvendor.so*
//! ```

use std::path::Path;

use super::finding::{Finding, Frame, file_name, without_parameters};
use super::rule::Rule;

const HEADER: &str = "version 1";

#[derive(Clone, Debug, Default)]
pub struct Suppressions(Vec<(Option<Rule>, String)>);

impl Suppressions {
    pub fn read(path: &Path) -> Result<Self, String> {
        let bytes =
            std::fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
        Self::parse(&decode(&bytes)).map_err(|(line, why)| format!("{path:?}, line {line}: {why}"))
    }

    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).map(without_comment).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty());
        if let Some((first, number)) = lines.next() {
            let words: Vec<_> = first.split_whitespace().collect();
            if !words.join(" ").eq_ignore_ascii_case(HEADER) {
                return Err((number, format!("expected {HEADER:?}, and found {first:?}")));
            }
        }
        let entry = |line: &str| {
            let Some((rule, pattern)) = line.split_once(char::is_whitespace) else {
                return Err(format!(
                    "expected a rule, a space and a pattern, and found {line:?}"
                ));
            };
            if pattern.contains('\u{fffd}') {
                return Err("the pattern is not UTF-8".into());
            }
            let rule = (rule != "*").then(|| rule.parse()).transpose()?;
            Ok((rule, pattern.trim().into()))
        };
        let entries = lines.map(|(line, number)| entry(line).map_err(|why| (number, why)));
        entries.collect::<Result<_, _>>().map(Self)
    }

    pub fn covers(&self, finding: &Finding) -> bool {
        let frames = || finding.stacks.iter().flat_map(|stack| &stack.frames);
        self.0.iter().any(|(rule, pattern)| {
            rule.is_none_or(|rule| rule.name() == finding.rule)
                && (pattern == "*" || frames().flat_map(names).any(|name| matches(pattern, name)))
        })
    }

    /// The text of a file that covers `findings`.
    #[cfg(feature = "cli")]
    pub fn generate(findings: &[Finding]) -> String {
        let mut text = format!("{HEADER}\n");
        let literal = |name: &str| name.replace(|c: char| c.is_control() || c == '#', "*");
        for finding in findings {
            let name = finding.culprit().first().and_then(|frame| {
                let module = Some(file_name(&frame.module)).filter(|name| !name.is_empty());
                frame.function.as_deref().map(without_parameters).or(module)
            });
            let entry = format!(
                "\n{} {}\n",
                literal(&finding.rule),
                literal(name.unwrap_or("*"))
            );
            if !text.contains(&entry) {
                text += &format!("\n# {}{entry}", literal(&finding.message));
            }
        }
        text
    }
}

/// Windows saves text as UTF-16, and then marks it so.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into(),
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

/// A `#` inside a word is part of it, as in the names of C++ lambdas.
fn without_comment(line: &str) -> &str {
    let begins_word = |at: &usize| {
        line[..*at]
            .chars()
            .next_back()
            .is_none_or(char::is_whitespace)
    };
    let comment = line.match_indices('#').map(|(at, _)| at).find(begins_word);
    line[..comment.unwrap_or(line.len())].trim()
}

fn names(frame: &Frame) -> impl Iterator<Item = &str> {
    let function = frame
        .function
        .iter()
        .flat_map(|name| [name, without_parameters(name)]);
    let paths = frame.file.iter().chain([&frame.module]);
    function.chain(paths.flat_map(|path| [path, file_name(path)]))
}

/// `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last));
    let after = |text| {
        middle
            .split('*')
            .try_fold(text, |text: &str, part| Some(text.split_once(part)?.1))
    };
    inner.and_then(after).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, text, expected) in [
            ("pool_*", "pool_init", true),
            ("*_init", "pool_init", true),
            ("p*l*i*t", "pool_init", true),
            ("pool", "pool_init", false),
            ("ab*ba", "aba", false),
            ("a*c*b*d", "abcd", false),
            ("p.ol", "pool", false),
        ] {
            assert_eq!(matches(pattern, text), expected, "{pattern} on {text}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}# ours\r\n Version  1\r\n\r\nLEAK\tf::{lambda#1} # why\r* é.c";
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let entries = Suppressions::parse(&decode(bytes)).unwrap().0;
            assert_eq!(
                entries,
                [
                    (Some(Rule::Leak), "f::{lambda#1}".into()),
                    (None, "é.c".into())
                ]
            );
        }
    }

    #[test]
    fn a_bad_line_is_refused_by_its_number() {
        for (text, line, cause) in [
            ("leak main", 1, "expected \"version 1\""),
            ("\nversion 2", 2, "found \"version 2\""),
            ("version 1\nleak:main", 2, "a rule, a space and a pattern"),
            ("version 1\n\nleek main", 3, "no rule is named \"leek\""),
        ] {
            let (number, why) = Suppressions::parse(text).unwrap_err();
            assert!(number == line && why.contains(cause), "{number}: {why}");
        }
    }
}
