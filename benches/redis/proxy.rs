//! A TCP proxy on loopback that puts Redis further away.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// Returns the URL of a proxy that adds `round_trip` to each exchange with the Redis on `port`, half of it each way. It
/// uses threads, whose sleeps are finer than Tokio's timers, and lasts as long as the process.
pub fn delaying(port: u16, round_trip: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for worker in listener.incoming().flatten() {
            let Ok(redis) = TcpStream::connect(("127.0.0.1", port)) else {
                return;
            };
            for (from, to) in [(&worker, &redis), (&redis, &worker)] {
                pass_on(
                    from.try_clone().unwrap(),
                    to.try_clone().unwrap(),
                    round_trip / 2,
                );
            }
        }
    });
    url
}

fn pass_on(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, chunks) = mpsc::channel();
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _other_end_closed =
                sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _other_end_closed = to.write_all(&bytes);
        }
        to.shutdown(Shutdown::Both)
    });
}
