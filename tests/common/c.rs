//! Compiles C test programs, against the headers in `tests/include` and our own library.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::Run;

/// Compiles and links one program, unless it is up to date, and returns its path.
///
/// `arguments` are the compiler's: C files, relative to the package's root, and any flags. The
/// program is rebuilt when they change, or a C file or header in the directory of one of the files.
#[track_caller]
pub fn compile(name: &str, arguments: &[&str]) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c").join(name);
    fs::create_dir_all(&directory).expect("a directory for the program");
    let (program, stamp) = (directory.join(name), directory.join("stamp"));

    let mut cc = Command::new(env::var_os("CC").unwrap_or_else(|| OsString::from("cc")));
    cc.current_dir(root).arg("-o").arg(&program);
    cc.args([
        "-std=gnu11",
        "-g",
        "-Wall",
        "-pthread",
        "-isystem",
        "tests/include",
    ]);
    cc.args(arguments).arg("-Wl,--as-needed");
    cc.arg(shared_object()).arg("-ldl");

    let mut hasher = DefaultHasher::new();
    (cc.get_program(), arguments).hash(&mut hasher);
    for input in inputs(root, arguments) {
        fs::read(input).expect("a source file").hash(&mut hasher);
    }
    let hash = hasher.finish().to_string();

    // Tests run at once, in threads and in processes.
    let lock = File::create(directory.join("lock")).expect("a lock file");
    lock.lock().expect("the lock");
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&hash) {
        let _ = fs::remove_file(&stamp);
        eprint!("{}", cc.succeeds().stderr);
        fs::write(&stamp, hash).expect("a stamp");
    }
    program
}

fn inputs(root: &Path, arguments: &[&str]) -> Vec<PathBuf> {
    // A program records the versions of the symbols that it uses.
    let mut inputs = vec![root.join("crates/libraries/c/exports.map")];
    for source in arguments.iter().filter(|argument| argument.ends_with(".c")) {
        let source = root.join(source);
        let siblings = fs::read_dir(source.parent().expect("a directory"));
        let siblings = siblings.expect("a source directory").flatten();
        let paths = siblings.map(|sibling| sibling.path());
        inputs.extend(paths.filter(|path| path.extension().is_some_and(|e| e == "c" || e == "h")));
    }
    inputs.sort();
    inputs.dedup();
    inputs
}

/// The library under test, where its build left it.
pub fn shared_object() -> PathBuf {
    Path::new(softverbs_libraries::DIRECTORY).join("libibverbs.so.1")
}
