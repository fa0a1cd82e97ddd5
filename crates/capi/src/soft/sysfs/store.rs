//! Keeps trees on disk, where descriptors and working directories can point into them.
//!
//! A tree is named by a hash of its contents, so all processes with one configuration share it. They take
//! no lock: each node appears whole, and a process that finds one missing writes it. Nothing here needs to
//! be kept or cleaned up, since a deleted tree is written again, and unused trees are removed.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::tree::{SysfsNode, SysfsTree};
use softverbs_os::{check_file_size, random};

/// A file whose time says when the tree was last found complete.
const STAMP: &str = "checked";
/// How long a tree counts as complete after that. Cleaners of `/tmp` remove old files one by one.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// Trees that have been unused this long are dropped, but for the latest few.
const UNUSED_AFTER: Duration = Duration::from_secs(300);
const ALWAYS_KEPT: usize = 8;

/// The root of `tree` in the directory `place`. Equal trees with different `scope`s are kept apart.
pub fn root_of(directory: &Path, tree: &SysfsTree, scope: impl Hash) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (tree, scope).hash(&mut hasher);
    let root = directory.join(format!("{:016x}", hasher.finish()));
    if age(&root.join(STAMP)).is_none_or(|age| age > TRUSTED_FOR) {
        complete(&root, tree)?;
        drop_unused(directory);
    }
    Ok(root)
}

/// Gives files under `root` the text that they have in `changes`.
pub fn overwrite(root: &Path, changes: &SysfsTree) -> io::Result<()> {
    changes
        .0
        .iter()
        .try_for_each(|(path, node)| make(root, &root.join(path), node))
}

/// Removes unused trees and ledgers. A failure is ignored, since another process may be doing the same.
fn drop_unused(directory: &Path) {
    let paths = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    // Replacing its stamp sets the time of a root.
    let mut paths: Vec<_> = paths.filter_map(|path| Some((age(&path)?, path))).collect();
    paths.sort();
    for (age, path) in paths.into_iter().skip(ALWAYS_KEPT) {
        if age > UNUSED_AFTER {
            let _ = fs::remove_file(path.join(STAMP));
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
}

fn complete(root: &Path, tree: &SysfsTree) -> io::Result<()> {
    for (path, node) in &tree.0 {
        let path = root.join(path);
        if fs::symlink_metadata(&path).is_err() {
            make(root, &path, node)?;
        }
    }
    replace(root, &root.join(STAMP), "")
}

fn make(root: &Path, path: &Path, node: &SysfsNode) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    match node {
        SysfsNode::Directory => fs::create_dir_all(path),
        SysfsNode::Line(text) => replace(root, path, text),
        // Absolute, because tools that follow links by hand would take `..` out of the tree.
        SysfsNode::Link(target) => match symlink(root.join(target), path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other,
        },
    }
}

/// Gives a file under `root` a new line of text, in one step.
fn replace(root: &Path, path: &Path, text: &str) -> io::Result<()> {
    check_file_size(text.len() as u64 + 1)?;
    let draft = root.join(format!("draft-{:x}", random()));
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o444)
        .open(&draft)?;
    let written = file.write_all(format!("{text}\n").as_bytes());
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// How far a time is from now. It may lie in the future, if the clock was set back.
fn age(path: &Path) -> Option<Duration> {
    let modified = fs::symlink_metadata(path).ok()?.modified().ok()?;
    Some(
        SystemTime::now()
            .duration_since(modified)
            .unwrap_or_else(|ahead| ahead.duration()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree() -> SysfsTree {
        SysfsTree(vec![("a/b".into(), SysfsNode::Line("text".into()))])
    }

    fn leave_unused(root: &Path, time: Duration) {
        for path in [&root.join(STAMP), root] {
            File::open(path)
                .unwrap()
                .set_modified(SystemTime::now() - time)
                .unwrap();
        }
    }

    #[test]
    fn what_a_cleaner_removed_comes_back() {
        let directory = tempfile::tempdir().unwrap();
        let root = root_of(directory.path(), &tree(), ()).unwrap();
        fs::remove_file(root.join("a/b")).unwrap();
        leave_unused(&root, 2 * TRUSTED_FOR);

        assert_eq!(root_of(directory.path(), &tree(), ()).unwrap(), root);
        assert_eq!(fs::read_to_string(root.join("a/b")).unwrap(), "text\n");
    }

    #[test]
    fn only_long_unused_trees_are_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let count = || fs::read_dir(&directory).unwrap().count();
        let roots: Vec<_> = (0..20)
            .map(|scope| root_of(directory.path(), &tree(), scope).unwrap())
            .collect();
        assert_eq!(count(), 20);

        roots
            .iter()
            .for_each(|root| leave_unused(root, 2 * UNUSED_AFTER));
        let used = root_of(directory.path(), &tree(), 0).unwrap();
        assert_eq!(count(), ALWAYS_KEPT);
        assert!(used.join("a/b").exists());
    }
}
