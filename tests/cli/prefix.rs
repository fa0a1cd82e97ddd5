//! `softverbs env --prefix` installs all that a container image needs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::common::{Host, Run, SOFTVERBS};

#[test]
fn any_user_has_the_device_with_the_variables_alone() {
    let host = Host::local();
    let mut sh = host.command("sh");
    let lay = r#"umask 077; exec "$0" env --prefix opt/image --format env-file"#;
    let variables = sh.args(["-c", lay, SOFTVERBS]).succeeds().stdout;

    let directory = host
        .home()
        .canonicalize()
        .unwrap()
        .join("opt/image/lib/softverbs");
    let preload = format!(
        "LD_PRELOAD={0}/libsoftverbs-hooks.so:{0}/libibverbs.so.1:",
        directory.display()
    );
    assert!(variables.contains(&preload), "{variables}");
    for path in directory.ancestors().take(4) {
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o755, "{path:?}");
    }
    let host = host.unprivileged();
    let mut ls = host.command("ls");
    ls.envs(variables.lines().filter_map(|line| line.split_once('=')));
    let outcome = ls.arg("/sys/class/infiniband").succeeds();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("softverbs0\n", ""));

    // Where all is in place nothing is written, so the image may be another's, or read-only.
    let mut again = host.softverbs();
    again.args(["env", "--prefix", "opt/image", "--format", "env-file"]);
    assert_eq!(again.succeeds().stdout, variables);
}

#[test]
fn the_files_of_another_version_are_replaced_and_the_systems_are_kept() {
    let host = Host::local();
    let (ours, theirs) = ("lib/softverbs/libibverbs.so.1", "lib/libibverbs.so.1");
    fs::create_dir_all(host.home().join("lib/softverbs")).unwrap();
    for name in [ours, theirs] {
        fs::write(host.home().join(name), "old").unwrap();
    }
    host.softverbs().args(["env", "--prefix", "."]).succeeds();
    let read = |name| fs::read(host.home().join(name)).unwrap();
    assert!(read(ours).starts_with(b"\x7fELF"));
    assert_eq!(read(theirs), b"old");
}

#[test]
fn a_prefix_that_cannot_serve_is_refused() {
    let host = Host::local();
    fs::write(host.home().join("file"), "").unwrap();
    for (prefix, why) in [
        ("a b", "LD_PRELOAD cannot hold this path"),
        ("file", "Not a directory"),
    ] {
        let outcome = host.softverbs().args(["env", "--prefix", prefix]).finish();
        assert_eq!(
            (outcome.status.code(), &*outcome.stdout),
            (Some(125), ""),
            "{outcome}"
        );
        let expected = format!("softverbs: cannot write to {prefix:?}: {why}");
        assert!(outcome.stderr.starts_with(&expected), "{outcome}");
    }
    assert!(!host.home().join("a b").exists());
}
