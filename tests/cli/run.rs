//! `softverbs run` execs its command, and changes nothing but the variables that it must.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use crate::common::{Host, Run, SOFTVERBS, compile};

#[test]
fn the_command_keeps_the_process_id() {
    let host = Host::local();
    let process = host.run("sh").args(["-c", "echo $$"]).start();
    let id = process.id();
    assert_eq!(process.succeeds().stdout, format!("{id}\n"));
}

#[test]
fn the_exit_status_is_the_commands() {
    let host = Host::local();
    let status = |script| host.run("sh").args(["-c", script]).finish().status;
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -TERM $$").signal(), Some(libc::SIGTERM));
}

#[test]
fn signal_dispositions_and_the_mask_are_inherited() {
    let host = Host::local();
    for pipe in [libc::SIG_DFL, libc::SIG_IGN] {
        let signals = |mut grep: Command| {
            // SAFETY: these functions are async-signal-safe, and zeroes are an empty set.
            unsafe {
                grep.pre_exec(move || {
                    let mut blocked = std::mem::zeroed();
                    libc::sigaddset(&mut blocked, libc::SIGUSR1);
                    libc::sigprocmask(libc::SIG_SETMASK, &blocked, std::ptr::null_mut());
                    libc::signal(libc::SIGHUP, libc::SIG_IGN);
                    libc::signal(libc::SIGPIPE, pipe);
                    Ok(())
                });
            }
            grep.args(["-E", "^Sig(Blk|Ign|Cgt)", "/proc/self/status"])
                .succeeds()
                .stdout
        };
        let expected = signals(host.command("grep"));
        assert!(expected.contains("SigBlk:\t0000000000000200"), "{expected}");
        assert_eq!(signals(host.run("grep")), expected);
    }
}

#[test]
fn descriptors_are_inherited_and_none_is_added() {
    let host = Host::local();
    let descriptors = |prefix: &[&str]| {
        let mut sh = host.command("sh");
        sh.args(["-c", r#"exec "$@" ls /proc/self/fd <&- 7</dev/null"#, "sh"]);
        sh.args(prefix).succeeds().stdout
    };
    assert_eq!(descriptors(&[SOFTVERBS, "run", "--"]), descriptors(&[]));
}

#[test]
fn arguments_arrive_unchanged() {
    let host = Host::local();
    let arguments: [&[u8]; 6] = [b"--log", b"--", b"", b"a b", b"\xff\xfe", b"--help"];
    for separator in [&["run", "--"][..], &["run"]] {
        let mut run = host.softverbs();
        run.args(separator)
            .args(["sh", "-c", r#"printf '%s|' "$@" >out"#, "sh"]);
        run.args(arguments.map(OsStr::from_bytes)).succeeds();
        assert_eq!(
            fs::read(host.home().join("out")).unwrap(),
            b"--log|--||a b|\xff\xfe|--help|"
        );
    }
}

#[test]
fn a_command_that_cannot_start_gives_126_or_127() {
    let host = Host::local();
    fs::write(host.home().join("data"), "").unwrap();
    for (program, status, message) in [
        ("./absent", 127, r#"cannot run "./absent": No such file"#),
        ("\x1b[2J", 127, r#"cannot run "\u{1b}[2J": No such file"#),
        ("./data", 126, r#"cannot run "./data": Permission denied"#),
        ("/", 126, r#"cannot run "/": Permission denied"#),
    ] {
        let outcome = host.run(program).env("PATH", "/usr/bin").finish();
        assert_eq!(outcome.status.code(), Some(status), "{outcome}");
        assert!(outcome.stderr.contains(message), "{outcome}");
    }
    assert_eq!(host.softverbs().arg("run").finish().status.code(), Some(2));
}

#[test]
fn children_find_our_libraries_under_every_name() {
    let host = Host::local();
    let loaded = compile("loaded", &["tests/cli/loaded.c"]);
    let script = r#"echo "$LD_PRELOAD"; "$0"; true"#;
    let outcome = host.run("sh").args(["-c", script]).arg(loaded).succeeds();
    let (preload, found) = outcome.stdout.split_once('\n').unwrap();
    assert_eq!(
        found.lines().collect::<Vec<_>>(),
        preload.split(':').skip(1).collect::<Vec<_>>()
    );
    assert_eq!(outcome.stderr, "");
}

#[test]
fn the_users_preload_follows_only_the_hooks_and_works() {
    let host = Host::local();
    let library = compile(
        "interposer.so",
        &["-shared", "-fPIC", "tests/cli/interposer.c"],
    );
    fs::copy(library, host.home().join("interposer.so")).unwrap();
    let mut sh = host.run("sh");
    sh.env("LD_PRELOAD", "./interposer.so libm.so.6");
    let outcome = sh.args(["-c", "echo $PPID $LD_PRELOAD"]).succeeds();
    assert!(
        outcome.stdout.starts_with("424242 /")
            && outcome
                .stdout
                .contains("-hooks.so:./interposer.so:libm.so.6:/"),
        "{outcome}"
    );
}

#[test]
fn a_nested_run_replaces_the_outer_one() {
    let host = Host::local();
    let print = ["printenv", "LD_PRELOAD", "ASAN_OPTIONS", "VALGRIND_OPTS"];
    let inner_cache = format!("XDG_CACHE_HOME={}", host.home().display());
    let inner = [&inner_cache, SOFTVERBS, "run", "--"];
    let alone = host.command("env").args(inner).args(print).succeeds();
    let nested = host.run("env").args(inner).args(print).succeeds();
    assert_eq!(nested.stdout, alone.stdout);
}

#[test]
fn the_users_sanitizer_options_are_kept() {
    let host = Host::local();
    for (theirs, ours) in [
        (
            "detect_leaks=0",
            "verify_asan_link_order=0:detect_leaks=0\n",
        ),
        ("verify_asan_link_order=1", "verify_asan_link_order=1\n"),
    ] {
        let mut printenv = host.run("printenv");
        printenv.arg("ASAN_OPTIONS").env("ASAN_OPTIONS", theirs);
        assert_eq!(printenv.succeeds().stdout, ours);
    }
}

#[test]
#[cfg(feature = "system-tests")]
fn a_program_built_with_address_sanitizer_runs() {
    let loaded = compile("loaded-asan", &["-fsanitize=address", "tests/cli/loaded.c"]);
    assert_eq!(Host::local().run(loaded).succeeds().stderr, "");
}
