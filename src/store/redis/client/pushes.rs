//! The second connection, on which Redis pushes entries to the hosts that wait for other workers.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, future::select};
use redis::{
    ConnectionInfo,
    aio::{PubSubSink, PubSubStream},
};
use tokio::{
    sync::{mpsc, watch},
    task::AbortHandle,
    time::timeout,
};

use super::connection::{CONNECT_TIMEOUT, Client};
use crate::{
    lock,
    store::redis::{
        protocol::message::Push,
        transport::{MAX_SIGNALS, Signal, Signals},
    },
};

/// By channel. Layers that were given clones of one store can listen to the same.
type Listeners = Arc<Mutex<HashMap<String, Vec<mpsc::Sender<Signal>>>>>;

pub(super) struct Subscriber {
    /// Held while a channel gains or loses a listener, so that Redis gets those changes in their order.
    sink: tokio::sync::Mutex<PubSubSink>,
    listeners: Listeners,
    reader: AbortHandle,
    /// The reader has the other end, so this closes with it.
    open: watch::Sender<()>,
}

pub(super) fn subscribe(client: Arc<Client>, channel: String) -> Signals {
    let (sender, signals) = mpsc::channel(MAX_SIGNALS);
    tokio::spawn(async move {
        if let Some(subscriber) = client.subscriber().await {
            subscriber.serve(channel, sender).await;
        }
    });
    signals
}

async fn read(mut messages: PubSubStream, listeners: Listeners, _open: watch::Receiver<()>) {
    while let Some(message) = messages.next().await {
        let (listeners, push) = (lock(&listeners), Push::parse(message.get_payload_bytes()));
        if let Some((listeners, push)) = listeners.get(message.get_channel_name()).zip(push) {
            for listener in listeners {
                let _behind_or_gone = listener.try_send(Signal::Push(push.clone()));
            }
        }
    }
}

impl Subscriber {
    /// Any node of a cluster will do, since each passes on what the others publish.
    pub async fn connect(nodes: &[ConnectionInfo]) -> Option<Subscriber> {
        for node in nodes {
            let client = redis::Client::open(node.clone()).ok()?;
            if let Ok(Ok(connection)) = timeout(CONNECT_TIMEOUT, client.get_async_pubsub()).await {
                let ((sink, messages), listeners) = (connection.split(), Listeners::default());
                let (open, while_open) = watch::channel(());
                return Some(Subscriber {
                    sink: sink.into(),
                    reader: tokio::spawn(read(messages, listeners.clone(), while_open))
                        .abort_handle(),
                    listeners,
                    open,
                });
            }
        }
        None
    }

    pub fn is_open(&self) -> bool {
        !self.open.is_closed()
    }

    pub fn close(&self) {
        self.reader.abort();
    }

    /// Passes a channel's entries on until the listener or the connection is gone.
    async fn serve(&self, channel: String, listener: mpsc::Sender<Signal>) {
        let mut sink = self.sink.lock().await;
        lock(&self.listeners)
            .entry(channel.clone())
            .or_default()
            .push(listener.clone());
        let is_subscribed = self.ask(sink.subscribe(&channel)).await;
        drop(sink);
        if is_subscribed && listener.send(Signal::Listening).await.is_ok() {
            select(pin!(listener.closed()), pin!(self.open.closed())).await;
        }

        let mut sink = self.sink.lock().await;
        if self.remove(&channel, &listener) {
            drop(listener);
            self.ask(sink.unsubscribe(&channel)).await;
        }
    }

    /// Returns whether the channel has no listener left.
    fn remove(&self, channel: &str, listener: &mpsc::Sender<Signal>) -> bool {
        let mut listeners = lock(&self.listeners);
        let mut others = listeners.remove(channel).unwrap_or_default();
        others.retain(|other| !other.same_channel(listener));
        others.is_empty() || listeners.insert(channel.to_owned(), others).is_some()
    }

    /// Returns whether a command succeeded. If it gets no answer, the connection is given up.
    async fn ask(&self, command: impl Future<Output = redis::RedisResult<()>>) -> bool {
        if !self.is_open() {
            return false;
        }
        let answer = timeout(CONNECT_TIMEOUT, command).await;
        answer
            .inspect_err(|_| self.close())
            .is_ok_and(|answer| answer.is_ok())
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.close();
    }
}
