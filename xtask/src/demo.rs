//! `cargo xtask demo`: stock programs on the software device, and then the checker.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools::{self, command_line};
use crate::{packages, pair};

const PAIRS: [(&str, &str); 3] = [
    (
        "The ping-pong that comes with libibverbs",
        "ibv_rc_pingpong -g 1 -c",
    ),
    (
        "Latency of 8-byte sends",
        "ib_send_lat -x 1 -F -s 8 -n 100000",
    ),
    (
        "Bandwidth of 64 KiB writes",
        "ib_write_bw -x 1 -F -N -s 65536 -n 20000",
    ),
];

pub fn run() -> Result<()> {
    packages::install(packages::DEMO)?;
    let softverbs = tools::build_release()?;

    println!("\n# The device");
    tools::run(pair::softverbs_run(&softverbs).arg("ibv_devinfo"))?;

    for (title, line) in PAIRS {
        let port = pair::free_port()?;
        let [mut server, mut client] = [(); 2].map(|()| {
            let mut command = pair::softverbs_run(&softverbs);
            command.args(line.split(' ')).args(["-p", &port]);
            command
        });
        client.arg(pair::LOOPBACK);
        println!("\n# {title}");
        println!("$ {} &\n$ {}", command_line(&server), command_line(&client));
        print!("{}", pair::run(&mut server, &mut client)?);
    }

    println!(
        "\nRun your own with: {} run -- COMMAND",
        softverbs.display()
    );
    find_a_mistake(&softverbs)
}

fn find_a_mistake(softverbs: &Path) -> Result<()> {
    const FOUND_ERRORS: i32 = 66;
    println!("\n# A mistake that no adapter reports");

    let program = softverbs.with_file_name("stale");
    let mut cc = tools::cc();
    cc.args(["-g", "examples/stale.c", "-o"]);
    tools::run(cc.arg(&program).arg("-libverbs"))?;

    let mut check = Command::new(softverbs);
    check.args(["check", "--netdev", "lo", "--"]).arg(&program);
    println!("$ {}", command_line(&check));
    let status = check.status()?;
    ensure!(
        status.code() == Some(FOUND_ERRORS),
        "the checker ended with {status}"
    );
    Ok(())
}
