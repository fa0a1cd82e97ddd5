//! A short soak. `cargo xtask soak` makes it longer, through `SOAK`.

use std::{env, fs};

use crate::common::{Host, SOFTVERBS, compile};

/// The seed, the workers, and the most kills and seconds.
const SHORT: &str = "1 6 300 20";

#[test]
fn survivors_are_unharmed() {
    let sources = [
        "-O2",
        "tests/survival/soak/completions.c",
        "tests/survival/soak/connections.c",
        "tests/survival/soak/disruptions.c",
        "tests/survival/soak/memory.c",
        "tests/survival/soak/requests.c",
        "tests/survival/soak/supervisor.c",
        "tests/survival/soak/worker.c",
        "tests/conformance/harness/check.c",
    ];
    let (host, program) = (Host::isolated(), compile("soak", &sources));
    let mut soak = host.run(program);
    soak.args(env::var("SOAK").as_deref().unwrap_or(SHORT).split(' '));
    soak.env("SOFTVERBS", SOFTVERBS).env("TMPDIR", host.home());
    // Requests fail all the time, as they should.
    soak.env("SOFTVERBS_NETDEV", "lo")
        .env("SOFTVERBS_LOG", "off");
    // The library turns a panic into an error, and says so on stderr. The soak has its own deadlines.
    let outcome = soak.stdout(std::io::stdout()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&outcome.stderr), "");
    assert!(outcome.status.success(), "{}", outcome.status);
    assert_eq!(fs::read_dir(host.home()).unwrap().count(), 0);
}
