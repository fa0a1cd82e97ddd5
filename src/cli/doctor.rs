//! `softverbs doctor`: probes how the device can reach peers' memory and the network, and suggests fixes.

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::process::{Resource, getrlimit};

use super::options::DeviceOptions;
use super::{Failure, libraries, print};
use softverbs_device::{Driver, Mr, Range, Session, live};
use softverbs_model::settings::LinkChoice;
use softverbs_model::{self as model, Access, Interface, LinkLayer, Mtu, Port, QpnBlock, Settings};
use softverbs_observe::check::terminal::{Brush, Colour};
use softverbs_os::{capability_probe, inspect, netdev, procfs, random};

/// The size of a socket receive buffer that holds a full window of the largest packets.
const AMPLE_BUFFER: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Works,
    /// It works, and could be faster.
    Slow,
    /// It does not work, and something else may do instead.
    Missing,
    /// Programs cannot run.
    Broken,
}

struct Finding {
    verdict: Verdict,
    text: String,
    help: Option<String>,
}

impl Verdict {
    fn of(self, text: impl Display) -> Finding {
        Finding {
            verdict: self,
            text: text.to_string(),
            help: None,
        }
    }

    /// A finding with this verdict if the probe failed, and with `Works` otherwise.
    fn unless(self, what: &str, probe: &Result<impl Sized, impl Display>, help: &str) -> Finding {
        match probe {
            Ok(_) => Self::Works.of(what),
            Err(error) => self.of(format_args!("{what}: {error}")).help(help),
        }
    }
}

impl Finding {
    fn help(self, help: impl Display) -> Self {
        Self {
            help: Some(help.to_string()),
            ..self
        }
    }

    fn lines(&self, brush: &Brush) -> String {
        const NEXT_LINE: &str = "\n          ";
        let (colour, word) = match self.verdict {
            Verdict::Works => (Colour::Green, "ok"),
            Verdict::Slow => (Colour::Yellow, "slow"),
            Verdict::Missing => (Colour::Yellow, "no"),
            Verdict::Broken => (Colour::Red, "broken"),
        };
        let mut text = self.text.replace('\n', NEXT_LINE);
        if let Some(help) = &self.help {
            text += &format!("{NEXT_LINE}{}: {help}", brush.paint(Colour::Cyan, "help"));
        }
        format!("  {}  {text}\n", brush.paint(colour, &format!("{word:6}")))
    }
}

pub fn run(options: &DeviceOptions) -> Result<i32, Failure> {
    let (settings, _) = options.resolve()?;
    // The memory probes fork, so they run before any thread is started.
    let mut memory = memory();
    memory.extend(mapping());
    let parts = [
        ("Running programs", running()),
        ("Reaching the memory of a peer on this host", memory),
        (
            "Reaching other hosts, as far as loopback can show",
            network(&settings),
        ),
    ];
    let (brush, mut text) = (Brush::of(&io::stdout()), String::new());
    for (title, findings) in &parts {
        text += &(brush.paint(Colour::Usual, title) + "\n");
        text.extend(findings.iter().map(|finding| finding.lines(&brush)));
        text += "\n";
    }
    let mut findings = parts.iter().flat_map(|(_, findings)| findings);
    let is_broken = findings.any(|finding| finding.verdict == Verdict::Broken);
    text += match is_broken {
        true => "Programs will not work here until what is broken is mended.\n",
        false => "Programs can run here.\n",
    };
    print(text)?;
    Ok(is_broken.into())
}

/// Opens a device on a private fabric, which reaches no other process and opens no UDP port.
fn open_device() -> model::Result<Session> {
    let private = Settings {
        link: LinkChoice::Shm,
        fabric: format!("doctor-{:x}", random()),
        maps_memory: true,
        ..Settings::default()
    };
    Driver::new(&private)?.open()
}

fn running() -> Vec<Finding> {
    let mut findings = vec![match libraries::unpack(libraries::Backend::Device) {
        Ok(unpacked) => {
            let directory = unpacked.libraries[0].parent().unwrap_or("/".as_ref());
            Verdict::Works.of(format_args!("the libraries are unpacked in {directory:?}"))
        }
        Err(error) => Verdict::Broken.of(error),
    }];
    let context = open_device();
    findings.push(Verdict::Broken.unless(
        "a device opens",
        &context,
        "it needs memfd_create, abstract Unix sockets, a thread, and `ulimit -f` of 16 MiB or more",
    ));
    if context.is_ok() {
        let found = live::devices_of(std::process::id()).map_err(|why| why.to_string());
        let found = found.and_then(|mut all| all.pop().ok_or("/proc does not show it".into()));
        let help = "mount the /proc of this PID namespace";
        findings.push(Verdict::Missing.unless("`softverbs ps` finds it", &found, help));
    }
    findings.extend(getrlimit(Resource::Nofile).current.map(|most| {
        let peers = (most.saturating_sub(32) / 3).min(u64::from(QpnBlock::COUNT) - 1);
        let text = format!("{most} descriptors leave room for about {peers} peer processes");
        match most {
            ..1024 => Verdict::Slow.of(text).help("raise `ulimit -n`"),
            _ => Verdict::Works.of(text),
        }
    }));
    if std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1) {
        let text = "there is one CPU, so two processes that poll must take turns";
        findings.push(
            Verdict::Slow
                .of(text)
                .help("give each polling thread a CPU"),
        );
    }
    findings
}

fn memory() -> Vec<Finding> {
    let (by_pid, by_file) = (
        capability_probe::copy_by_pid(),
        capability_probe::copy_by_file(),
    );
    let is_fatal = (by_pid.as_ref()).is_err_and(|error| error.kind() == ErrorKind::Interrupted);
    // Without the file a process shares no memory, and so never makes the call.
    let without_call = match is_fatal && by_file.is_ok() {
        true => Verdict::Broken,
        false => Verdict::Missing,
    };
    vec![
        without_call.unless(
            "process_vm_writev, the faster way for large transfers",
            &by_pid,
            &how_to_copy_by_pid(is_fatal),
        ),
        Verdict::Slow.unless(
            "/proc/self/mem, for small transfers, and for all where the other way is refused",
            &by_file,
            "mount /proc, and let programs write their own /proc/self/mem; until then peers exchange \
             packets on a local socket",
        ),
    ]
}

/// Registers a buffer as under `--map-memory`, and sees whether its pages have moved.
fn mapping() -> Option<Finding> {
    let mut buffer = vec![1_u8; 1 << 20];
    let (address, len) = (
        buffer.as_mut_ptr().expose_provenance() as u64,
        buffer.len() as u64,
    );
    let range = Range {
        address,
        len,
        iova: address,
        is_fresh: false,
    };
    let session = open_device().ok()?;
    let pd = session.alloc_pd().ok()?;
    let region = Mr::register(&pd, range, Access::LOCAL_WRITE | Access::REMOTE_WRITE).ok()?;
    let has_moved = inspect::is_shared(&(address..address + len));
    region.deregister().ok()?;
    let way = "--map-memory, the fastest way";
    Some(match has_moved {
        true => Verdict::Works.of(format_args!("{way}: with it, peers need no system call")),
        false => (Verdict::Missing.of(format_args!("{way}: registered pages stay where they are")))
            .help("it needs /proc, and `ulimit -f unlimited`"),
    })
}

fn how_to_copy_by_pid(is_fatal: bool) -> String {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let has_filter = procfs::own_status("Seccomp").is_some_and(|mode| mode != 0);
    let mut causes = Vec::new();
    match scope.trim() {
        _ if is_fatal => {
            causes.push("have the seccomp filter allow it, or fail it with EPERM".into())
        }
        "" | "0" => {}
        "3" => causes.push("Yama forbids it until the next boot (ptrace_scope is 3)".into()),
        scope => causes.push(format!(
            "Yama forbids it (ptrace_scope is {scope}); `sudo sysctl kernel.yama.ptrace_scope=0` \
             allows it, and lets each process debug any other of its user"
        )),
    }
    if has_filter && !is_fatal {
        causes
            .push("a seccomp filter is in force; in a container, add --cap-add SYS_PTRACE".into());
    }
    if causes.is_empty() {
        causes.push("a security module, or the kernel's configuration, refuses it".into());
    }
    causes.join("; also, ")
}

fn network(settings: &Settings) -> Vec<Finding> {
    if settings.profile.port.link_layer == LinkLayer::InfiniBand || settings.link == LinkChoice::Shm
    {
        return vec![Verdict::Missing.of("with these options the device uses only shared memory")];
    }
    let udp = capability_probe::udp(Ipv4Addr::LOCALHOST.into());
    let help = "bring loopback up, and let UDP through; shared memory needs neither";
    let mut findings = vec![Verdict::Missing.unless("UDP over IPv4", &udp, help)];
    if udp.is_err() {
        return findings;
    }
    findings.extend([
        Verdict::Missing.unless(
            "UDP over IPv6",
            &capability_probe::udp(Ipv6Addr::LOCALHOST.into()),
            "use the IPv4 GID",
        ),
        Verdict::Slow.unless(
            "batches of packets (UDP_SEGMENT and UDP_GRO)",
            &capability_probe::udp_batches(),
            "each packet takes a system call; Linux 5.0 and later have both",
        ),
        Verdict::Slow.unless(
            "steering packets among the processes of one port (SO_REUSEPORT with BPF)",
            &capability_probe::udp_steering(),
            "processes forward each other's packets, so a stopped one holds up the rest",
        ),
    ]);
    findings.extend(capability_probe::udp_buffer(AMPLE_BUFFER).map(|granted| {
        let text = format!("a socket gets a receive buffer of {} KiB", granted >> 10);
        match granted {
            AMPLE_BUFFER.. => Verdict::Works.of(text),
            _ => (Verdict::Slow.of(text + ", so bursts are lost and sent again"))
                .help(format_args!("sudo sysctl net.core.rmem_max={AMPLE_BUFFER}")),
        }
    }));
    match netdev::choose(settings.netdev.as_deref()) {
        Ok(chosen) => findings.extend([interface(settings, chosen), port(settings.udp_port.get())]),
        Err(error) => findings.push(Verdict::Broken.of(error)),
    }
    findings
}

fn interface(settings: &Settings, interface: Interface) -> Finding {
    let addresses: Vec<_> = interface.addresses.iter().map(IpAddr::to_string).collect();
    let (name, mtu) = (interface.name.escape_debug().to_string(), interface.mtu);
    let text = format!("the device is on {name} ({})", addresses.join(", "));
    if interface.is_loopback || !interface.is_up || addresses.is_empty() {
        let help = "choose an interface that is up and has an address, with --netdev";
        return Verdict::Missing
            .of(text + ", which no other host reaches")
            .help(help);
    }
    let path_mtu = Port::new(&settings.profile.port, interface).mtu;
    let text = format!("{text}, whose MTU of {mtu} gives a path MTU of {path_mtu}");
    match path_mtu {
        Mtu::B4096 => Verdict::Works.of(text),
        _ => Verdict::Slow.of(text).help(format_args!(
            "where the whole network allows it, set the MTU of {name} to 4200 or more"
        )),
    }
}

/// Finds the UDP port's owner in `/proc/net`. Binding the port could take a running job's packets.
fn port(port: u16) -> Finding {
    let tables = ["udp", "udp6"].map(|table| fs::read_to_string(format!("/proc/self/net/{table}")));
    if let [Err(error), _] = &tables {
        let text = format_args!("who has UDP port {port} cannot be told: /proc: {error}");
        return Verdict::Missing.of(text);
    }
    let (suffix, user) = (format!(":{port:04X}"), rustix::process::geteuid().as_raw());
    let owners: Vec<_> = (tables.iter().flatten().flat_map(|table| table.lines()))
        .filter_map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            words.get(1)?.strip_suffix(&suffix)?;
            words.get(7)?.parse::<u32>().ok()
        })
        .collect();
    let members = procfs::socket_names("/proc/self".as_ref(), "udp/");
    let is_member = |name: &String| name.split('/').nth(1) == Some(&port.to_string());
    if owners.is_empty() {
        Verdict::Works.of(format_args!("UDP port {port} is free"))
    } else if owners.iter().all(|owner| *owner == user) && members.iter().any(is_member) {
        Verdict::Works.of(format_args!(
            "UDP port {port} is held by your softverbs processes, and open to those of their fabric"
        ))
    } else {
        let text =
            format_args!("UDP port {port} is held by another program or user, or the kernel");
        (Verdict::Missing.of(text)).help("give all hosts of the job another port, with --udp-port")
    }
}
