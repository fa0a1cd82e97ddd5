//! The README's commands do what it shows, and the manual's links lead somewhere.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{Host, Process, Run, SOFTVERBS};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The lines of each of the README's code blocks in `language`.
fn blocks(language: &str) -> Vec<Vec<String>> {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    let fenced = readme.split("```").skip(1).step_by(2);
    let bodies = fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    bodies
        .map(|body| body.lines().map(String::from).collect())
        .collect()
}

/// A shell in a new user's place: `softverbs` is installed, and the examples are at hand.
fn shell(host: &Host, line: &str) -> Command {
    let _ = std::os::unix::fs::symlink(root().join("examples"), host.home().join("examples"));
    let installed = Path::new(SOFTVERBS).parent().unwrap().display();
    let mut shell = host.command("sh");
    shell.env(
        "PATH",
        format!("{installed}:{}", std::env::var("PATH").unwrap()),
    );
    shell.args(["-c", &format!("exec {line}")]);
    shell
}

#[test]
fn the_readmes_commands_succeed() {
    let host = Host::isolated();
    let mut count = 0;
    for block in blocks("sh") {
        let mut servers = Vec::new();
        for line in block {
            let command = line.split(" #").next().unwrap().trim_end();
            // Building is tested elsewhere, and waiting until a server listens replaces `sleep`.
            if ["cargo ", "pip ", "sleep "]
                .iter()
                .any(|it| command.starts_with(it))
            {
                continue;
            }
            count += 1;
            if let Some(server) = command.strip_suffix('&') {
                servers.push(shell(&host, server).start());
                servers.iter().for_each(Process::wait_until_listening);
            } else {
                shell(&host, command).succeeds();
            }
        }
        for server in servers {
            server.succeeds();
        }
    }
    assert!(count >= 2);
}

/// Addresses, keys, QP numbers and process ids differ from run to run.
fn without_chance(line: &str) -> String {
    let words = line.split_whitespace().map(|word| {
        let is_pid = word
            .strip_suffix(')')
            .is_some_and(|pid| pid.parse::<u32>().is_ok());
        if word.starts_with("0x") || is_pid {
            "*"
        } else {
            word
        }
    });
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_readmes_sessions_print_what_it_shows() {
    let host = Host::isolated();
    let sessions = blocks("console");
    assert!(!sessions.is_empty());
    for session in sessions {
        let (commands, shown): (Vec<_>, Vec<_>) =
            session.iter().partition(|line| line.starts_with("$ "));
        let outcomes = commands
            .iter()
            .map(|line| shell(&host, &line[2..]).finish());
        let printed: String = outcomes
            .map(|outcome| outcome.stdout + &outcome.stderr)
            .collect();
        let lines: Vec<_> = printed.lines().map(without_chance).collect();
        for line in shown {
            assert!(
                lines.contains(&without_chance(line)),
                "{line:?} is not in:\n{printed}"
            );
        }
    }
}

fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.lines().filter_map(|line| line.strip_prefix('#'));
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let docs = fs::read_dir(root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut pages: Vec<PathBuf> = docs
        .filter(|path| path.extension().unwrap() == "md")
        .collect();
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    for page in &pages {
        let link = format!("](docs/{})", page.file_name().unwrap().display());
        assert!(readme.contains(&link), "the README lacks {link}");
    }
    pages.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root().join(name)));
    for page in &pages {
        let text = fs::read_to_string(page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name("").join(file)
            };
            let leads =
                target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.into()));
            assert!(leads, "{} has a dead link: {link}", page.display());
        }
    }
}

#[test]
fn the_architecture_page_names_only_files_that_exist() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let quoted = page.split('`').skip(1).step_by(2);
    let paths = Vec::from_iter(quoted.filter_map(|text| {
        let (first, rest) = text.split_once('/')?;
        let source = root().join("crates").join(first).join("src");
        (!first.is_empty() && source.exists()).then(|| source.join(rest))
    }));
    assert!(paths.len() > 50, "{paths:?}");
    let missing = Vec::from_iter(paths.iter().filter(|path| !path.exists()));
    assert!(missing.is_empty(), "{missing:?}");
}
