//! The completions and the man pages know what `--help` knows.

use std::fs;

use crate::common::{Host, Run, SOFTVERBS};

#[test]
fn bash_completes_subcommands_options_and_values() {
    let host = Host::local();
    let script = r#"eval "$("$0" completions bash)"
        COMP_WORDS=(softverbs "$@") COMP_CWORD=$#
        _softverbs softverbs "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    for (typed, completed) in [
        ("che", "check"),
        ("profile im", "import"),
        ("run --net", "--netdev"),
        ("env --format e", "env-file"),
        ("run --link u", "udp"),
        ("run --profile mlx", "mlx4 mlx5"),
        ("check --allow stale-", "stale-registration"),
        ("explain lost", "lost-wakeup"),
    ] {
        let mut bash = host.command("bash");
        let outcome = bash
            .args(["-c", script, SOFTVERBS])
            .args(typed.split(' '))
            .succeeds();
        assert_eq!(outcome.stdout.trim_end(), completed, "{outcome}");
    }
}

#[test]
fn each_subcommand_has_a_page_with_its_options_and_examples() {
    let host = Host::local();
    host.softverbs().args(["man", "pages/man1"]).succeeds();
    let page = |name: &str| {
        let path = host.home().join(format!("pages/man1/{name}.1"));
        fs::read_to_string(path).unwrap().replace("\\-", "-")
    };
    assert!(page("softverbs").contains("softverbs-run(1)"));
    assert!(page("softverbs-profile-import").contains("--device"));
    let run = page("softverbs-run");
    for part in [
        "--netdev",
        "SOFTVERBS_NETDEV",
        ".SH EXAMPLES\n.nf\nsoftverbs run -- ib_send_lat",
    ] {
        assert!(run.contains(part), "{part} is not in:\n{run}");
    }

    let outcome = host.softverbs().args(["man", "/dev/null/man1"]).finish();
    assert_eq!(outcome.status.code(), Some(125), "{outcome}");
}
