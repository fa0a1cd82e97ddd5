//! A program that nothing can be preloaded into is named, with the reason, and still runs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::common::{Host, Run};

/// Builds a program that exits with 7.
fn build(host: &Host, name: &str, flags: &[&str]) -> PathBuf {
    let (source, program) = (host.home().join("seven.c"), host.home().join(name));
    fs::write(&source, "int main(void) { return 7; }\n").unwrap();
    let mut cc = Command::new("cc");
    cc.args(flags)
        .arg("-o")
        .arg(&program)
        .arg(source)
        .succeeds();
    program
}

/// Another process writes the file. A child that we forked meanwhile would cause ETXTBSY.
fn write_program(host: &Host, name: &str, bytes: &[u8]) -> PathBuf {
    let (draft, program) = (host.home().join("draft"), host.home().join(name));
    fs::write(&draft, bytes).unwrap();
    Command::new("install").arg(draft).arg(&program).succeeds();
    program
}

#[track_caller]
fn assert_named(command: &mut Command, file: &Path, reason: &str) -> Option<i32> {
    let outcome = command.finish();
    let expected =
        format!("softverbs: {file:?} {reason}, so softverbs cannot be preloaded into it; ");
    assert!(outcome.stderr.starts_with(&expected), "{outcome}");
    outcome.status.code()
}

#[track_caller]
fn assert_silent(command: &mut Command) {
    let outcome = command.finish();
    assert_eq!(
        (outcome.status.code(), &*outcome.stderr),
        (Some(7), ""),
        "{outcome}"
    );
}

#[test]
fn a_static_program_is_named_however_it_is_started() {
    let host = Host::local();
    for flag in ["-static", "-static-pie"] {
        let program = build(&host, "fixed", &[flag]);
        let script = write_program(
            &host,
            "script",
            format!("#! {} -x\n", program.display()).as_bytes(),
        );
        let (mut searched, mut checked) = (host.run("fixed"), host.softverbs());
        searched.env("PATH", host.home());
        checked.arg("check").arg(&program);
        for mut command in [host.run(&program), host.run(script), searched, checked] {
            assert_eq!(
                assert_named(&mut command, &program, "is statically linked"),
                Some(7)
            );
        }
        assert_silent(host.run(&program).env("SOFTVERBS_LOG", "off"));
    }
}

#[test]
fn a_dynamic_program_and_the_loader_itself_are_not() {
    let host = Host::local();
    let program = build(&host, "plain", &[]);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let loader = maps.split_whitespace().find(|word| word.contains("/ld-"));
    assert_silent(&mut host.run(&program));
    assert_silent(host.run(loader.unwrap()).arg(&program));
}

#[test]
fn a_program_for_another_libc_or_architecture_is_named() {
    let host = Host::local();
    let musl = build(
        &host,
        "musl",
        &["-Wl,--dynamic-linker=/absent/ld-musl.so.1"],
    );
    let reason =
        r#"is built for another C library than glibc (its loader is "/absent/ld-musl.so.1")"#;
    assert_named(&mut host.run(&musl), &musl, reason);

    // The machine of an ELF header, set to one that no kernel or emulator knows.
    let mut bytes = fs::read(build(&host, "plain", &[])).unwrap();
    bytes[18..20].fill(0x7e);
    let foreign = write_program(&host, "foreign", &bytes);
    let reason = format!(
        "is built for another architecture than {}",
        std::env::consts::ARCH
    );
    assert_named(&mut host.run(&foreign), &foreign, &reason);
}

#[test]
fn a_file_that_is_no_program_is_left_for_the_system_to_judge() {
    let host = Host::local();
    let looping = format!("#!{}/bad\n", host.home().display());
    for bytes in [
        b"\x7fELF\x02\x01".as_slice(),
        b"#!",
        b"#!/absent\n",
        looping.as_bytes(),
    ] {
        let outcome = host.run(write_program(&host, "bad", bytes)).finish();
        assert!(!outcome.stderr.contains("preloaded"), "{outcome}");
        assert!(!outcome.stderr.contains("panicked"), "{outcome}");
    }
}

/// Makes a setuid and then a setgid copy of `printenv` for `owner`, and passes each to `check`.
fn with_set_id_programs(owner: Option<u32>, check: impl Fn(&mut Command, &Path, &str)) {
    let host = Host::local();
    let program = write_program(&host, "printenv", &fs::read("/usr/bin/printenv").unwrap());
    for (mode, reason) in [(0o4750, "is setuid"), (0o2750, "is setgid")] {
        chown(&program, owner, owner).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
        check(host.run(&program).arg("LD_PRELOAD"), &program, reason);
    }
}

#[test]
fn a_set_id_program_that_changes_neither_user_nor_group_is_served() {
    with_set_id_programs(None, |command, _, _| {
        assert_eq!(command.succeeds().stderr, "");
    });
}

/// The message comes exactly when the loader drops `LD_PRELOAD`.
#[test]
#[ignore = "only root can give a file away"]
fn as_root_a_program_that_changes_its_user_or_group_is_named() {
    const NOBODY: u32 = 65534;
    with_set_id_programs(Some(NOBODY), |command, program, reason| {
        let flags = statvfs(program).unwrap().f_flag;
        if flags.contains(StatVfsMountFlags::NOSUID) || rustix::thread::no_new_privs().unwrap() {
            assert_eq!(command.succeeds().stderr, "");
        } else {
            assert_eq!(assert_named(command, program, reason), Some(1));
        }
    });
}
