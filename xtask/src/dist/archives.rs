//! The tarball and the `.deb`. Both hold the same tree, which belongs under a prefix such as `/usr`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use tempfile::TempDir;

use super::notices;
use crate::toolchain::{Arch, GLIBC};
use crate::tools::{self, write};

const DOCUMENTS: &str = "share/doc/softverbs";
const MANUAL: &str = "share/man/man1";
/// Debian's zsh looks in another place than zsh does elsewhere.
const ZSH: (&str, &str) = ("share/zsh/site-functions", "share/zsh/vendor-completions");

const DESCRIPTION: &str = "\
RDMA verbs stack in software
 softverbs runs unmodified libibverbs and librdmacm programs with no adapter,
 kernel module or root: over shared memory on one host, and RoCEv2 between
 hosts. It checks requests as an adapter does, and says what a program did wrong.
 .
 It leaves the system's RDMA libraries alone.";

/// The files that both archives hold, except the executable.
pub struct Contents {
    tree: TempDir,
    version: String,
    /// The modification time of every file, in seconds since 1970.
    time: String,
}

impl Contents {
    /// `softverbs` is an executable that runs here.
    pub fn gather(softverbs: &Path, time: &str) -> Result<Self> {
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        let tree = TempDir::new()?;
        let write = |path: &str, text: String| write(&tree.path().join(path), text);
        let ask = |arguments: &[&str]| tools::output(Command::new(softverbs).args(arguments));

        write("include/softverbs.h", ask(&["header"])?)?;
        for (shell, path) in [
            ("bash", "share/bash-completion/completions/softverbs"),
            ("fish", "share/fish/vendor_completions.d/softverbs.fish"),
            ("zsh", &format!("{}/_softverbs", ZSH.0)),
        ] {
            write(path, ask(&["completions", shell])?)?;
        }
        tools::run(
            Command::new(softverbs)
                .arg("man")
                .arg(tree.path().join(MANUAL)),
        )?;

        let documents = "ls-files README.md CHANGELOG.md CONTRIBUTING.md LICENSE-* docs examples";
        for path in tools::output(Command::new("git").args(documents.split(' ')))?.lines() {
            write(&format!("{DOCUMENTS}/{path}"), fs::read_to_string(path)?)?;
        }
        write(&format!("{DOCUMENTS}/{}", notices::FILE), notices::write()?)?;

        let version = ask(&["--version"])?;
        let version = version.split_whitespace().nth(1).context("no version")?;
        Ok(Self {
            tree,
            version: version.into(),
            time: time.into(),
        })
    }

    pub fn notices(&self) -> PathBuf {
        self.tree.path().join(DOCUMENTS).join(notices::FILE)
    }

    pub fn tarball(&self, executable: &Path, arch: Arch, directory: &Path) -> Result<PathBuf> {
        let name = format!("softverbs-{}-{}-linux", self.version, arch.name);
        let (stage, tarball) = (TempDir::new()?, directory.join(format!("{name}.tar.gz")));
        self.lay_out(executable, &stage.path().join(&name))?;
        let mut tar = Command::new("tar");
        tar.args([
            "--create",
            "--gzip",
            "--sort=name",
            "--owner=root:0",
            "--group=root:0",
        ]);
        tar.arg(format!("--mtime=@{}", self.time));
        tools::run(
            tar.arg("--file")
                .arg(&tarball)
                .arg(name)
                .current_dir(&stage),
        )?;
        Ok(tarball)
    }

    pub fn deb(&self, executable: &Path, arch: Arch, directory: &Path) -> Result<PathBuf> {
        // To dpkg, a `~` marks a version that comes before the release.
        let version = self.version.replacen('-', "~", 1);
        let stage = TempDir::new()?;
        let (root, usr) = (stage.path().join("root"), stage.path().join("root/usr"));
        self.lay_out(executable, &usr)?;
        fs::rename(usr.join(ZSH.0), usr.join(ZSH.1))?;
        tools::run(Command::new("gzip").arg("-9nr").arg(usr.join(MANUAL)))?;
        let copyright = fs::read_to_string("LICENSE-MIT")?
            + "\nAt your option, the Apache License 2.0 applies instead: see\n\
               /usr/share/common-licenses/Apache-2.0. LICENSE-THIRD-PARTY, beside this\n\
               file, has the licences of the code that others wrote.\n";
        write(&usr.join(DOCUMENTS).join("copyright"), copyright)?;

        let size = tools::output(
            Command::new("du")
                .args(["-sk", "--apparent-size"])
                .arg(&usr),
        )?;
        let size = size.split_whitespace().next().context("no size")?;
        let control = format!(
            "Package: softverbs\n\
             Version: {version}\n\
             Architecture: {}\n\
             Maintainer: The softverbs contributors\n\
             Installed-Size: {size}\n\
             Depends: libc6 (>= {GLIBC}), libgcc-s1 | libgcc1\n\
             Suggests: ibverbs-utils, perftest\n\
             Section: net\n\
             Priority: optional\n\
             Description: {DESCRIPTION}\n",
            arch.debian
        );
        write(&root.join("DEBIAN/control"), control)?;

        let deb = directory.join(format!("softverbs_{version}_{}.deb", arch.debian));
        let mut dpkg = Command::new("dpkg-deb");
        // Ubuntu's would choose zstd, which older systems cannot unpack.
        dpkg.args(["--root-owner-group", "-Zxz", "--build"]);
        tools::run(
            dpkg.arg(root)
                .arg(&deb)
                .env("SOURCE_DATE_EPOCH", &self.time),
        )?;
        Ok(deb)
    }

    fn lay_out(&self, executable: &Path, prefix: &Path) -> Result<()> {
        let installed = prefix.join("bin/softverbs");
        tools::run(
            Command::new("install")
                .arg("-D")
                .arg(executable)
                .arg(installed),
        )?;
        tools::run(
            Command::new("cp")
                .arg("-rT")
                .arg(self.tree.path())
                .arg(prefix),
        )
    }
}

/// Writes `SHA256SUMS`.
pub fn write_checksums(directory: &Path, files: &[&Path]) -> Result<()> {
    let mut sha256sum = Command::new("sha256sum");
    sha256sum.args(files.iter().filter_map(|file| file.file_name()));
    write(
        &directory.join("SHA256SUMS"),
        tools::output(sha256sum.current_dir(directory))?,
    )
}
