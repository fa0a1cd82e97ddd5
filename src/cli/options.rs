//! The options that describe the device. Each is another way to set one of the library's
//! variables, so the library's own parser validates them.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::variables::{self, Variables};
use super::{Failure, cluster, faults, rdma_only, say};
use softverbs_model::injection::Injection;
use softverbs_model::settings::{self, Settings};
use softverbs_model::{Profile, Seed};
use softverbs_os::{netdev, random};

struct DeviceOption {
    /// The environment variable. The flag's name is derived from it.
    variable: &'static str,
    value: &'static str,
    help: &'static str,
}

/// The `value` of a flag that takes none. It sets its variable to 1.
const SWITCH: &str = "";

/// The options that also mean something with `--system`. The rest describe our own device.
const WITH_SYSTEM: [&str; 5] = [
    settings::SYSTEM,
    settings::FAULT,
    settings::SEED,
    settings::LOG,
    rdma_only::VARIABLE,
];

const OPTIONS: &[DeviceOption] = &[
    DeviceOption {
        variable: settings::SYSTEM,
        value: SWITCH,
        help: "Use the system's libibverbs, librdmacm and adapters in place of our device",
    },
    DeviceOption {
        variable: settings::PROFILE,
        value: "NAME|FILE",
        help: "Be another adapter, with its limits and quirks: see `softverbs profile list`",
    },
    DeviceOption {
        variable: settings::DEVICES,
        value: "COUNT",
        help: "How many devices programs see [default: 1]",
    },
    DeviceOption {
        variable: settings::MEMLOCK,
        value: "BYTES",
        help: "Limit the memory that each process may pin, as `ulimit -l` does [default: unlimited]",
    },
    DeviceOption {
        variable: settings::NETDEV,
        value: "INTERFACE",
        help: "The interface whose addresses the device takes [default: the default route's]",
    },
    DeviceOption {
        variable: settings::LINK_LAYER,
        value: "ethernet|infiniband",
        help: "An InfiniBand port has a LID, for programs that know no GIDs [default: the profile's]",
    },
    DeviceOption {
        variable: settings::DEVICE_NAME,
        value: "NAME",
        help: "What programs see the device as [default: the profile's, softverbs0]",
    },
    DeviceOption {
        variable: settings::FABRIC,
        value: "NAME",
        help: "Reach only processes on this fabric, so that parallel jobs do not meet",
    },
    DeviceOption {
        variable: settings::LINK,
        value: "auto|shm|udp",
        help: "auto uses shared memory on this host and RoCEv2 over UDP to others [default: auto]",
    },
    DeviceOption {
        variable: settings::UDP_PORT,
        value: "PORT",
        help: "The port of RoCEv2, which must be the same on all hosts [default: 4791]",
    },
    DeviceOption {
        variable: settings::PCAP,
        value: "FILE",
        help: "Append all traffic to this capture, for Wireshark; %p is the process id",
    },
    DeviceOption {
        variable: settings::FAULT,
        value: "SPEC|@FILE",
        help: "Inject a fault, such as call=ibv_reg_mr,nth=3 or op=write,status=RETRY_EXC_ERR or \
               port=down,after=1s; repeatable",
    },
    DeviceOption {
        variable: rdma_only::VARIABLE,
        value: SWITCH,
        help: "Make UCX, MPI, libfabric, NIXL and NCCL use the device, and not their own shared memory or TCP",
    },
    DeviceOption {
        variable: settings::MAP_MEMORY,
        value: SWITCH,
        help: "Move registered pages onto shared memory, which peers reach with no system call",
    },
    DeviceOption {
        variable: settings::SHAKE,
        value: SWITCH,
        help: "Be as late and as unordered as hardware may be, so that races show",
    },
    DeviceOption {
        variable: settings::SEED,
        value: "NUMBER",
        help: "Repeat the random choices of an earlier run [default: a new one, which is printed]",
    },
    DeviceOption {
        variable: settings::LOG,
        value: "off|warn|debug",
        help: "How much to say on stderr; warn names each kind of failure once [default: warn]",
    },
];

/// The options that were given, as flags or as variables.
pub struct DeviceOptions {
    given: Vec<Given>,
    /// How many hosts there are, if the options are a cluster's.
    hosts: Option<u8>,
}

struct Given {
    option: &'static DeviceOption,
    /// Only `--fault` can have several values.
    values: Vec<OsString>,
    as_flag: bool,
}

impl Given {
    /// The value for the option's variable. Fault files are read here, so that no other host needs them.
    fn value(&self) -> Result<OsString, Failure> {
        if self.option.variable != settings::FAULT {
            return Ok(self.values[0].clone());
        }
        let source = if self.as_flag {
            "--fault"
        } else {
            settings::FAULT
        };
        let faults = faults::gather(source, self.values.iter().map(OsString::as_os_str))?;
        Ok(faults.to_string().into())
    }
}

impl DeviceOptions {
    pub fn names_of_variables() -> impl Iterator<Item = &'static str> {
        OPTIONS.iter().map(|option| option.variable)
    }

    /// Makes these the options of a cluster. Its hosts have one interface, and none of this machine's.
    pub fn use_on_cluster(&mut self, hosts: u8) -> Result<(), Failure> {
        self.hosts = Some(hosts);
        let is_netdev = |given: &mut Given| given.option.variable == settings::NETDEV;
        let netdev = self.given.extract_if(.., is_netdev).next();
        match netdev.filter(|given| given.as_flag && given.values[0] != cluster::INTERFACE) {
            Some(given) => Err(Failure::Input(format!(
                "--netdev is {:?}: the hosts of a cluster are joined by {}",
                given.values[0],
                cluster::INTERFACE
            ))),
            None => Ok(()),
        }
    }

    /// The settings that the library will parse from the options, and the variables that carry them.
    pub fn resolve(&self) -> Result<(Settings, Variables), Failure> {
        let mut variables = Variables::default();
        for given in &self.given {
            variables.set(given.option.variable, given.value()?);
        }
        let chosen = Settings::from_variables(|name| variables.get(name));
        let chosen = chosen.map_err(|error| self.refuse(error.to_string()))?;
        // On a cluster's host, the variable holds the faults that the cluster carries out.
        let is_inherited =
            |given: &Given| given.option.variable == settings::FAULT && !given.as_flag;
        if self.hosts.is_some() || !(self.given.iter().any(is_inherited) && cluster::is_inside()) {
            let refuse = |bad| self.refuse(format!("{} has {bad}", settings::FAULT));
            cluster::check_faults(&chosen.faults, self.hosts).map_err(refuse)?;
        }
        if self.is_system()? {
            self.check_for_system(&chosen)?;
        }
        if let Some(name) = &chosen.netdev {
            let refuse =
                |error| self.refuse(format!("{} cannot be used: {error}", settings::NETDEV));
            netdev::choose(Some(name)).map_err(refuse)?;
        }
        if let Some(path) = self.profile_path(variables.get(settings::PROFILE))? {
            variables.set(settings::PROFILE, path);
        }
        // Paths are made absolute, since programs change directory.
        let capture = chosen
            .pcap
            .as_ref()
            .and_then(|path| std::path::absolute(path).ok());
        if let Some(path) = capture.filter(|path| path.to_str().is_some()) {
            variables.set(settings::PCAP, path);
        }
        if chosen.is_random() {
            let seed = match variables
                .get(settings::SEED)
                .is_some_and(|seed| !seed.is_empty())
            {
                true => chosen.seed,
                false => Seed(random() % 1_000_000),
            };
            say(format_args!("--seed {seed} repeats this run"));
            variables.set(settings::SEED, seed.to_string());
        }
        Ok((chosen, variables))
    }

    /// Whether calls go to the system's libraries.
    pub fn is_system(&self) -> Result<bool, Failure> {
        let value = |name: &str| {
            let given = self
                .given
                .iter()
                .find(|given| given.option.variable == name)?;
            Some(given.values[0].clone())
        };
        settings::switch(&value, settings::SYSTEM).map_err(|error| self.refuse(error.to_string()))
    }

    /// Refuses what would have no effect on a real adapter. Variables are let through, since they may be
    /// meant for an outer `softverbs run`.
    fn check_for_system(&self, chosen: &Settings) -> Result<(), Failure> {
        if self.hosts.is_some() {
            return Err(self.refuse(format!(
                "{} cannot be used on a cluster, whose hosts have no adapters",
                settings::SYSTEM
            )));
        }
        let flags = self.given.iter().filter(|given| given.as_flag);
        if let Some(name) =
            (flags.map(|given| given.option.variable)).find(|name| !WITH_SYSTEM.contains(name))
        {
            return Err(self.refuse(format!(
                "{name} describes our own device, so it cannot be combined with --system"
            )));
        }
        let checked = chosen
            .faults
            .0
            .iter()
            .try_for_each(Injection::check_on_system);
        checked.map_err(|bad| self.refuse(format!("{} has {bad}", settings::FAULT)))
    }

    /// Where each process finds the profile's file, whatever its working directory.
    fn profile_path(&self, given: Option<OsString>) -> Result<Option<PathBuf>, Failure> {
        let Some(given) = given.filter(|given| given.to_str().is_some_and(Profile::is_path)) else {
            return Ok(None);
        };
        let path = fs::canonicalize(&given).ok();
        let why = "each process reads it, so it must be a plain file, with a path in UTF-8";
        path.filter(|path| path.is_file() && path.to_str().is_some())
            .map(Some)
            .ok_or_else(|| self.refuse(format!("{} is {given:?}: {why}", settings::PROFILE)))
    }

    fn refuse(&self, message: String) -> Failure {
        let mut flags = self.given.iter().filter(|given| given.as_flag);
        variables::refuse(message, |name| {
            flags.any(|given| given.option.variable == name)
        })
    }
}

impl Args for DeviceOptions {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.iter().map(|option| {
            let flag = Arg::new(option.variable).long(variables::flag(option.variable));
            let flag = match option.value {
                SWITCH => flag
                    .action(ArgAction::Set)
                    .num_args(0)
                    .default_missing_value("1"),
                value if option.variable == settings::FAULT => {
                    flag.value_name(value).action(ArgAction::Append)
                }
                value => flag.value_name(value),
            };
            flag.value_parser(value_parser!(OsString))
                .env(option.variable)
                .hide_env_values(true)
                .help(option.help)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for DeviceOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = OPTIONS.iter().filter_map(|option| {
            Some(Given {
                option,
                values: matches.get_many(option.variable)?.cloned().collect(),
                as_flag: matches.value_source(option.variable)? == ValueSource::CommandLine,
            })
        });
        Ok(Self {
            given: given.collect(),
            hosts: None,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
