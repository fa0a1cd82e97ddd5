//! `--each`: a rank on every host.

use crate::common::Run;
use crate::{assert_ends, cluster, machine, sorted};

#[test]
fn ranks_get_torchruns_variables_and_their_lines_are_labelled() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT
        printf 'half ' >&2; printf 'a line' >&2";
    let outcome = cluster(&machine(), "--each", script).succeeds();
    assert_eq!(
        sorted(&outcome.stdout),
        [
            "[host1] 0/2 0/1 192.0.2.1:29500",
            "[host2] 1/2 0/1 192.0.2.1:29500"
        ]
    );
    assert_eq!(
        sorted(&outcome.stderr),
        ["[host1] half a line", "[host2] half a line"]
    );
}

#[test]
fn no_output_is_lost_or_mixed() {
    let outcome = cluster(&machine(), "--hosts 3 --each", "seq 20000").succeeds();
    for label in ["[host1] ", "[host2] ", "[host3] "] {
        let lines = outcome.stdout.lines();
        let numbers = lines.filter_map(|line| line.strip_prefix(label)?.parse::<u32>().ok());
        assert!(numbers.eq(1..=20000), "{label}");
    }
}

/// So many hosts need more ARP entries than Linux allows by default.
#[test]
fn forty_hosts_all_reach_each_other() {
    let script = r#"exec bash -c 'for host in $(seq 40); do : >/dev/tcp/host$host/9; done; :'"#;
    let outcome = cluster(&machine(), "--hosts 40 --each", script).succeeds();
    let refused = outcome.stderr.matches("connect: Connection refused");
    assert_eq!(refused.count(), 40 * 40, "{outcome}");
}

#[test]
fn the_first_failure_gives_the_status_and_ends_ranks_that_wait_for_it() {
    let script = "[ $RANK = 1 ] && exit 3; exec sleep 600";
    let outcome = cluster(&machine(), "--each", script).finish();
    assert_ends(&outcome, 3, "host2 exited with status 3");
    assert_ends(&outcome, 3, "ending the other hosts' commands");
}
