//! `softverbs man` and `softverbs completions`. Both are made from what `--help` says.

use std::fs;
use std::io;
use std::path::Path;

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::grammar::Cli;
use softverbs_model::profile::BUILT_IN;
use softverbs_observe::check::rule::Rule;

const NAME: &str = env!("CARGO_PKG_NAME");

pub fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut with_possible_values(Cli::command()),
        NAME,
        &mut script,
    );
    script
}

/// Adds the possible values that clap does not know, because our own parsers validate them.
fn with_possible_values(command: Command) -> Command {
    let add_values = |argument: Arg| {
        let value = argument.get_value_names().and_then(|names| names.first());
        let words: Vec<String> = match value.map_or("", |value| value.as_str()) {
            "RULE" => Rule::ALL.iter().map(Rule::to_string).collect(),
            "NAME|FILE" => BUILT_IN.iter().map(|(name, _)| (*name).into()).collect(),
            // Such as auto|shm|udp.
            value if value.contains('|') && value == value.to_lowercase() => {
                value.split('|').map(String::from).collect()
            }
            _ => return argument,
        };
        argument.value_parser(PossibleValuesParser::new(words))
    };
    command
        .mut_args(add_values)
        .mut_subcommands(with_possible_values)
}

/// Writes `softverbs.1`, and a page for each subcommand.
pub fn write_pages(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for command in commands() {
        let name = command.get_display_name().unwrap_or(NAME);
        fs::write(directory.join(format!("{name}.1")), page(&command)?)?;
    }
    Ok(())
}

/// The command, and its subcommands at any depth.
fn commands() -> Vec<Command> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let (mut unvisited, mut all) = (vec![root], Vec::new());
    while let Some(command) = unvisited.pop() {
        unvisited.extend(command.get_subcommands().cloned());
        all.push(command);
    }
    all
}

fn page(command: &Command) -> io::Result<Vec<u8>> {
    let source = format!("{NAME} {}", env!("CARGO_PKG_VERSION"));
    let man = Man::new(command.clone())
        .source(source)
        .manual("User Commands");
    let (prose, examples) = closing_text(command);
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    let mut roff = Roff::new();
    for paragraph in prose.split_terminator("\n\n") {
        roff.control("PP", []).text([roman(paragraph)]);
    }
    roff.to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }

    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    for example in examples {
        roff.text([roman(example)]);
    }
    roff.control("fi", []);
    if command.get_name() != NAME {
        roff.control("SH", ["SEE ALSO"])
            .text([bold(NAME), roman("(1)")]);
    }
    roff.to_writer(&mut page)?;
    Ok(page)
}

/// What `--help` ends with: some paragraphs, and the lines under "Example:" or "Examples:".
fn closing_text(command: &Command) -> (String, Vec<String>) {
    let text = command.get_after_help().unwrap_or_default().to_string();
    let mut lines = text.lines();
    let is_prose = |line: &&str| !matches!(*line, "Example:" | "Examples:");
    let prose = lines
        .by_ref()
        .take_while(is_prose)
        .map(|line| format!("{line}\n"));
    (
        prose.collect(),
        lines.map(|line| line.trim().into()).collect(),
    )
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// The words of the `softverbs` command in a line of shell.
    fn invocation(line: &str) -> Option<Vec<String>> {
        let start = line.find("softverbs ")?;
        let command = line[start..].split(['|', '>', '&', ')', '#']).next()?;
        shlex::split(command)
    }

    #[test]
    fn each_subcommand_has_an_example_of_itself_and_all_examples_parse() {
        let commands = commands();
        assert!(commands.len() > Cli::command().get_subcommands().count());
        for command in commands {
            let name = command.get_bin_name().unwrap_or(NAME);
            let examples = closing_text(&command).1;
            let examples: Vec<_> = examples
                .iter()
                .filter_map(|line| invocation(line))
                .collect();
            let is_of_it = |words: &Vec<String>| words.join(" ").starts_with(name);
            assert!(
                examples.iter().any(is_of_it),
                "`{name} --help` has no example"
            );
            for words in examples {
                if let Err(error) = Cli::try_parse_from(&words) {
                    panic!("{words:?}: {error}");
                }
            }
        }
    }
}
