//! A directory for the files of the emulated sysfs, which only this user can enter.
//!
//! It does not exist until a program looks at sysfs, and may be deleted at any time.

use std::env;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};
use rustix::io::{Errno, Result};

use super::socket::user;

/// The paths that the directory may have, in order of preference.
pub fn places() -> impl Iterator<Item = PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let parents = [
        variable("TMPDIR"),
        Some("/tmp".into()),
        Some("/dev/shm".into()),
        variable("XDG_RUNTIME_DIR"),
        variable("HOME").map(|home| home.join(".cache")),
    ];
    let name = format!("softverbs-sysfs-{}", user());
    parents
        .into_iter()
        .flatten()
        .map(move |parent| parent.join(&name))
}

/// Creates the directory at `place` if it is missing, and [checks](check) it.
pub fn make(place: &Path) -> Result<()> {
    match rustix::fs::mkdir(place, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => check(place),
        error => error,
    }
}

/// Fails unless `place` is a directory that belongs to this user and that nobody else can access.
pub fn check(place: &Path) -> Result<()> {
    let found = rustix::fs::lstat(place)?;
    let is_private = found.st_uid == user() && found.st_mode & 0o077 == 0;
    (FileType::from_raw_mode(found.st_mode).is_dir() && is_private)
        .then_some(())
        .ok_or(Errno::ACCESS)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_directory_that_others_could_have_filled_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let [place, link] = ["place", "link"].map(|name| parent.path().join(name));
        assert_eq!([make(&place), make(&place)], [Ok(()); 2]);

        symlink(&place, &link).unwrap();
        assert_eq!(make(&link), Err(Errno::ACCESS));
        fs::set_permissions(&place, PermissionsExt::from_mode(0o777)).unwrap();
        assert_eq!(make(&place), Err(Errno::ACCESS));
    }
}
