//! Where a test's programs run: a network, a user, and a fabric that no other test is on.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tempfile::TempDir;

use super::namespace::Namespaces;
use super::process::{Run, wait_until};
use super::report::CleanReport;

/// The executable under test.
pub const SOFTVERBS: &str = env!("CARGO_BIN_EXE_softverbs");

const NOBODY: u32 = 65534;

/// Where this build unpacks its libraries. Those of earlier builds are removed.
static CACHE: LazyLock<PathBuf> = LazyLock::new(|| {
    let caches = Path::new(softverbs_libraries::DIRECTORY).join("test-cache");
    let cache = caches.join(softverbs_libraries::BUILD);
    for other in fs::read_dir(&caches).into_iter().flatten().flatten() {
        if other.path() != cache {
            let _ = fs::remove_dir_all(other.path());
        }
    }
    cache
});

/// A network, user and home directory in which a test runs programs. It must outlive them.
pub struct Host {
    report: Option<CleanReport>,
    variables: Vec<(&'static str, String)>,
    fabric: String,
    address: &'static str,
    namespaces: Namespaces,
    /// Whether programs switch from root to `nobody`.
    drops_root: bool,
    /// Reserves a number for RoCE's UDP port, where other tests share the network.
    port: Option<TcpListener>,
    home: TempDir,
}

impl Host {
    /// This machine, with the device on loopback.
    pub fn local() -> Self {
        Self::new(new_fabric(), "127.0.0.1", Namespaces::default())
    }

    /// A network namespace in which programs are root. `veth0` has the address and the default
    /// route, and leads to `veth1`, which has neither.
    pub fn isolated() -> Self {
        let host = Self::new(
            new_fabric(),
            "192.0.2.1",
            Namespaces::with_root().with_network(),
        );
        host.ip("link add veth0 type veth peer name veth1");
        host.ip("link set veth1 up");
        host.ip("link set lo up");
        host.bring_up_veth(host.address);
        host.wait_for_carrier();
        host
    }

    /// The networks of a `softverbs cluster` of two hosts, in which programs are root. Each has an `eth0`
    /// with Ethernet's usual MTU.
    pub fn pair() -> [Self; 2] {
        let mut softverbs = Command::new(SOFTVERBS);
        softverbs.env_clear().env("XDG_CACHE_HOME", &*CACHE);
        softverbs.stdin(Stdio::null());
        let [first, second] = Namespaces::with_root().with_cluster(softverbs);
        let fabric = new_fabric();
        [("192.0.2.1", first), ("192.0.2.2", second)].map(|(address, namespaces)| {
            let host = Self::new(fabric.clone(), address, namespaces);
            host.ip("link set eth0 mtu 1500");
            host
        })
    }

    /// Joins a pair directly too, with a `veth0` on each. It has the default route, so devices take it.
    pub fn bypass_bridge(pair: &[Self; 2]) {
        let there = pair[1].namespaces.start_inside();
        let peer = format!("peer name veth0 netns {}", there.id());
        pair[0].ip(&format!("link add veth0 type veth {peer}"));
        pair[0].bring_up_veth("198.51.100.1");
        pair[1].bring_up_veth("198.51.100.2");
        pair.iter().for_each(Self::wait_for_carrier);
    }

    /// Makes later programs run as an ordinary user, whoever runs the tests.
    pub fn unprivileged(mut self) -> Self {
        if geteuid().is_root() {
            self.drops_root = true;
            std::os::unix::fs::chown(self.home(), Some(NOBODY), Some(NOBODY)).expect("a home");
        } else if !self.namespaces.is_empty() {
            self.namespaces = self.namespaces.with_user(geteuid().as_raw());
        }
        self
    }

    /// Turns the checker on for later programs. The test fails if it finds an error.
    pub fn checked(mut self) -> Self {
        self.report = Some(CleanReport(self.home().join("findings.jsonl")));
        self
    }

    /// Gives later programs a variable, such as one of the device's settings.
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// The IPv4 address of the device's interface.
    pub fn address(&self) -> &'static str {
        self.address
    }

    /// The programs' home and working directory, which is removed with the host.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// `softverbs run -- PROGRAM`. Give options as `SOFTVERBS_*` variables.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.softverbs();
        command.args(["run", "--"]).arg(self.reachable(program));
        command
    }

    /// `softverbs`, with no arguments yet.
    pub fn softverbs(&self) -> Command {
        self.command(SOFTVERBS)
    }

    /// A program that runs here, but not under `softverbs`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.reachable(program));
        command.stdin(Stdio::null()).current_dir(self.home());
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"SOFTVERBS_") {
                command.env_remove(name);
            }
        }
        command.env_remove("LD_PRELOAD").env_remove("ASAN_OPTIONS");
        if let Some(CleanReport(report)) = &self.report {
            command
                .env("SOFTVERBS_CHECK", "1")
                .env("SOFTVERBS_REPORT", report);
        }
        command.env("HOME", self.home()).env("LC_ALL", "C");
        command.env("SOFTVERBS_FABRIC", &self.fabric);
        if let Some(port) = &self.port {
            let port = port.local_addr().expect("an address").port();
            command.env("SOFTVERBS_UDP_PORT", port.to_string());
            command.env("SOFTVERBS_NETDEV", "lo");
        }
        command.envs(self.variables.iter().cloned());
        self.namespaces.enter(&mut command);
        if self.drops_root {
            command.env_remove("XDG_CACHE_HOME");
            // `Command::uid` would take effect first, and then we could not enter the namespaces.
            let drop_root = || {
                set_thread_groups(&[])?;
                set_thread_gid(Gid::from_raw(NOBODY))?;
                Ok(set_thread_uid(Uid::from_raw(NOBODY))?)
            };
            // SAFETY: the closure makes system calls, and neither allocates nor locks.
            unsafe { command.pre_exec(drop_root) };
        } else {
            command.env("XDG_CACHE_HOME", &*CACHE);
        }
        command
    }

    /// Runs iproute2's `ip`, which needs a host with namespaces and privileges.
    #[track_caller]
    pub fn ip(&self, arguments: &str) {
        assert!(
            !self.namespaces.is_empty(),
            "this machine's network is not ours to change"
        );
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        let mut ip = self.command("ip");
        ip.env("PATH", path).args(arguments.split(' ')).succeeds();
    }

    fn new(fabric: String, address: &'static str, namespaces: Namespaces) -> Self {
        let home = TempDir::with_prefix("softverbs-test-").expect("a temporary directory");
        fs::set_permissions(home.path(), Permissions::from_mode(0o755)).expect("a home");
        Self {
            report: None,
            variables: Vec::new(),
            fabric,
            address,
            drops_root: false,
            port: namespaces.is_empty().then(reserve_port),
            namespaces,
            home,
        }
    }

    fn bring_up_veth(&self, address: &str) {
        self.ip(&format!("address add {address}/24 dev veth0"));
        self.ip("link set veth0 up");
        self.ip("route add default dev veth0");
    }

    fn wait_for_carrier(&self) {
        wait_until("veth0 is up", || {
            let mut cat = self.command("cat");
            cat.arg("/sys/class/net/veth0/operstate").succeeds().stdout == "up\n"
        });
    }

    /// `nobody` may be unable to reach the checkout, and so gets copies of what was built there.
    pub(super) fn reachable(&self, program: impl AsRef<OsStr>) -> PathBuf {
        let program = Path::new(&program);
        let built = program == SOFTVERBS || program.starts_with(env!("CARGO_TARGET_TMPDIR"));
        if !(self.drops_root && built) {
            return program.into();
        }
        let copy = self.home().join(program.file_name().expect("a file"));
        if !copy.exists() {
            // If this process wrote the copy, a child forked meanwhile would inherit the descriptor, and
            // running the copy would fail with ETXTBSY.
            Command::new("install").arg(program).arg(&copy).succeeds();
        }
        copy
    }
}

/// Reserves a UDP port number by listening on the TCP port of the same number. The range is above the
/// stock programs' ports and below Linux's ephemeral ones, so no other socket gets the number later.
/// Numbers are used in turn, because a killed process may keep its port for a while.
fn reserve_port() -> TcpListener {
    const PORTS: Range<u32> = 20_000..32_768;
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let tables = ["udp", "udp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let taken: String = tables.into_iter().flatten().collect();
    let mut free = PORTS.filter_map(|_| {
        let turn = process::id() % 1000 * 1009 + COUNT.fetch_add(1, Ordering::Relaxed);
        let port = (PORTS.start + turn % PORTS.len() as u32) as u16;
        let is_free = !taken.contains(&format!(":{port:04X} "));
        is_free.then(|| TcpListener::bind(("127.0.0.1", port)).ok())?
    });
    free.next().expect("a free port")
}

fn new_fabric() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!(
        "test-{}-{}",
        process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    )
}
