//! The suppressions file: findings that a user has seen and accepts.
//!
//! ```text
//! version 1
//! # rule, then a function, source file or library anywhere in the finding's stacks
//! overlapping-buffers pp_post_recv
//! * libvendor.so*
//! ```

use std::collections::HashSet;
use std::path::Path;

use super::finding::{Finding, StackFrame};
use super::frames::{file_name, without_parameters};
use super::rule::Rule;
use softverbs_model::text::matches_wildcard;
use softverbs_model::text_file::{self, FileError};
use softverbs_os::symbols::demangle;

const VERSION: u64 = 1;
const LONGEST_FILE: u64 = 16 << 20;

/// The entries of a file. Each has a rule (`None` for any rule) and a pattern.
#[derive(Clone, Debug, Default)]
pub struct Suppressions(Vec<(Option<Rule>, String)>);

impl Suppressions {
    pub fn read(path: &Path) -> Result<Self, FileError> {
        Self::parse(&text_file::read(path, LONGEST_FILE)?)
    }

    /// A version line is accepted anywhere, because several files may have been concatenated.
    fn parse(text: &str) -> Result<Self, FileError> {
        let (mut entries, mut has_version) = (Vec::new(), false);
        for (number, line) in text_file::lines(text) {
            let (line, refuse) = (without_comment(line), |why| FileError::at(number, why));
            match text_file::is_version(line, VERSION).map_err(refuse)? {
                true => has_version = true,
                false if line.is_empty() => {}
                false if has_version => entries.push(entry(line).map_err(refuse)?),
                false => {
                    return Err(refuse(format!(
                        "the file must begin with `version {VERSION}`, and not with {line:?}"
                    )));
                }
            }
        }
        Ok(Self(entries))
    }

    pub fn covers(&self, finding: &Finding) -> bool {
        let frames = || finding.stacks.iter().flat_map(|stack| &stack.frames);
        self.0.iter().any(|(rule, pattern)| {
            rule.is_none_or(|rule| rule.name() == finding.rule)
                && (pattern == "*" || frames().any(|frame| matches_frame(pattern, frame)))
        })
    }

    /// Generates a suppressions file that covers `findings`.
    pub fn generate(findings: &[Finding]) -> String {
        let mut text = format!("version {VERSION}\n");
        let is_unfit = |c: char| c.is_control() || matches!(c, '#' | char::REPLACEMENT_CHARACTER);
        let literal = |name: &str| name.replace(is_unfit, "*");
        let mut entries = HashSet::new();
        for finding in findings {
            let name = finding.blamed_frame().and_then(|frame| {
                let module = Some(file_name(&frame.module)).filter(|name| !name.is_empty());
                frame.function.as_deref().map(without_parameters).or(module)
            });
            let entry = format!(
                "\n{} {}\n",
                literal(&finding.rule),
                literal(name.unwrap_or("*"))
            );
            if entries.insert(entry.clone()) {
                text += &format!("\n# {}{entry}", literal(&finding.message));
            }
        }
        text
    }
}

fn entry(line: &str) -> Result<(Option<Rule>, String), String> {
    let (rule, pattern) = (line.split_once(char::is_whitespace))
        .ok_or_else(|| format!("expected a rule, a space and a pattern, and found {line:?}"))?;
    let (rule, pattern) = (
        (rule != "*").then(|| rule.parse()).transpose()?,
        pattern.trim(),
    );
    text_file::check_encoding(pattern)?;
    let unquoted = |quote| pattern.strip_prefix(quote)?.strip_suffix(quote);
    Ok((
        rule,
        unquoted('"').or(unquoted('\'')).unwrap_or(pattern).into(),
    ))
}

/// Strips a comment. A `#` inside a word does not start one, because C++ lambdas have it in their
/// names.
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

/// Whether the pattern matches the frame's function, source file, source line or module.
fn matches_frame(pattern: &str, frame: &StackFrame) -> bool {
    let is_function = |name| {
        matches_wildcard(pattern, name)
            || matches_wildcard(pattern, without_parameters(name))
            || pattern.starts_with("_Z") && demangle(pattern) == name
    };
    let is_source = |file: &str| match (pattern.rsplit_once(':'), frame.line) {
        (Some((path, number)), Some(line)) if number.parse() == Ok(line) => {
            matches_path(path, file)
        }
        _ => matches_path(pattern, file),
    };
    frame.function.as_deref().is_some_and(is_function)
        || frame.file.as_deref().is_some_and(is_source)
        || matches_path(pattern, &frame.module)
}

/// A pattern with a `/` may start at any directory of the path. Any other is matched against the
/// whole path or the file name, so that `pool_*` does not match `pool_tests/a.c`.
fn matches_path(pattern: &str, path: &str) -> bool {
    let mut ends = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
    matches_wildcard(pattern, path)
        || match pattern.contains('/') {
            true => ends.any(|end| matches_wildcard(pattern.trim_start_matches("./"), end)),
            false => matches_wildcard(pattern, file_name(path)),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_named_as_a_finding_shows_it() {
        let frame = StackFrame {
            function: Some("Pool::grow(int)".into()),
            file: Some("/home/me/pool_tests/src/grow.cc".into()),
            line: Some(45),
            module: "/usr/lib/libpool.so.1".into(),
            offset: 0,
        };
        for (pattern, expected) in [
            ("Pool::grow", true),
            ("Pool::grow(int)", true),
            ("_ZN4Pool4growEi", true),
            ("grow.cc", true),
            ("src/grow.cc", true),
            ("./src/*", true),
            ("src/grow.cc:45", true),
            ("/home/*.cc", true),
            ("libpool.so*", true),
            ("grow.cc:46", false),
            ("rc/grow.cc", false),
            ("pool_*", false),
        ] {
            assert_eq!(matches_frame(pattern, &frame), expected, "{pattern}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_typed() {
        let text = "# ours\r\n Version  1\r\n\r\nLEAK\tf::{lambda#1} # why\rversion = 1\n* \"é.c\"";
        let expected = [
            (Some(Rule::Leak), "f::{lambda#1}".into()),
            (None, "é.c".into()),
        ];
        assert_eq!(Suppressions::parse(text).unwrap().0, expected);
    }

    #[test]
    fn a_bad_line_is_refused_by_its_number() {
        for (text, cause) in [
            ("leak main", "line 1: the file must begin with `version 1`"),
            (
                "\nversion 2",
                "line 2: version is 2: the file is for a newer softverbs",
            ),
            (
                "version one",
                "line 1: version is one: it must be the number 1",
            ),
            (
                "version 1\nleak:main",
                "line 2: expected a rule, a space and a pattern",
            ),
            (
                "version 1\n\nleek main",
                "line 3: no rule is named \"leek\"",
            ),
            (
                "version 1\nleak caf\u{fffd}.c",
                "line 2: the file must be saved as UTF-8",
            ),
        ] {
            let why = Suppressions::parse(text).unwrap_err().to_string();
            assert!(why.starts_with(cause), "{why}");
        }
    }
}
