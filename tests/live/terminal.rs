//! `top` in a terminal, which is a tmux server of the test's own.

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Host, Process, Run, SOFTVERBS, wait_until};
use crate::scene::{Scene, says};

/// Shows whether the terminal is afterwards as it was before.
const SCRIPT: &str = r#"before=$(stty -g)
sh -c 'echo $$ >pid; exec "$TOP" top --interval 0.1'
echo "status $?"; [ "$(stty -g)" = "$before" ] && echo restored; read -r _"#;

struct Terminal<'a> {
    host: &'a Host,
    _server: Process,
}

impl<'a> Terminal<'a> {
    fn open(host: &'a Host) -> Self {
        let mut server = host.command("tmux");
        server
            .args(["-D", "-S", "tmux", "-f", "/dev/null"])
            .env("TOP", SOFTVERBS);
        let terminal = Self {
            host,
            _server: server.start(),
        };
        wait_until("tmux listens", || {
            let mut tmux = host.command("tmux");
            tmux.args(["-N", "-S", "tmux", "show", "-s"])
                .finish()
                .status
                .success()
        });
        terminal.tmux(&["new-session", "-d", "-x120", "-y30", "sh", "-c", SCRIPT]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = self.host.command("tmux");
        tmux.args(["-N", "-S", "tmux"])
            .args(arguments)
            .succeeds()
            .stdout
    }

    #[track_caller]
    fn shows(&self, text: &str) -> String {
        let mut screen = String::new();
        wait_until(&format!("the screen shows {text:?}"), || {
            screen = self.tmux(&["capture-pane", "-p"]);
            screen.contains(text)
        });
        screen
    }

    fn resize(&self, columns: u16, rows: u16) {
        self.tmux(&[
            "resize-window",
            &format!("-x{columns}"),
            &format!("-y{rows}"),
        ]);
    }

    #[track_caller]
    fn is_given_back(&self, status: i32) {
        says(&self.shows("restored"), &[&format!("status {status}\n")]);
        assert_eq!(
            self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]),
            "0 1\n"
        );
    }
}

#[test]
fn it_explains_the_chosen_process_in_a_window_of_any_size() {
    let scene = Scene::pair("no_receive", "shm");
    let is_first = scene.pid("requester") < scene.pid("responder");
    let terminal = Terminal::open(&scene.host);
    terminal.shows("responder");
    terminal.tmux(&["send-keys", if is_first { "Up" } else { "Down" }]);
    terminal.shows("has no receive posted");

    for (columns, rows) in [(1, 1), (200, 2), (3, 40), (20, 9), (50, 10)] {
        terminal.resize(columns, rows);
    }
    terminal.resize(44, 4);
    // Which other columns fit depends on how long the process ids are.
    wait_until("the narrow table shows", || {
        let screen = terminal.tmux(&["capture-pane", "-p"]);
        screen.contains("NAME") && screen.contains("SENT") && !screen.contains("DEVICE")
    });
    terminal.resize(120, 30);
    terminal.shows("has no receive posted");
    terminal.tmux(&["send-keys", "q"]);
    terminal.is_given_back(0);
}

#[test]
fn a_signal_ends_it_with_the_terminal_as_it_was() {
    let host = Host::local();
    let terminal = Terminal::open(&host);
    terminal.shows("No process of yours");
    let pid = std::fs::read_to_string(host.home().join("pid")).unwrap();
    kill_process(
        Pid::from_raw(pid.trim().parse().unwrap()).unwrap(),
        Signal::TERM,
    )
    .unwrap();
    terminal.is_given_back(128 + libc::SIGTERM);
}
