//! A TCP proxy on loopback that puts Redis further away.

use std::{io, thread, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};

/// Returns the URL of a proxy that adds about `round_trip` to each exchange with the Redis on `port`. It has one thread, and
/// lasts as long as the process.
pub fn delaying(port: u16, round_trip: Duration) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = TcpListener::from_std(listener).unwrap();
        while let Ok((worker, _)) = listener.accept().await {
            tokio::spawn(pass_on(worker, port, round_trip));
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    thread::spawn(move || runtime.unwrap().block_on(serve));
    url
}

/// A worker here has one request on its way at a time, so the whole delay can go on the reply.
async fn pass_on(mut worker: TcpStream, port: u16, delay: Duration) -> io::Result<()> {
    let mut redis = TcpStream::connect(("127.0.0.1", port)).await?;
    worker.set_nodelay(true).and(redis.set_nodelay(true))?;
    let ((mut from_worker, mut to_worker), (mut from_redis, mut to_redis)) =
        (worker.split(), redis.split());
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from_redis.read(&mut buffer).await? {
            sleep(delay).await;
            to_worker.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::try_join!(tokio::io::copy(&mut from_worker, &mut to_redis), replies).map(drop)
}
