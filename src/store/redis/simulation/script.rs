//! Holds the model against the real script in a real Redis, so that the simulation speaks for both.

#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../../../../tests/redis/server.rs"]
mod server;

use self::server::Redis;
use super::{model::Key, secs};
use crate::{
    base::Time,
    store::redis::{
        client::{Client, Topology},
        link::Keys,
        protocol::message::{Cursor, Reply, Request, split_stamp},
        transport::{Signal, Transport},
    },
};

fn keys() -> Keys {
    Keys {
        own: "test:{a}".into(),
        whole: "test:{a}".into(),
        shares_holds: true,
    }
}

fn client(redis: &Redis) -> Client {
    Client::new(Topology::from_urls([redis.url()]).unwrap())
}

fn cursor_after(reply: &Reply) -> Option<Cursor> {
    Some(Cursor {
        number: reply.from + reply.entries.len() as u64,
        stamp: split_stamp(reply.entries.last()?)?.0,
    })
}

fn write(cursor: Cursor) -> Request {
    Request {
        cursor,
        entry: vec![0, 255, 13, 10],
        ttl: secs(3_600),
        ..Request::default()
    }
}

#[tokio::test]
async fn the_model_answers_as_the_script_does() {
    let (redis, mut model, mut rng) = (
        Redis::start(&[]),
        Key::default(),
        fastrand::Rng::with_seed(1),
    );
    let (client, mut cursors, mut last) =
        (client(&redis), [Cursor::default(); 4], Reply::default());
    for step in 0..1_500 {
        if step % 500 == 499 {
            redis.ask::<()>("FLUSHALL");
            model = Key::default();
        }
        // The last worker looks seldom, so it falls behind the summaries.
        let worker = rng.usize(..40).min(2) + usize::from(rng.u8(..50) == 0);
        let some_bytes =
            |rng: &mut fastrand::Rng, one_in| vec![rng.u8(..); usize::from(rng.u8(..one_in) == 0)];
        let request = Request {
            entry: [some_bytes(&mut rng, 2), some_bytes(&mut rng, 2)].concat(),
            summary: some_bytes(&mut rng, 12),
            hold: if rng.u8(..20) == 0 {
                last.now + secs(rng.u64(..100))
            } else {
                Time::PAST
            },
            known_reset: last.reset - i64::from(rng.u8(..4) == 0),
            reset_token: (rng.u8(..50) == 0).then(|| rng.u64(..2)),
            listens_for: secs((step % 500 == 250).into()),
            ..write(cursors[worker])
        };
        last = client.exchange(&keys(), &request).await.unwrap();
        assert_eq!(
            model.run(&request, last.now, None).0,
            last,
            "step {step}: {request:?}"
        );
        cursors[worker] = cursor_after(&last).unwrap_or(cursors[worker]);
    }
    assert!(
        redis.ask::<u32>("HLEN test:{a}") < 150,
        "old entries are deleted"
    );
}

#[tokio::test]
async fn a_push_is_the_entry_and_the_place_that_it_follows() {
    let redis = Redis::start(&[]);
    let client = std::sync::Arc::new(client(&redis));
    let mut signals = client.clone().subscribe(&keys());
    assert!(matches!(signals.recv().await, Some(Signal::Listening)));
    let first = client
        .exchange(&keys(), &write(Cursor::default()))
        .await
        .unwrap();
    assert!(
        matches!(signals.recv().await, Some(Signal::Push(_))),
        "a first entry is always pushed"
    );
    let request = Request {
        listens_for: secs(60),
        ..write(cursor_after(&first).unwrap())
    };
    let second = client.exchange(&keys(), &request).await.unwrap();
    let Some(Signal::Push(push)) = signals.recv().await else {
        panic!("nothing was pushed");
    };
    assert_eq!(
        (push.follows, vec![push.entry]),
        (request.cursor, second.entries)
    );

    redis.ask::<()>("CLIENT KILL TYPE pubsub");
    assert!(signals.recv().await.is_none());
}

/// The key is made to look as if a primary whose clock was an hour ahead had written it.
#[tokio::test]
async fn the_feeds_clock_and_its_hold_outlast_a_clock_that_is_set_back() {
    let redis = Redis::start(&[]);
    let client = client(&redis);
    let first = client
        .exchange(&keys(), &write(Cursor::default()))
        .await
        .unwrap();
    let (stamp, hold) = (first.now + secs(3_600), first.now + secs(3_660));
    redis.ask::<()>(&format!(
        "HSET test:{{a}} stamp {} hold {}",
        stamp.as_micros(),
        hold.as_micros()
    ));
    for _ in 0..2 {
        let reply = client
            .exchange(&keys(), &write(Cursor::default()))
            .await
            .unwrap();
        assert!(
            (stamp..hold).contains(&reply.now) && reply.hold == hold,
            "{reply:?}"
        );
    }
}
