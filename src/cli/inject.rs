//! `softverbs inject`: arms faults in a process that is running.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::progress::Progress;
use super::{Failure, cluster, faults};
use softverbs_device::fault::control_socket::{self, DONE, Order};
use softverbs_device::live::{Found, devices_of};
use softverbs_model::injection::{BadSpec, Injection, Injections};
use softverbs_os::inspect;
use softverbs_os::socket::LocalConnection;

/// How long a running process may take to answer, and how often we check whether it is stopped.
const PATIENCE: Duration = Duration::from_secs(10);
const GLANCE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Flags {
    /// A process of yours that has a device open: see `softverbs ps`. For a host fault, a `softverbs
    /// cluster` or any process in it
    pid: u32,
    /// Faults, as for --fault. Their counts and their clocks start now
    #[arg(value_name = "SPEC|@FILE", required_unless_present = "clear")]
    specs: Vec<OsString>,
    /// First disarm all the faults that the process has
    #[arg(long)]
    clear: bool,
}

pub fn run(flags: &Flags) -> Result<i32, Failure> {
    let faults = faults::gather("inject", flags.specs.iter().map(OsString::as_os_str))?.0;
    if faults.is_empty() && !flags.clear {
        return Err(Failure::Input("inject has no fault to arm".into()));
    }
    let (for_hosts, for_process): (Vec<_>, Vec<_>) =
        (faults.into_iter()).partition(|fault| fault.host_fault().is_some());
    let mut status = 0;
    if flags.clear || !for_process.is_empty() {
        status = arm_in_process(flags, &for_process)?;
    }
    if status == 0 && !for_hosts.is_empty() {
        cluster::inject_into_hosts(flags.pid, &Injections(for_hosts))?;
    }
    Ok(status)
}

fn arm_in_process(flags: &Flags, faults: &[Injection]) -> Result<i32, Failure> {
    let process = Process(flags.pid);
    let devices = devices_of(flags.pid).map_err(|why| process.unreachable(why))?;
    if devices.is_empty() {
        let why = "no process of yours with this id has a softverbs device open";
        return Err(process.unreachable(why));
    }
    if let Some(result) = cluster::inject_into_process(&devices[0].task, faults, flags.clear) {
        return result;
    }
    let names: Vec<_> = devices.iter().map(Found::name).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let refuse = |bad: BadSpec| Failure::Input(format!("inject has {bad}"));
    (faults.iter()).try_for_each(|fault| fault.check_device(&names).map_err(refuse))?;
    let give_all = |order| {
        devices.iter().try_for_each(|device| {
            let mut meant = faults.iter().filter(|it| it.is_for_device(&device.name()));
            meant.try_for_each(|fault| process.order(device, order, &fault.to_string()))
        })
    };
    give_all(Order::Vet)?;
    for device in devices.iter().filter(|_| flags.clear) {
        process.order(device, Order::Clear, "")?;
    }
    give_all(Order::Arm)?;
    Ok(0)
}

struct Process(u32);

impl Process {
    fn unreachable(&self, why: impl ToString) -> Failure {
        Failure::Inject(self.0, why.to_string())
    }

    fn order(&self, device: &Found, order: Order, spec: &str) -> Result<(), Failure> {
        // Abstract socket names are per network namespace, so in ours this one is unbound or unrelated.
        let call = LocalConnection::to(&control_socket::name(device.block())).ok();
        let call = call.filter(|call| call.pid().cast_unsigned() == self.0);
        let call = call.ok_or_else(|| {
            self.unreachable("it is another user's, or in another network namespace (see nsenter)")
        })?;
        let ended = |_| self.unreachable("it has closed the device");
        let message = [&[order as u8], spec.as_bytes()].concat();
        call.send(&message, &[]).map_err(ended)?;
        let (deadline, mut buffer) = (Instant::now() + PATIENCE, vec![0; 16 * Injection::MAX_LEN]);
        let mut progress = Progress::start();
        loop {
            progress.show(format_args!("waiting for process {} to answer", self.0));
            call.wait_until(Instant::now() + GLANCE);
            return match call.receive(&mut buffer) {
                Ok((answer, _)) if answer == DONE.as_bytes() => Ok(()),
                Ok((answer, _)) => {
                    let why = String::from_utf8_lossy(answer).replace(char::is_control, " ");
                    Err(Failure::Input(format!("inject has {why}")))
                }
                Err(Errno::AGAIN) if inspect::is_stopped(call.pid()) => {
                    Err(self.unreachable("it is stopped; let it continue first"))
                }
                Err(Errno::AGAIN) if Instant::now() < deadline => continue,
                Err(Errno::AGAIN) => Err(self.unreachable("it does not answer")),
                Err(errno) => Err(ended(errno)),
            };
        }
    }
}
