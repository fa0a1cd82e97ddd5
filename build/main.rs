//! Builds the libraries that the `softverbs` command carries inside it.
//!
//! `cargo install` delivers only executables, and a `cdylib` cannot have named symbol versions. So
//! Cargo runs again, to compile this package as a static library, and the C compiler links that.
//! The nested build has no `cli` feature, which is what ends the recursion.

#[cfg(feature = "cli")]
mod libraries;

fn main() {
    println!("cargo::rerun-if-changed=build");
    #[cfg(feature = "cli")]
    if let Err(error) = libraries::build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}
