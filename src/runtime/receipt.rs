//! Correcting a call's cost once it is known.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use super::{Host, Locked};
use crate::{Cost, limits::Reservation, lock};

/// The extension on a response whose call was charged an estimate under a [written limit](crate::Limit). With it
/// you can say what the call really cost, however long after the response's head that becomes known.
///
/// A response has one if a written limit applied to its call, and either the call stated a [`Cost`] in that limit's
/// unit or the unit is not requests. Quotas that the server states need no correction, since its next count shows
/// the real cost.
///
/// ```
/// use tower_pace::{Cost, Receipt};
///
/// fn finish(mut response: http::Response<String>) {
///     let receipt = response.extensions_mut().remove::<Receipt>();
///     let tokens = response.into_body().len() as u64 / 4;
///     if let Some(receipt) = receipt {
///         receipt.correct(Cost::new("tokens", tokens));
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Receipt {
    reservations: Arc<Mutex<Vec<OpenReservation>>>,
}

/// A charge that may still be corrected. While a host has one, a call that waits for its written limit is not failed
/// before its `max_wait` is over.
pub(super) struct OpenReservation {
    host: Arc<Host>,
    reservation: Reservation,
}

impl OpenReservation {
    pub fn new(host: &mut Locked<'_>, reservation: Reservation) -> OpenReservation {
        host.inner.open_reservations += 1;
        OpenReservation {
            host: host.host.clone(),
            reservation,
        }
    }
}

impl Drop for OpenReservation {
    fn drop(&mut self) {
        let mut host = self.host.lock();
        host.inner.open_reservations -= 1;
        if host.inner.open_reservations == 0 && host.inner.queue.len() > 0 {
            host.dispatch();
        }
    }
}

impl Receipt {
    pub(super) fn of(reservations: Vec<OpenReservation>) -> Receipt {
        Receipt {
            reservations: Arc::new(Mutex::new(reservations)),
        }
    }

    /// Replaces what the call was charged in each unit that `cost` names. What it cost less is free for waiting
    /// calls at once, and what it cost more counts from now. A later correction replaces an earlier one.
    pub fn correct(&self, cost: Cost) {
        for OpenReservation { host, reservation } in lock(&self.reservations).iter_mut() {
            host.lock().correct(reservation, &cost.0);
            reservation.correct(&cost.0);
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}
