//! What goes into logs, errors and metrics.

use std::{
    io,
    sync::{Arc, Mutex},
};

use http::Request;
use tower_pace::Policy;

use crate::mock::*;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Takes this thread's events for as long as the guard lives.
    pub fn capture() -> (Log, impl Sized) {
        let log = Log::default();
        let writer = log.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_ansi(false)
            .with_writer(move || writer.clone());
        // With a single subscriber, other tests' threads could switch an event off for this one.
        let second = tracing::Dispatch::new(tracing_subscriber::registry());
        (
            log,
            (
                second,
                tracing::subscriber::set_default(subscriber.finish()),
            ),
        )
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn with_secrets<B>(body: B) -> Request<B> {
    Request::get("http://user:secret@a.test/secret?token=secret")
        .header("authorization", "Bearer secret")
        .body(body)
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn events_name_host_reason_and_duration_and_nothing_secret() {
    let (log, _guard) = Log::capture();
    let server = Mock::new(|hit| {
        reply(
            if hit.index == 1 { 200 } else { 429 },
            ["retry-after: 90", "", "", "", "retry-after: 900"][hit.index],
        )
    });
    let client = server.with(Policy::new().scope_by_credential());
    client.send(with_secrets(())).await.unwrap();
    for _ in 0..3 {
        client.send(with_secrets(1u8)).await.unwrap();
    }
    let error = client.send(with_secrets(())).await.unwrap_err();

    let log = log.text();
    for event in [
        r#"refusal host="a.test" reason="429" duration=9"#,
        r#"hold host="a.test" reason="429" duration=9"#,
        r#"retry host="a.test" reason="refusal" duration=9"#,
        r#"wait host="a.test" reason="hold" duration=9"#,
        "calls wait for over a minute",
    ] {
        assert!(log.contains(event), "no {event} in:\n{log}");
    }
    assert_eq!(log.matches("replay_with").count(), 1);
    let everything = format!(
        "{log} {error} {error:?} {:?} {:?}",
        client.pacer(),
        client.pacer().statuses()
    );
    assert!(!everything.contains("secret"), "{everything}");
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn metrics_count_calls_under_bounded_labels() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let client = Mock::new(|hit| {
        if hit.index == 0 {
            reply(429, "")
        } else {
            reply(200, &trio(90, 80, 60.0))
        }
    })
    .client();
    in_turn(&client, "/", 1).await;
    for host in 0..500 {
        in_turn(&client, &format!("http://{host}.test/"), 1).await;
    }

    let all = recorder.snapshotter().snapshot().into_vec();
    let value = |name: &str, host: &str| {
        let is_it = |key: &metrics::Key| {
            key.name() == name && key.labels().all(|label| label.value() == host)
        };
        &all.iter().find(|(key, ..)| is_it(key.key())).unwrap().3
    };
    assert_eq!(
        value("tower_pace_sent_total", "a.test"),
        &DebugValue::Counter(2)
    );
    assert_eq!(
        value("tower_pace_sent_total", "other"),
        &DebugValue::Counter(401)
    );
    assert_eq!(
        value("tower_pace_refused_total", "a.test"),
        &DebugValue::Counter(1)
    );
    assert_eq!(
        value("tower_pace_queued", "a.test"),
        &DebugValue::Gauge(0.0.into())
    );
    assert_eq!(
        value("tower_pace_credit", "a.test"),
        &DebugValue::Gauge(80.0.into())
    );
    assert!(
        matches!(value("tower_pace_waited_seconds", "a.test"), DebugValue::Histogram(waits) if waits.len() == 1)
    );
    assert_eq!(all.len(), 100 * 5 + 4);
}
