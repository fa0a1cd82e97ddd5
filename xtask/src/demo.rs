//! `cargo xtask demo`: stock programs on the software device.

use anyhow::Result;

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
    Ok(())
}
