//! Copies request bodies for another attempt.
//!
//! `Clone` is not trusted: some bodies clone into a handle on one shared stream, which the first attempt drains.

use std::{any::Any, fmt};

use bytes::Bytes;
use http_body_util::{Empty, Full};

use crate::body::Recorded;
#[cfg(feature = "reqwest")]
use crate::policy::bytes_of;

type Copier<B> = Box<dyn Fn(&B) -> Option<B> + Send + Sync>;

/// The user's ways to copy a body, each a `Copier` of some type.
#[derive(Default)]
pub struct Replay(Vec<Box<dyn Any + Send + Sync>>);

impl Replay {
    pub(crate) fn add<B: 'static>(&mut self, copier: Copier<B>) {
        self.0.insert(0, Box::new(copier));
    }

    pub(crate) fn copy<B: 'static>(&self, body: &B) -> Option<B> {
        if let Some(copier) = self
            .0
            .iter()
            .find_map(|copier| copier.downcast_ref::<Copier<B>>())
        {
            return copier(body);
        }
        let copy = cloned::<B, Full<Bytes>>(body)
            .or_else(|| cloned::<B, Empty<Bytes>>(body))
            .or_else(|| cloned::<B, String>(body))
            .or_else(|| cloned::<B, ()>(body))
            .or_else(|| cloned::<B, Bytes>(body))
            .or_else(|| cloned::<B, Vec<u8>>(body))
            .or_else(|| cloned::<B, &'static str>(body))
            .or_else(|| copied(body, Recorded::replay));
        #[cfg(feature = "reqwest")]
        let copy = copy.or_else(|| {
            copied(body, |body: &reqwest::Body| {
                bytes_of(body).map(reqwest::Body::from)
            })
        });
        copy
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").finish_non_exhaustive()
    }
}

fn cloned<B: 'static, Known: Clone + 'static>(body: &B) -> Option<B> {
    copied(body, |body: &Known| Some(body.clone()))
}

/// Applies `copy` if `B` is `Known`.
fn copied<B: 'static, Known: 'static>(
    body: &B,
    copy: impl FnOnce(&Known) -> Option<Known>,
) -> Option<B> {
    let mut copy = copy((body as &dyn Any).downcast_ref()?);
    (&mut copy as &mut dyn Any)
        .downcast_mut::<Option<B>>()?
        .take()
}
