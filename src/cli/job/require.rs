//! `--require`: a run that has tested nothing does not pass.

use std::fmt;
use std::str::FromStr;

use softverbs_device::fault::job::Tally;
use softverbs_model::parse_bytes;
use softverbs_model::spelling::hint;
use softverbs_model::text::counted;
use softverbs_observe::trace::Census;

use crate::Failure;
use crate::live::text::scaled;

/// What to try when no process has opened a device.
const NO_DEVICE_HELP: &str = "
  The program may have chosen another transport, or have run where softverbs cannot see it.
  help: `--rdma-only` makes MPI, UCX and libfabric use the device
  help: behind ssh, sudo or a container, put `softverbs check` directly in front of the program
  help: if this is expected, give `--require none`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    None,
    /// A process has opened a device.
    Device,
    /// A message was carried, and at least this many bytes in all.
    Traffic(u64),
    /// There was a fault, and each one has fired.
    Faults,
}

impl FromStr for Requirement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let (word, amount) = text
            .split_once('=')
            .map_or((&*text, None), |(word, it)| (word, Some(it)));
        match (word.trim(), amount) {
            ("none", None) => Ok(Self::None),
            ("device", None) => Ok(Self::Device),
            ("faults", None) => Ok(Self::Faults),
            ("traffic", None) => Ok(Self::Traffic(0)),
            ("traffic", Some(amount)) => (parse_bytes(amount).map(Self::Traffic)).ok_or(
                "the amount must be a whole number of bytes, such as 65536, 64K or 20M".into(),
            ),
            (word, _) => {
                let hint = hint(
                    word,
                    ["none", "device", "traffic", "faults"]
                        .into_iter()
                        .filter(|it| *it != word),
                );
                Err(format!(
                    "it must be none, device, traffic, traffic=BYTES or faults{hint}"
                ))
            }
        }
    }
}

/// What a job has done.
pub struct Achieved {
    pub census: Census,
    has_opened: bool,
    has_carried: bool,
    /// A job that holds both ends of a connection sends and receives each byte, so this is the greater of
    /// the two sums.
    bytes: u64,
}

impl Achieved {
    /// Our device's counters are preferred, since they include a peer's reads and writes. On the system's
    /// adapters only the calls can be counted.
    pub fn of(tally: &Tally, census: Census) -> Self {
        let (has_carried, bytes) = match tally.has_opened {
            true => (tally.has_carried(), tally.bytes()),
            false => (
                census.messages > 0,
                census.sent_bytes.max(census.received_bytes),
            ),
        };
        let has_opened = tally.has_opened || census.processes > 0;
        Self {
            census,
            has_opened,
            has_carried,
            bytes,
        }
    }
}

impl fmt::Display for Achieved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Census { processes, qps, .. } = self.census;
        let plural = if processes == 1 { "" } else { "es" };
        let (qps, bytes) = (counted(qps, "QP"), scaled(self.bytes as f64, "B"));
        write!(
            f,
            "{processes} process{plural}, {qps} and {bytes} of traffic"
        )
    }
}

/// What a job must do.
pub struct Requirements(Vec<Requirement>);

impl Requirements {
    pub fn new(given: &[Requirement], default: Requirement) -> Result<Self, Failure> {
        if given.contains(&Requirement::None) && given.iter().any(|it| *it != Requirement::None) {
            return Err(Failure::Input(
                "--require none cannot be combined with a requirement".into(),
            ));
        }
        Ok(Self(if given.is_empty() {
            vec![default]
        } else {
            given.to_vec()
        }))
    }

    /// A message for each way in which the job fell short.
    pub fn unmet(&self, job: &Achieved, tally: &Tally) -> Vec<String> {
        let mut unmet = Vec::new();
        for requirement in &self.0 {
            match *requirement {
                Requirement::Device if !job.has_opened => {
                    unmet.push(format!(
                        "no process opened the device, so nothing was tested{NO_DEVICE_HELP}"
                    ));
                }
                Requirement::Traffic(_) if !job.has_opened => {
                    unmet.push("--require traffic: no process opened the device".into());
                }
                Requirement::Traffic(_) if !job.has_carried => {
                    unmet.push(
                        "--require traffic: the device was opened, but carried nothing".into(),
                    );
                }
                Requirement::Traffic(least) if job.bytes < least => {
                    let carried = counted(job.bytes, "byte");
                    unmet.push(format!(
                        "--require traffic: the device carried {carried}, and not {least}"
                    ));
                }
                Requirement::Faults if tally.armed.is_empty() => {
                    unmet.push("--require faults: no fault was armed".into());
                }
                Requirement::Faults => {
                    let idle = tally.armed.iter().filter(|fault| !tally.has_fired(fault));
                    unmet
                        .extend(idle.map(|fault| format!("--require faults: {fault} never fired")));
                }
                Requirement::None | Requirement::Device | Requirement::Traffic(_) => {}
            }
        }
        unmet.dedup();
        unmet
    }
}
