//! Colour and progress are for a terminal alone.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::common::{Host, Run};

const FINDING: &str =
    r#"{"version":1,"rule":"leak","severity":"note","message":"m","pid":1,"stacks":[]}"#;

/// `softverbs`, with these variables and no others that bear on colour.
fn softverbs(host: &Host, arguments: &[&str], variables: &[(&str, &str)]) -> Command {
    let mut command = host.softverbs();
    for name in ["NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "CI"] {
        command.env_remove(name);
    }
    command.args(arguments).env("TERM", "xterm");
    command.envs(variables.iter().copied());
    command
}

/// What the command writes to a terminal. `meanwhile` is called once it has started.
fn on_terminal(mut command: Command, meanwhile: impl FnOnce(&mut Child)) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags).unwrap();
    unlockpt(&ours).unwrap();
    let theirs = || -> OwnedFd { ioctl_tiocgptpeer(&ours, flags).unwrap() };
    let mut child = command.stdout(theirs()).stderr(theirs()).spawn().unwrap();
    drop(command);
    meanwhile(&mut child);
    let mut text = Vec::new();
    // The read ends with EIO when the terminal's other side is closed.
    let _ = File::from(ours).read_to_end(&mut text);
    assert!(child.wait().unwrap().success());
    String::from_utf8(text).unwrap()
}

#[test]
fn colour_follows_the_terminal_and_the_users_wish() {
    let host = Host::local();
    fs::write(host.home().join("report"), FINDING).unwrap();
    for arguments in [
        &["--help"][..],
        &["report", "report"],
        &["doctor", "--link", "shm"],
    ] {
        for (variables, on_a_terminal, in_a_file) in [
            (&[][..], true, false),
            (&[("NO_COLOR", "")], true, false),
            (&[("NO_COLOR", "1")], false, false),
            (&[("TERM", "dumb")], false, false),
            (&[("CLICOLOR", "0")], false, false),
            (&[("CLICOLOR_FORCE", "1")], true, true),
            (&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")], false, false),
        ] {
            let command = || softverbs(&host, arguments, variables);
            let texts = [on_terminal(command(), |_| {}), command().succeeds().stdout];
            let coloured = texts.map(|text| text.contains('\x1b'));
            assert_eq!(
                coloured,
                [on_a_terminal, in_a_file],
                "{arguments:?} {variables:?}"
            );
        }
    }
}

#[test]
fn long_work_shows_progress_on_a_terminal_and_then_takes_it_away() {
    let host = Host::local();
    let command = |term| {
        let mut command = softverbs(&host, &["report", "/dev/stdin"], &[("TERM", term)]);
        command.stdin(Stdio::piped());
        command
    };
    let feed_slowly = |child: &mut Child| {
        let mut input = child.stdin.take().unwrap();
        // More than a pipe holds, so the work has begun when this returns.
        input.write_all(&vec![b' '; 2 << 20]).unwrap();
        thread::sleep(Duration::from_millis(600));
        input.write_all(FINDING.as_bytes()).unwrap();
    };
    let text = on_terminal(command("xterm"), feed_slowly);
    assert!(
        text.starts_with("\r\x1b[Ksoftverbs: report 1 of 1, line 1\r\x1b[K"),
        "{text:?}"
    );
    let text = on_terminal(command("dumb"), feed_slowly);
    assert!(text.starts_with("note[leak]"), "{text:?}");
}
