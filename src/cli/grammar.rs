//! The subcommands, and what `--help` says of each.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueHint};

use super::environment::Format;
use super::options::DeviceOptions;
use super::run::RunFlags;
use super::{check, cluster, inject, live, profile, report, trace};
use softverbs_observe::check::rule::Rule;

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "\
`softverbs help COMMAND` has more on each. Output has colour on a terminal, unless NO_COLOR is set.

Examples:
  softverbs run -- ibv_devinfo
  softverbs check -- ./my-test"
)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command, and its children, with a software RDMA device
    #[command(after_help = "\
softverbs becomes COMMAND, so the process id, signals and exit status are COMMAND's. If it cannot,
the status is 2 for a bad option, 126 for a COMMAND that cannot run, 127 for one that is not found,
and otherwise 125. With --require or --timeout it stays, as COMMAND's parent.

Example:
  softverbs run -- ib_send_lat -x 1 &
  sleep 1
  softverbs run -- ib_send_lat -x 1 localhost")]
    Run(RunFlags),
    /// Print the variables that `run` would set, for a shell or a CI job
    #[command(after_help = "\
Examples:
  eval \"$(softverbs env)\"
  softverbs env --format env-file >> \"$GITHUB_ENV\"
  softverbs env --prefix /opt/softverbs > /etc/profile.d/softverbs.sh")]
    Env {
        #[command(flatten)]
        device: DeviceOptions,
        /// How to write the variables
        #[arg(long, value_enum, default_value_t = Format::Sh)]
        format: Format,
        /// Put the libraries in DIR/lib/softverbs, for a container image, and not in your cache
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        prefix: Option<PathBuf>,
    },
    /// Run a command as `run` does, and say what its verbs calls do wrong, and where
    #[command(after_help = "\
The exit status is 66 if an error was found, 67 if no process opened a device, and otherwise
COMMAND's. Compile with -g to get source lines. Where something else starts the processes, set
SOFTVERBS_CHECK=1 and SOFTVERBS_REPORT with `run` or `env`, and then use `report`.

Examples:
  softverbs check -- ./my-test
  softverbs check --report findings.jsonl --allow leak -- mpirun -n 4 ./solver
  softverbs check --abort -- gdb --args ./my-test")]
    Check {
        #[command(flatten)]
        run: RunFlags,
        #[command(flatten)]
        flags: check::CheckFlags,
    },
    /// Make several hosts on this machine, without root, and run a command on the first
    #[command(after_help = "\
The hosts are host1, host2 and so on, at 192.0.2.1 and up. They talk RoCEv2 over a private bridge
with no route out. `ssh` reaches them, and MPI launchers find them. When COMMAND ends, so does the
cluster. The exit status is COMMAND's, or that of `run` or `check`.

Examples:
  softverbs cluster --hosts 4 --rdma-only -- mpirun -n 4 ./solver
  softverbs cluster --hosts 4 --each --check -- python3 train.py
  softverbs cluster --fault cut=host2,after=5s,for=1s -- sh -c 'ssh host2 ./server & ./client host2'")]
    Cluster(cluster::Flags),
    /// Run a command as `run` does, and show each verbs and CM call, completion and event
    #[command(after_help = "\
Lines and the summary go to stderr. The exit status is COMMAND's, or 125 if a FILE cannot be written
whole.

Examples:
  softverbs trace -- ./my-test
  softverbs trace --call 'rdma_*,ibv_modify_qp' -- ./my-test
  softverbs trace --summary --output trace.json -- mpirun -n 4 ./solver")]
    Trace {
        #[command(flatten)]
        run: RunFlags,
        #[command(flatten)]
        flags: trace::TraceFlags,
    },
    /// Print the findings in the checker's reports, and give the verdict
    #[command(after_help = "\
Given the reports of both hosts, it also names the cause of a request that failed between them.
The exit status is 66 if there is an error, 2 if a file cannot be read whole, and otherwise 0.

Examples:
  softverbs report findings-*.jsonl
  softverbs report --generate-suppressions findings.jsonl > known.supp")]
    Report(report::Flags),
    /// List, show or import the profiles of adapters
    #[command(after_help = "\
Examples:
  softverbs profile list
  softverbs run --profile mlx5 -- ibv_devinfo")]
    Profile {
        #[command(subcommand)]
        action: profile::Action,
    },
    /// Arm faults in a process that is running
    #[command(after_help = "\
The exit status is 2 if a fault is refused, and 1 if the process cannot be reached.

Examples:
  softverbs inject 4242 port=down,for=2s
  softverbs inject 4242 op=write,status=REM_ACCESS_ERR,nth=1
  softverbs inject --clear 4242
  softverbs inject 4242 cut=host2,for=2s")]
    Inject(inject::Flags),
    /// Print softverbs.h, with which a test in C or C++ arms faults itself
    #[command(after_help = "\
Example:
  softverbs header > tests/softverbs.h")]
    Header,
    /// List your processes and their QPs, and say why a queue is stuck
    #[command(after_help = "\
It also reads a process that is stopped in a debugger, and wakes none. A queue is stuck if it has
work and has not moved between two looks, a quarter of a second apart. The exit status is 1 if a PID
has no device that can be read, or with --stuck, if anything is stuck.

Examples:
  softverbs ps
  softverbs ps --stuck --fabric job-7
  softverbs ps --json 4711")]
    Ps(live::ps::Flags),
    /// Show the rates of your processes and their QPs, live
    #[command(after_help = "\
The arrow keys choose a process, and q quits. Without a terminal it prints each update as text.

Examples:
  softverbs top
  softverbs top --interval 5 --count 12 > rates.txt")]
    Top(live::top::Flags),
    /// Say which ways to memory and to the network work here, and how to get the faster ones
    #[command(after_help = "\
Give it the options that you give to `run`. It sends nothing beyond loopback. The exit status is 1 if
programs would not work.

Examples:
  softverbs doctor
  softverbs doctor --netdev eth1 --udp-port 14791")]
    Doctor {
        #[command(flatten)]
        device: DeviceOptions,
    },
    /// Explain a rule of the checker, or list them all
    #[command(after_help = "\
Examples:
  softverbs explain
  softverbs explain stale-registration")]
    Explain {
        /// A name from a finding, such as stale-registration
        rule: Option<Rule>,
    },
    /// Print a script with which a shell completes this command
    #[command(after_help = "\
Examples:
  softverbs completions bash > ~/.local/share/bash-completion/completions/softverbs
  softverbs completions fish > ~/.config/fish/completions/softverbs.fish
  source <(softverbs completions zsh)")]
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages of this command
    #[command(after_help = "\
Example:
  softverbs man ~/.local/share/man/man1")]
    Man {
        /// Where to put softverbs.1 and the pages of the subcommands
        #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
        directory: PathBuf,
    },
}
