//! `softverbs profile`.

mod devinfo;
mod import;

use std::fmt::Write as _;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use super::{Failure, say};
use softverbs_model::profile::{BUILT_IN, Profile};
use softverbs_model::text_file::{self, FileError};

/// The size limit of the input, which is far more than `ibv_devinfo -v` prints for a host full of adapters.
const LONGEST_INPUT: u64 = 64 << 20;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the built-in profiles
    #[command(after_help = "\
Example:
  softverbs profile list")]
    List,
    /// Print a profile with all its keys, as a file that --profile takes
    #[command(after_help = "\
Examples:
  softverbs profile show mlx5 > mine.toml
  softverbs profile show --sources mlx4")]
    Show {
        /// A built-in profile, or the path of a file
        #[arg(value_name = "NAME|FILE")]
        profile: String,
        /// Print a built-in profile as it is written, with the source of each figure
        #[arg(long)]
        sources: bool,
    },
    /// Make a profile from the output of `ibv_devinfo -v`, and print it
    #[command(after_help = "\
Example:
  ssh customer ibv_devinfo -v | softverbs profile import - > theirs.toml
  softverbs run --profile theirs.toml -- ./my-test")]
    Import {
        /// The text, or - for standard input
        file: PathBuf,
        /// Which of its devices to take [default: the first with an active port]
        #[arg(long, value_name = "NAME")]
        device: Option<String>,
    },
}

/// Runs the subcommand, and returns its output.
pub fn perform(action: Action) -> Result<String, Failure> {
    match action {
        Action::List => list(),
        Action::Show { profile, sources } => show(&profile, sources),
        Action::Import { file, device } => {
            let refuse = |why: FileError| Failure::Input(format!("{file:?}: {why}"));
            let text = read(&file).map_err(refuse)?;
            let imported = import::import(&text, device.as_deref()).map_err(refuse)?;
            imported.notes.into_iter().for_each(say);
            Ok(imported.file)
        }
    }
}

fn load(name: &str) -> Result<Profile, Failure> {
    name.parse()
        .map_err(|why| Failure::Input(format!("{name:?}: {why}")))
}

fn list() -> Result<String, Failure> {
    let mut text = String::new();
    for (name, _) in BUILT_IN {
        let _ = writeln!(text, "{name:20}{}", load(name)?.description);
    }
    Ok(text)
}

fn show(name: &str, with_sources: bool) -> Result<String, Failure> {
    let profile = load(name)?;
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        _ if !with_sources => Ok(profile.to_string()),
        Some((_, file)) => Ok((*file).into()),
        None => Err(Failure::Input(
            "--sources takes the name of a built-in profile".into(),
        )),
    }
}

fn read(path: &Path) -> Result<String, FileError> {
    if path != Path::new("-") {
        return text_file::read(path, LONGEST_INPUT);
    }
    if io::stdin().is_terminal() {
        say("paste the output of `ibv_devinfo -v`, and then press Ctrl-D");
    }
    text_file::read_from(io::stdin(), LONGEST_INPUT)
}
