//! `--try` of `cargo xtask dist` and `registry`: installs in each way, and runs the stock ping-pong.
//!
//! All of it happens in a temporary directory, with an empty environment and a home that cannot be
//! written. If we are root, it is done as `nobody`.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::Files;
use super::wheel::MANYLINUX;
use crate::toolchain::{Arch, GLIBC, RUST};
use crate::{aarch64, conda, packages, pair, python, registry, tools};

const NOBODY: u32 = 65534;
const SYSTEM_PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";
const PING_PONG: &str = "ibv_rc_pingpong";
/// Cargo and pip need these variables to reach their registries through a proxy.
const NETWORK: [&str; 6] = [
    "https_proxy",
    "HTTPS_PROXY",
    "CARGO_HTTP_CAINFO",
    "SSL_CERT_FILE",
    "PIP_CERT",
    "PIP_INDEX_URL",
];
/// With the pytest plugin, the first test passes and the second fails.
const SUITE: &str = "import verbs
def test_fault(softverbs_faults):
    softverbs_faults.arm('call=ibv_reg_mr')
    assert verbs.register() != 0
def test_mistake():
    verbs.make_mistake()
";

pub fn prebuilt(x86_64: &Files, aarch64: Option<&Files>) -> Result<()> {
    packages::install(packages::TRIAL)?;
    let user = User::with_tools(&[Arch::X86_64.sysroot_package(), "rdma-core".into()])?;
    let untarred = user
        .untar(&x86_64.tarball, "tarball")?
        .join("bin/softverbs");
    attempt("The wheel", || {
        user.pip_install("wheel", user.copy_in(&x86_64.wheel)?.as_ref())
    })?;
    attempt("The tarball", || user.ping_pong_under(&untarred))?;
    attempt("The .deb", || user.deb(&x86_64.deb))?;
    attempt("env --prefix", || user.prefix(&untarred))?;
    attempt(&format!("The tarball, on glibc {GLIBC}"), || {
        user.old_glibc(&untarred)
    })?;
    let Some(aarch64) = aarch64 else {
        return Ok(());
    };
    packages::install(packages::AARCH64)?;
    let debian = user.path("given/arm64");
    packages::unpack_foreign(&["ibverbs-utils"], Arch::AARCH64.debian, &debian)?;
    attempt("The aarch64 wheel, under qemu-user", || {
        user.emulated(&user.foreign_wheel(&aarch64.wheel)?, &debian)
    })?;
    attempt("The aarch64 tarball, under qemu-user", || {
        user.emulated(&user.untar(&aarch64.tarball, "aarch64")?, &debian)
    })
}

/// A way to install from the source.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Source {
    /// `cargo install`, from the local registry
    Registry,
    /// `cargo install --git`, of the last commit
    Git,
    /// `pip install git+URL`, of the last commit
    Pip,
}

pub fn from_source(registry: &Path, sources: &[Source]) -> Result<()> {
    packages::install(packages::TRIAL)?;
    let user = User::with_tools(&[format!("rust={RUST}")])?;
    let url = user.clone_repository()?;
    sources.iter().try_for_each(|source| match source {
        Source::Registry => attempt("cargo install, from a local registry", || {
            user.registry(registry)
        }),
        Source::Git => attempt("cargo install --git", || {
            user.cargo_install("from-git", &["--git", &url, "softverbs"])
        }),
        Source::Pip => attempt("pip install git+URL", || {
            user.pip_install("from-pip", format!("git+{url}").as_ref())
        }),
    })
}

fn attempt(way: &str, trial: impl FnOnce() -> Result<()>) -> Result<()> {
    println!("\n# {way}");
    trial().with_context(|| format!("this way of installing fails: {way}"))
}

/// An ordinary user, who knows nothing of the checkout.
struct User {
    directory: TempDir,
    is_nobody: bool,
}

impl User {
    /// A user who has these conda-forge packages.
    fn with_tools(tools: &[String]) -> Result<Self> {
        let user = Self {
            directory: TempDir::with_prefix("softverbs-try-")?,
            is_nobody: rustix::process::geteuid().is_root(),
        };
        conda::provide(&user.path("tools"), tools)?;
        for (name, mode) in [
            ("", 0o755),
            ("given", 0o755),
            ("home", 0o555),
            ("own", 0o755),
        ] {
            fs::create_dir_all(user.path(name))?;
            fs::set_permissions(user.path(name), Permissions::from_mode(mode))?;
        }
        if user.is_nobody {
            chown(user.path("own"), Some(NOBODY), Some(NOBODY))?;
        }
        Ok(user)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A path that the user can write to.
    fn own(&self, name: &str) -> PathBuf {
        self.path("own").join(name)
    }

    /// Copies a file to where the user can read it.
    fn copy_in(&self, file: &Path) -> Result<PathBuf> {
        let copy = self
            .path("given")
            .join(file.file_name().context("no name")?);
        fs::copy(file, &copy)?;
        Ok(copy)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.own("")).env_clear();
        command
            .env("PATH", SYSTEM_PATH)
            .env("HOME", self.path("home"));
        command.env("TMPDIR", self.own(""));
        command.env("SOFTVERBS_FABRIC", format!("xtask-{}", process::id()));
        if self.is_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn untar(&self, archive: &Path, name: &str) -> Result<PathBuf> {
        tools::run(self.command("mkdir").arg(name))?;
        let mut tar = self.command("tar");
        tar.arg("-xzf").arg(self.copy_in(archive)?);
        tools::run(tar.args(["--strip-components=1", "-C", name]))?;
        Ok(self.own(name))
    }

    /// dpkg installs it under a root of its own, but checks it against this system's packages.
    fn deb(&self, deb: &Path) -> Result<()> {
        let database = "root/var/lib/dpkg";
        tools::run(self.command("mkdir").args(["-p", database]))?;
        let copied = ["-r", "/var/lib/dpkg/status", "/var/lib/dpkg/info", database];
        tools::run(self.command("cp").args(copied))?;
        let mut dpkg = self.command("dpkg");
        dpkg.arg(format!("--root={}", self.own("root").display()));
        dpkg.args(["--force-not-root", "--no-triggers", "--log=/dev/null", "-i"]);
        tools::run(dpkg.arg(self.copy_in(deb)?))?;
        self.ping_pong_under(&self.own("root/usr/bin/softverbs"))
    }

    /// As in a container image: the variables alone, with no command and nowhere to unpack.
    fn prefix(&self, softverbs: &Path) -> Result<()> {
        let mut env = self.command(softverbs);
        env.args("env --netdev lo --format env-file --prefix image".split(' '));
        let variables = tools::output(&mut env)?;
        ping_pong(|| {
            let mut command = self.command(PING_PONG);
            command.envs(variables.lines().filter_map(|line| line.split_once('=')));
            command
        })
    }

    /// The old loader starts the command, and conda-forge's ping-pong, which is built for it.
    fn old_glibc(&self, softverbs: &Path) -> Result<()> {
        let tools = self.path("tools");
        let glibc = Arch::X86_64.sysroot(&tools).join("lib64");
        let loader = glibc.join("ld-linux-x86-64.so.2");
        let libraries = std::env::join_paths([glibc, tools.join("lib")])?;
        ping_pong(|| {
            let mut command = self.command(&loader);
            command.env("LD_LIBRARY_PATH", &libraries);
            command.arg(softverbs).args(RUN);
            command.arg(&loader).arg(tools.join("bin").join(PING_PONG));
            command
        })
    }

    /// Installs an aarch64 wheel in a directory, which it returns.
    fn foreign_wheel(&self, wheel: &Path) -> Result<PathBuf> {
        let mut pip = self.command(self.virtual_environment("foreign")?.join("pip"));
        pip.args(["install", "--no-deps", "--target", "aarch64-wheel"]);
        pip.arg(format!("--platform={MANYLINUX}_{}", Arch::AARCH64.name));
        tools::run(pip.arg(self.copy_in(wheel)?))?;
        Ok(self.own("aarch64-wheel"))
    }

    /// Runs the command under `prefix` with the ping-pong under `debian`. Both are for aarch64.
    fn emulated(&self, prefix: &Path, debian: &Path) -> Result<()> {
        let softverbs = prefix.join("bin/softverbs");
        let emulate = self.copy_in(Path::new(aarch64::EMULATE))?;
        ping_pong(|| {
            let mut command = self.command(&emulate);
            command.arg(&softverbs).args(RUN);
            command.arg(debian.join("usr/bin").join(PING_PONG));
            command
        })
    }

    fn registry(&self, registry: &Path) -> Result<()> {
        let copy = self.path("given/registry");
        tools::run(Command::new("cp").arg("-r").arg(registry).arg(&copy))?;
        tools::run(Command::new("chmod").args(["-R", "a+rX"]).arg(&copy))?;
        let home = self.own("from-registry/cargo");
        tools::run(self.command("mkdir").arg("-p").arg(&home))?;
        fs::write(home.join("config.toml"), registry::configuration(&copy))?;
        self.cargo_install("from-registry", &["softverbs"])?;

        // Cargo writes `.cargo-ok` last when it unpacks a crate.
        let changed = "for crate in registry/src/*/softverbs*; do
            find $crate -type f -newer $crate/.cargo-ok; done";
        let changed = tools::output(self.command("sh").args(["-ec", changed]).current_dir(home))?;
        ensure!(
            changed.is_empty(),
            "the build wrote to its sources:\n{changed}"
        );
        Ok(())
    }

    /// Gives the user a repository with the last commit, and returns its URL.
    fn clone_repository(&self) -> Result<String> {
        let bundle = self.path("given/softverbs.bundle");
        let mut git = Command::new("git");
        tools::run(
            git.args(["bundle", "create", "--quiet"])
                .arg(&bundle)
                .arg("HEAD"),
        )?;
        tools::run(
            self.command("git")
                .args(["clone", "--quiet"])
                .arg(bundle)
                .arg("git"),
        )?;
        tools::run(
            self.command("git")
                .args(["-C", "git", "switch", "--quiet", "-C", "main"]),
        )?;
        Ok(format!("file://{}", self.own("git").display()))
    }

    /// A program that can reach the package registries, and finds the oldest supported Rust if the user
    /// has it. It builds without optimisation, which would take far longer and test no more.
    fn installer(&self, program: PathBuf, root: &str) -> Command {
        let mut command = self.command(program);
        let rust = self.path("tools/bin");
        command.env("PATH", format!("{SYSTEM_PATH}:{}", rust.display()));
        command.env("RUSTC", rust.join("rustc"));
        command.env("CARGO_HOME", self.own(root).join("cargo"));
        command.env("CARGO_TARGET_DIR", self.own("target"));
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        command.env("CARGO_INCREMENTAL", "0");
        command.env("MATURIN_PEP517_ARGS", "--profile dev");
        command.env("PIP_NO_CACHE_DIR", "1");
        command.envs(std::env::vars_os().filter(|(name, _)| NETWORK.iter().any(|it| name == it)));
        command
    }

    fn cargo_install(&self, root: &str, source: &[&str]) -> Result<()> {
        let mut cargo = self.installer(self.path("tools/bin/cargo"), root);
        cargo.args(["install", "--locked", "--debug", "--root", root]);
        tools::run(cargo.args(source))?;
        self.ping_pong_under(&self.own(root).join("bin/softverbs"))
    }

    /// Creates a virtual environment, and returns its `bin`.
    fn virtual_environment(&self, root: &str) -> Result<PathBuf> {
        tools::run(self.command("python3").args(["-m", "venv", root]))?;
        Ok(self.own(root).join("bin"))
    }

    /// Installs in a fresh virtual environment, and uses both the command and the pytest plugin.
    fn pip_install(&self, root: &str, requirement: &OsStr) -> Result<()> {
        let bin = self.virtual_environment(root)?;
        let mut pip = self.installer(bin.join("pip"), root);
        tools::run(pip.args(["install", python::PYTEST]).arg(requirement))?;
        self.ping_pong_under(&bin.join("softverbs"))?;

        self.copy_in(Path::new("python/tests/verbs.py"))?;
        let suite = self.path("given/test_installed.py");
        fs::write(&suite, SUITE)?;
        let mut check = self.command(bin.join("softverbs"));
        check.args(["check", "--netdev", "lo", "--"]);
        check.arg(bin.join("pytest")).arg("-pno:cacheprovider");
        let output = check.arg(suite).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        print!("{text}");
        ensure!(
            text.contains("1 failed, 1 passed") && text.contains("error[still-in-use]"),
            "the pytest plugin went wrong: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }

    fn ping_pong_under(&self, softverbs: &Path) -> Result<()> {
        ping_pong(|| {
            let mut command = self.command(softverbs);
            command.args(RUN).arg(PING_PONG);
            command
        })
    }
}

const RUN: [&str; 4] = ["run", "--netdev", "lo", "--"];

/// Runs the two ends that `program` gives. They check the bytes that they receive.
fn ping_pong(program: impl Fn() -> Command) -> Result<()> {
    let port = pair::free_port()?;
    let [mut server, mut client] = [(); 2].map(|()| {
        let mut command = program();
        command.args([
            "-d",
            "softverbs0",
            "-g",
            "1",
            "-e",
            "-c",
            "-n",
            "200",
            "-p",
            &port,
        ]);
        command
    });
    client.arg(pair::LOOPBACK);
    println!("$ {}", tools::command_line(&client));
    let output = pair::run(&mut server, &mut client)?;
    print!("{output}");
    let is_clean = !output.contains("invalid data") && !output.contains("softverbs:");
    ensure!(
        output.contains("200 iters") && is_clean,
        "the ping-pong went wrong"
    );
    Ok(())
}
