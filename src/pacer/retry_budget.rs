//! How many calls may be sent again after an error, so that retries do not bury a host that is failing.

/// Amounts are in fifths of a retry: each call earns one, and a retry costs five.
const RETRY: u32 = 5;
/// A host starts with enough for one call to use all of the default eight attempts.
const RESERVE: u32 = 7 * RETRY;
/// The most that is saved from calls that have ended. It lets a few dozen workers each retry after a blip, and is
/// little to send into an outage.
const MAX_SAVED: u32 = 40 * RETRY;
/// Each retry that fails too forfeits `1 / FORFEIT` of the balance above [`RESERVE`]. That is rare while faults
/// are stray, and in an outage it soon uses up the savings.
const FORFEIT: u32 = 4;

/// Each call earns a fifth of a retry, as under tower's default budget. That budget also grants some retries each
/// second, which would double the traffic of a client that calls seldom.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryBudget {
    balance: u32,
    /// The calls that have been sent and have not ended, whose earnings may yet be needed.
    open_calls: u32,
}

impl Default for RetryBudget {
    fn default() -> RetryBudget {
        RetryBudget {
            balance: RESERVE,
            open_calls: 0,
        }
    }
}

impl RetryBudget {
    pub fn on_call(&mut self) {
        self.open_calls += 1;
        self.balance = (self.balance + 1).min(MAX_SAVED + self.open_calls);
    }

    pub fn on_call_ended(&mut self) {
        self.open_calls -= 1;
    }

    pub fn on_failed_retry(&mut self) {
        self.balance -= self.balance.saturating_sub(RESERVE) / FORFEIT;
    }

    /// Pays for a retry. Returns false if there is not enough.
    pub fn withdraw(&mut self) -> bool {
        let rest = self.balance.checked_sub(RETRY);
        self.balance = rest.unwrap_or(self.balance);
        rest.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retries_after(calls: u32, failed_retries: u32) -> usize {
        let mut budget = RetryBudget::default();
        (0..calls).for_each(|_| budget.on_call());
        (0..failed_retries).for_each(|_| budget.on_failed_retry());
        std::iter::from_fn(|| budget.withdraw().then_some(())).count()
    }

    #[test]
    fn a_fifth_of_the_calls_is_saved_until_retries_fail() {
        assert_eq!(
            [0, 4, 5, 1_000].map(|calls| retries_after(calls, 0)),
            [7, 7, 8, 207]
        );
        assert_eq!([1, 30].map(|failed| retries_after(1_000, failed)), [157, 7]);
    }

    #[test]
    fn little_is_saved_from_calls_that_have_ended() {
        let mut budget = RetryBudget::default();
        for _ in 0..1_000 {
            budget.on_call();
            budget.on_call_ended();
        }
        assert_eq!(
            std::iter::from_fn(|| budget.withdraw().then_some(())).count(),
            40
        );
    }
}
