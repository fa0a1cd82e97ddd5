//! `top` without a terminal.

use crate::common::{Host, Run};
use crate::scene::{Scene, says};

#[test]
fn it_prints_updates_while_processes_come_and_go() {
    let host = Host::local();
    let top = host.softverbs().args(["top", "--interval=0.1"]).start();
    top.wait_until_it_prints("No process of yours");

    let Scene {
        process,
        host: _host,
    } = Scene::on(host, "stream::processes", "shm");
    top.wait_until("it shows a rate", || {
        let text = top.stdout();
        let rows = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        // Each request moves 10 kB.
        rows.into_iter().any(|row| match row[..] {
            [
                _,
                "requester",
                "softverbs0",
                "running",
                "1",
                _,
                posts,
                sent,
                "MB/s",
                "0",
                "B/s",
            ] => {
                let ratio = sent.parse::<f64>().unwrap() * 100.0 / posts.parse::<f64>().unwrap();
                (0.9..1.1).contains(&ratio)
            }
            _ => false,
        })
    });
    drop(process);
    top.wait_until("the list is empty again", || {
        (top.stdout().lines().last()).is_some_and(|line| line.starts_with("No process"))
    });
    assert!(!top.stdout().contains('\x1b'));
}

#[test]
fn a_bad_interval_is_refused() {
    for interval in ["0", "nan", "1e99", "soon"] {
        let outcome = (Host::local()
            .softverbs()
            .args(["top", "--interval", interval]))
        .finish();
        assert_eq!(outcome.status.code(), Some(2));
        says(&outcome.stderr, &["from 0.1 to 3600"]);
    }
}
