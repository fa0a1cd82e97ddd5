//! Four ranks of `mpi.c` under Open MPI, over UCX.

use std::fs;

use crate::common::{Host, Run};
use crate::{assert_moved, logged, source};

const RANKS: usize = 4;
/// Counted at both ends, what the largest messages need: one to each other rank, a put and a get.
const BYTES: usize = 2 * RANKS * (RANKS - 1 + 2) * (1 << 20);

const OPTIONS: &str = "--allow-run-as-root --bind-to none --mca mpi_yield_when_idle 1 -x HOME";

/// Stands for `ssh HOST COMMAND`, which passes on no variable. The other host needs a name of its own,
/// or it counts as this one.
const REMOTE_SHELL: &str = r#"shift
exec nsenter --target "$RESIDENT" --net --mount unshare --uts env -i PATH="$PATH" sh -c "hostname there; $*""#;

/// Runs the job from the first of one or two hosts, with an equal share of the ranks on each.
pub fn run(hosts: &[Host], transport: &str, qp_type: &str) {
    let (here, there) = (&hosts[0], &hosts[hosts.len() - 1]);
    let [program, remote_shell] = ["mpi", "remote-shell"].map(|name| here.home().join(name));
    let mut compiler = here.command("mpicc");
    compiler.env("OMPI_CC", "cc").arg(source("mpi.c"));
    compiler.arg("-o").arg(&program).succeeds();
    fs::write(&remote_shell, REMOTE_SHELL).expect("a script");
    let resident = there.command("sleep").arg("infinity").start();

    let slots = |host: &Host| format!("{}:{}", host.address(), RANKS / hosts.len());
    let places = hosts.iter().map(slots).collect::<Vec<_>>().join(",");
    let arguments = format!("{OPTIONS} -n {RANKS} --host {places} --mca plm_rsh_agent");
    let mut mpirun = logged(here, "mpirun", &arguments);
    mpirun.arg(format!("sh {}", remote_shell.display()));
    mpirun.env("RESIDENT", resident.id().to_string());
    mpirun.env("UCX_TLS", format!("{transport},self"));
    let outcome = mpirun
        .env("SOFTVERBS_RDMA_ONLY", "1")
        .arg(program)
        .succeeds();
    for rank in 0..RANKS {
        let verdict = format!("rank {rank} of {RANKS} is right");
        assert!(outcome.stdout.contains(&verdict), "{outcome}");
    }
    assert_moved(&outcome, qp_type, BYTES);
}

#[test]
fn rc_verbs() {
    run(&[Host::isolated()], "rc_v", "RC");
}

#[test]
fn ud_verbs() {
    run(&[Host::isolated()], "ud_v", "UD");
}

#[test]
fn rc_verbs_between_two_hosts() {
    run(&Host::pair(), "rc_v", "RC");
}

#[test]
fn the_checker_finds_no_error() {
    run(&[Host::isolated().checked()], "rc_v", "RC");
}
