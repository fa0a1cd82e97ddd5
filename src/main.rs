//! The `softverbs` command.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    softverbs::cli_main()
}
