//! A bare UDP ping-pong that spins on its socket: the lower bound for any protocol between hosts.
//! It takes perftest's options, and prints its samples as perftest does.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Instant;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    #[arg(short)]
    size: usize,
    #[arg(short = 'n')]
    iterations: usize,
    #[arg(short)]
    port: u16,
    /// The server's address. Without it, this process is the server
    server: Option<IpAddr>,
}

pub fn run(options: &Options) -> Result<()> {
    let local = (Ipv4Addr::UNSPECIFIED, options.port);
    let socket = UdpSocket::bind(local)?;
    socket.set_nonblocking(true)?;
    let mut message = vec![0; options.size];
    let Some(server) = options.server else {
        // Listening is how a server says that it is ready.
        TcpListener::bind(local)?.accept()?;
        for _ in 0..options.iterations {
            let client = spin(&socket, &mut message)?;
            socket.send_to(&message, client)?;
        }
        return Ok(());
    };

    let server = SocketAddr::new(server, options.port);
    TcpStream::connect(server)?;
    let mut round_trips = Vec::with_capacity(options.iterations);
    for _ in 0..options.iterations {
        let start = Instant::now();
        socket.send_to(&message, server)?;
        spin(&socket, &mut message)?;
        round_trips.push(start.elapsed());
    }
    for (index, round_trip) in round_trips.iter().enumerate() {
        println!("{index}, {}", round_trip.as_secs_f64() * 1e6 / 2.0);
    }
    Ok(())
}

fn spin(socket: &UdpSocket, message: &mut [u8]) -> io::Result<SocketAddr> {
    loop {
        match socket.recv_from(message) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            other => return other.map(|(_, source)| source),
        }
    }
}
