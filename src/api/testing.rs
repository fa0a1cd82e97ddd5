//! A software device that one test has to itself.
//!
//! Each [`TestDevice`] is on the loopback interface and on a fabric of its own, so tests run in
//! parallel, and may listen on the same ports. It ignores the environment.
//!
//! ```
//! use softverbs::testing::TestDevice;
//! use softverbs::{Error, QueuePair};
//!
//! // An old adapter, on which the second registration fails.
//! let device = TestDevice::builder()
//!     .profile("mthca-memfree")
//!     .fault("call=ibv_reg_mr,errno=ENOMEM,nth=2")
//!     .checked()
//!     .build()?;
//! let (pd, cq) = (device.protection_domain()?, device.completion_queue()?);
//!
//! let greedy = QueuePair::rc(&pd, &cq).segments(30).build();
//! assert!(matches!(greedy, Err(Error::Limit { attribute: "segments", limit: 27, .. })));
//!
//! assert!(pd.buffer(4096).is_ok());
//! assert!(matches!(pd.buffer(4096), Err(Error::Call { function: "ibv_reg_mr", .. })));
//! # Ok::<(), Error>(())
//! ```

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Deref;
use std::sync::Arc;

use super::sys::Context;
use super::{Device, Error, Result};
use softverbs_capi::linked::PrivateDevice;

use softverbs_device::fault::{FaultId, Injector};
use softverbs_model::injection::BadSpec;
use softverbs_model::{Settings, settings};
use softverbs_observe::check::render::Style;
use softverbs_observe::check::rule::Severity;

/// A built-in [`Device`], which it dereferences to, with its own profile, faults and checker.
///
/// # Panics
/// When a [checked](TestDeviceBuilder::checked) one is dropped with errors that the test has not
/// [taken](Self::take_findings). So declare it first, and it is dropped last.
pub struct TestDevice {
    device: Device,
    private: Arc<PrivateDevice>,
    network: Arc<Network>,
}

/// The fabric name and UDP port that test devices share in order to reach each other.
#[derive(Debug)]
struct Network {
    fabric: String,
    /// The UDP port. The TCP listener reserves its number, so that no other test device picks it.
    port: (TcpListener, u16),
}

/// The options of a [`TestDevice`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TestDeviceBuilder {
    variables: BTreeMap<String, OsString>,
    faults: Vec<String>,
    is_checked: bool,
    network: Option<Arc<Network>>,
}

impl TestDeviceBuilder {
    /// Makes the device imitate an adapter, as `--profile` does. Give the name of a built-in
    /// profile, or the path of a file.
    pub fn profile(self, name_or_path: impl AsRef<OsStr>) -> Self {
        self.variable(settings::PROFILE, name_or_path)
    }

    /// Arms a fault from the start, as `--fault` does. There may be several.
    pub fn fault(mut self, spec: &str) -> Self {
        self.faults.push(spec.into());
        self
    }

    /// Lets the device delay and reorder work as far as hardware may, as `--shake` does.
    pub fn shake(self) -> Self {
        self.variable(settings::SHAKE, "1")
    }

    /// Sets the seed of the device's random choices. The default is the same in every run.
    pub fn seed(self, seed: u64) -> Self {
        self.variable(settings::SEED, seed.to_string())
    }

    /// Turns the checker on for this device.
    pub fn checked(mut self) -> Self {
        self.is_checked = true;
        self
    }

    /// Puts the device on the fabric of `other`, so that the two reach each other as two processes
    /// do.
    pub fn beside(mut self, other: &TestDevice) -> Self {
        self.network = Some(Arc::clone(&other.network));
        self
    }

    /// Sets one of the variables that describe the device of `softverbs run`. For example,
    /// `SOFTVERBS_LINK` set to `udp` makes it send packets, over loopback.
    pub fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    /// Creates the device.
    pub fn build(&self) -> Result<TestDevice> {
        let network = self.network.clone().map_or_else(Network::new, Ok)?;
        let private = PrivateDevice::new(&self.settings(&network)?, self.is_checked);
        let private = private.map_err(Error::starting)?;
        if let Some(checker) = &private.checker
            && !private.driver().adapter.settings.faults.0.is_empty()
        {
            checker.expect_faults();
        }
        for spec in &self.faults {
            arm(&private, spec)?;
        }
        Ok(TestDevice {
            device: Device::new(Context::open_private(Arc::clone(&private))?)?,
            private,
            network,
        })
    }

    fn settings(&self, network: &Network) -> Result<Settings> {
        let asked = std::cell::RefCell::new(Vec::new());
        let settings = Settings::from_variables(|name| {
            asked.borrow_mut().push(name.to_owned());
            let default = match name {
                settings::NETDEV => Some("lo".into()),
                settings::FABRIC => Some(network.fabric.clone().into()),
                settings::UDP_PORT => Some(network.port.1.to_string().into()),
                _ => None,
            };
            self.variables.get(name).cloned().or(default)
        });
        let (settings, asked) = (settings.map_err(Error::starting)?, asked.into_inner());
        let reason = match self.variables.keys().find(|name| !asked.contains(name)) {
            Some(name) => format!(
                "{name:?} is not a variable of the device; those are {}",
                asked.join(", ")
            ),
            None if settings.devices.get() > 1 => format!(
                "a test device is one; for {}, build several",
                settings::DEVICES
            ),
            None => return Ok(settings),
        };
        Err(Error::Setting { reason })
    }
}

impl Network {
    fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            fabric: format!("test-{:016x}", softverbs_os::random()),
            port: reserve_port().map_err(|error| Error::io("bind", error))?,
        }))
    }
}

/// Holds a TCP port, so that no other network takes its number. The UDP port of that number must be
/// free too: the objects of an earlier test device can outlive its network, and keep theirs open.
fn reserve_port() -> io::Result<(TcpListener, u16)> {
    let mut refused = Vec::new();
    loop {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        match UdpSocket::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => refused.push(listener),
            other => return other.map(|_| (listener, address.port())),
        }
    }
}

fn arm(private: &PrivateDevice, spec: &str) -> Result<FaultId> {
    let refuse = |bad: BadSpec| Error::Setting {
        reason: bad.to_string(),
    };
    let injection = spec.parse().map_err(refuse)?;
    if let Some(checker) = &private.checker {
        checker.expect_faults();
    }
    Injector::arm_on([&*private.driver().faults], &injection).map_err(refuse)
}

impl TestDevice {
    /// Creates a device with the default options.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder, for a device with options.
    pub fn builder() -> TestDeviceBuilder {
        TestDeviceBuilder {
            variables: BTreeMap::new(),
            faults: Vec::new(),
            is_checked: false,
            network: None,
        }
    }

    /// Arms a fault. Its counters and its clock start now.
    pub fn inject(&self, spec: &str) -> Result<Fault> {
        Ok(Fault {
            id: arm(&self.private, spec)?,
            private: Arc::clone(&self.private),
        })
    }

    /// How often the device's faults have fired, in total.
    pub fn faults_fired(&self) -> u64 {
        self.private
            .driver()
            .faults
            .times_fired(|_| true)
            .unwrap_or(0)
    }

    /// Returns what the checker has found since the last call. A mistake that is repeated at the
    /// same source line is reported once.
    ///
    /// # Panics
    /// If it is not [checked](TestDeviceBuilder::checked), and so could find nothing.
    #[track_caller]
    pub fn take_findings(&self) -> Vec<Finding> {
        let checker = self
            .private
            .checker
            .as_ref()
            .expect("the test device is not checked");
        checker.take_findings().into_iter().map(Finding).collect()
    }
}

impl Deref for TestDevice {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

impl Drop for TestDevice {
    fn drop(&mut self) {
        if self.private.checker.is_some() {
            let findings = self.take_findings();
            findings.iter().for_each(|finding| eprint!("{finding}"));
            if let Some(error) = findings.iter().find(|finding| finding.is_error()) {
                let (rule, message) = (error.rule(), error.message());
                assert!(
                    std::thread::panicking(),
                    "the checker found an error: {rule}: {message}"
                );
            }
        }
    }
}

impl fmt::Debug for TestDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TestDevice").field(&self.name()).finish()
    }
}

/// A fault that was [injected](TestDevice::inject). Dropping this leaves it armed.
pub struct Fault {
    id: FaultId,
    private: Arc<PrivateDevice>,
}

impl Fault {
    /// How often the fault has fired. The count remains after the fault is cleared.
    pub fn fired(&self) -> u64 {
        self.private
            .driver()
            .faults
            .times_fired(|id| id == self.id)
            .unwrap_or(0)
    }

    /// Disarms the fault. A port that it holds down comes up.
    pub fn clear(&self) {
        self.private.driver().faults.disarm(|id| id == self.id);
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fault")
            .field("fired", &self.fired())
            .finish()
    }
}

/// A mistake that the checker has found. It displays as `softverbs check` shows it, with the source
/// lines and the fix.
#[derive(Clone)]
pub struct Finding(softverbs_observe::check::finding::Finding);

impl Finding {
    /// The name of the checker's rule, such as `no-receive`, which `softverbs explain` describes.
    pub fn rule(&self) -> &str {
        &self.0.rule
    }

    /// Whether the program is wrong on hardware. Otherwise it is a warning or a note.
    pub fn is_error(&self) -> bool {
        self.0.severity == Severity::Error
    }

    /// One line that says what happened. The wording may change.
    pub fn message(&self) -> &str {
        &self.0.message
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Style::of(&std::io::stderr()).finding(&self.0))
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_gets_no_udp_port_that_is_in_use() {
        let bind = |_| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let sockets = Vec::from_iter((0..300).map(bind));
        let taken = Vec::from_iter(sockets.iter().map(|it| it.local_addr().unwrap().port()));
        for _ in 0..2000 {
            assert!(!taken.contains(&Network::new().unwrap().port.1));
        }
    }
}
