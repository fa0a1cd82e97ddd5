//! `softverbs check`: runs a command with the checker on, and shows what its processes find.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use tempfile::NamedTempFile;

use super::Failure;
use super::environment::Environment;
use super::options::DeviceOptions;
use super::report::{self, FOUND_ERRORS, Findings};
use super::require::{self, RequireFlags};
use crate::check::options::{self, Options};
use crate::check::render::Style;
use crate::check::rule::Rule;

/// Which findings count. Each flag takes the place of its variable.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Checker options")]
pub struct PolicyFlags {
    /// Drop the findings of a rule [env: SOFTVERBS_ALLOW]
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<Rule>,
    /// Make the findings of a rule errors [env: SOFTVERBS_DENY]
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    deny: Vec<Rule>,
    /// Drop the findings that this file names [env: SOFTVERBS_SUPPRESSIONS]
    #[arg(long, value_name = "FILE")]
    suppressions: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Checker options")]
pub struct CheckFlags {
    /// Also write the findings as JSON Lines; %p stands for the process id [env: SOFTVERBS_REPORT]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Abort a process at its first error, for a debugger or a core dump [env: SOFTVERBS_ABORT]
    #[arg(long)]
    abort: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub type Variables = Vec<(&'static str, OsString)>;

impl PolicyFlags {
    /// The variables that turn the checker on with these flags.
    pub fn variables(&self) -> Variables {
        let mut variables = vec![(options::CHECK, "1".into())];
        for (name, rules) in [(options::ALLOW, &self.allow), (options::DENY, &self.deny)] {
            let names: Vec<_> = rules.iter().map(|rule| rule.name()).collect();
            variables.extend((!names.is_empty()).then(|| (name, names.join(",").into())));
        }
        variables.extend(
            self.suppressions
                .clone()
                .map(|path| (options::SUPPRESSIONS, path.into())),
        );
        variables
    }
}

/// The checker's options and variables, if `given` or else the environment turns it on. Paths are
/// made absolute, since programs change directory.
pub fn resolve(given: &Variables) -> Result<Option<(Options, Variables)>, Failure> {
    let lookup = |name: &str| {
        let found = given.iter().find(|(other, _)| *other == name);
        found
            .map(|(_, value)| value.clone())
            .or_else(|| std::env::var_os(name))
    };
    let Some(chosen) = Options::from_variables(lookup).map_err(Failure::Option)? else {
        return Ok(None);
    };
    let value = |name| Some((name, lookup(name).filter(|value| !value.is_empty())?));
    let path = |name| Some((name, std::path::absolute(value(name)?.1).ok()?.into()));
    let plain = [
        options::CHECK,
        options::ALLOW,
        options::DENY,
        options::ABORT,
    ]
    .map(value);
    let paths = [options::REPORT, options::SUPPRESSIONS].map(path);
    Ok(Some((
        chosen,
        plain.into_iter().chain(paths).flatten().collect(),
    )))
}

pub fn run(
    device: &DeviceOptions,
    require: &RequireFlags,
    flags: &CheckFlags,
    command: &[OsString],
) -> Result<i32, Failure> {
    let mut given = flags.policy.variables();
    given.extend(
        flags
            .report
            .clone()
            .map(|path| (options::REPORT, path.into())),
    );
    given.extend(flags.abort.then(|| (options::ABORT, "1".into())));
    let environment = Environment::prepare(device, &given, None)?;
    environment
        .checker
        .as_ref()
        .map_or(Ok(()), prepare_report)?;

    let mut collector =
        NamedTempFile::with_prefix("softverbs-check-").map_err(Failure::Collector)?;
    let mut child = environment.command(command);
    child.env(options::COLLECTOR, collector.path());

    let (style, mut shown, mut unread) =
        (Style::of(&io::stderr()), Findings::default(), Vec::new());
    let mut show = || {
        let _ = collector.read_to_end(&mut unread);
        let whole = unread
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |at| at + 1);
        for finding in
            report::lines(unread.drain(..whole).as_slice()).filter_map(|(_, finding)| finding.ok())
        {
            let text = style.finding(&finding);
            if shown.add(finding) {
                let _ = io::stderr().write_all(text.as_bytes());
            }
        }
    };
    let finished = require::watch(require, &mut child, &mut show)?;
    show();

    // The counts have grown since the lines were shown.
    let mut all = Findings::default();
    match fs::read(collector.path()) {
        Ok(text) => report::lines(&text)
            .filter_map(|(_, finding)| finding.ok())
            .for_each(|finding| _ = all.add(finding)),
        Err(_) => all = shown,
    }
    drop(collector);
    let _ = io::stderr().write_all(style.summary(&all.0).as_bytes());
    finished.complain();
    Ok(if all.has_errors() {
        FOUND_ERRORS
    } else {
        finished.end()
    })
}

/// Empties a report that all processes share. For one with `%p`, checks that it can be made.
fn prepare_report(chosen: &Options) -> Result<(), Failure> {
    let Some((pattern, ours)) = chosen
        .report
        .as_ref()
        .zip(chosen.report_of(std::process::id()))
    else {
        return Ok(());
    };
    let made = match *pattern == ours {
        true => File::create(pattern).map(drop),
        false => tempfile::tempfile_in(ours.parent().unwrap_or(&ours)).map(drop),
    };
    made.map_err(|error| Failure::Option(format!("cannot write the report {pattern:?}: {error}")))
}
