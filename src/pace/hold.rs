//! Holds, the scouts that end them, backoff, and giving up.

use std::time::Duration;

use super::{
    Call, Denial, History, Reason, Rules, Ticket, Time, Wait, call::Mark, time::scale,
    wait::WHOLE_HOST,
};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_JITTER: Duration = Duration::from_secs(1);
const GIVE_UP_REFUSALS: u32 = 30;
const GIVE_UP_CALLS: u32 = 3;
/// Over 70 minutes of backoff, which outlasts an hourly limit.
const PATIENT_REFUSALS: u32 = 80;
const GIVEN_UP_SCOUT_INTERVAL: Duration = Duration::from_secs(60);
/// When more calls than this are refused in a row, the host is the cause and not they.
const MAX_OWN_RUN: u32 = 3;
/// So it is when this share of its answers are refusals of different calls.
const MAX_HEALTHY_SHARE: f32 = 0.3;

/// Whose fault a refusal is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blame {
    /// The host's, and it is news.
    NewBurst,
    /// The host's, but the call left before the hold began.
    SameBurst,
    /// The call's: the host has accepted others since it first refused this one.
    Own,
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Hold {
    pub until: Time,
    /// When the latest burst began, by the clock and by sequence number.
    began: Mark,
    /// No call has been accepted since the start, or since the last hold.
    accepting: bool,
    /// The latest scout's sequence number, and when the next may follow it.
    scout_seq: u64,
    next_scout: Time,
    /// Bursts of refusals with no other answer between.
    streak: u32,
    /// Calls that ran out of attempts in that streak.
    spent_calls: u32,
    own_run: u32,
    /// The recent share of answers that were a call's first or second refusal.
    refused_share: f32,
    /// One past the highest sequence number accepted.
    accepted: u64,
    /// A crawler gave up, which lasts.
    abandoned: bool,
}

impl Hold {
    pub fn is_scouting(&self) -> bool {
        !self.accepting
    }

    pub fn streak(&self) -> u32 {
        self.streak
    }

    pub fn gave_up(&self, patient: bool) -> bool {
        self.abandoned
            || self.streak >= PATIENT_REFUSALS
            || !patient && (self.streak >= GIVE_UP_REFUSALS || self.spent_calls >= GIVE_UP_CALLS)
    }

    pub fn check(
        &self,
        call: &Call,
        rules: &Rules,
        now: Time,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        if self.accepting && self.until <= now && !self.abandoned {
            return Ok(());
        }
        if self.abandoned {
            return Err(Denial::GaveUp { next_scout: None });
        }
        let next_scout = self.until.max(self.next_scout);
        if self.gave_up(call.bulk || rules.patient) && next_scout > now {
            return Err(Denial::GaveUp {
                next_scout: Some(next_scout - now),
            });
        }
        check_pause(self.until, call, rules, now)?;
        wait.firm(self.until, Reason::Hold, WHOLE_HOST);
        if !self.accepting {
            wait.soft(self.next_scout, Reason::Scout, WHOLE_HOST);
        }
        Ok(())
    }

    /// Whether a call that was admitted earlier may still leave.
    pub fn allows(&self, ticket: &Ticket, now: Time) -> bool {
        self.until <= now && (self.accepting || ticket.seq >= self.began.seq)
    }

    pub fn on_send(&mut self, ticket: &Ticket, interval: impl FnOnce() -> Duration) {
        if !self.accepting {
            let least = if self.gave_up(false) {
                GIVEN_UP_SCOUT_INTERVAL
            } else {
                Duration::ZERO
            };
            (self.scout_seq, self.next_scout) = (ticket.seq, ticket.at + interval().max(least));
        }
    }

    /// A scout that will bring no news makes way for the next.
    pub fn on_no_news(&mut self, ticket: &Ticket) {
        if self.scout_seq == ticket.seq && !self.gave_up(false) {
            self.next_scout = Time::PAST;
        }
    }

    /// Returns whether this ends the scouting that follows a hold.
    pub fn on_accepted(&mut self, ticket: &Ticket, cached: bool) -> bool {
        let was_held = self.began.at > Time::PAST;
        if cached && was_held {
            self.on_no_news(ticket);
            return false;
        }
        (self.streak, self.spent_calls, self.own_run) = (0, 0, 0);
        self.refused_share -= self.refused_share / 16.0;
        self.accepted = self.accepted.max(ticket.seq + 1);
        let recovered = !self.accepting && !self.left_before_hold(ticket);
        self.accepting |= recovered;
        recovered && was_held
    }

    /// Whether a call that left after this one was accepted.
    pub fn accepted_after(&self, seq: u64) -> bool {
        self.accepted > seq + 1
    }

    fn left_before_hold(&self, ticket: &Ticket) -> bool {
        ticket.seq < self.began.seq || ticket.at < self.began.at
    }

    pub fn on_refusal(&mut self, ticket: &Ticket, history: History) -> Blame {
        let others_accepted = history.refusals > 0 && self.accepted > history.since;
        let is_healthy = self.refused_share < MAX_HEALTHY_SHARE;
        if history.refusals < 2 {
            self.refused_share += (1.0 - self.refused_share) / 16.0;
        }
        if others_accepted
            && is_healthy
            && (history.own >= 2 || self.accepting && self.own_run < MAX_OWN_RUN)
        {
            Blame::Own
        } else if self.left_before_hold(ticket) {
            Blame::SameBurst
        } else {
            Blame::NewBurst
        }
    }

    pub fn on_own_refusal(&mut self, ticket: &Ticket) {
        self.own_run += 1;
        self.on_no_news(ticket);
    }

    pub fn on_new_burst(&mut self, is_last_attempt: bool, next_seq: u64, rules: &Rules, now: Time) {
        self.began = Mark {
            seq: next_seq,
            at: now,
        };
        self.streak += 1;
        self.spent_calls += u32::from(is_last_attempt);
        let gave_up = self.gave_up(rules.patient);
        self.abandoned |= gave_up && rules.crawler;
        self.next_scout = if gave_up {
            now + GIVEN_UP_SCOUT_INTERVAL
        } else {
            Time::PAST
        };
    }

    /// Holds the host until then at least, and has a scout go first afterwards.
    pub fn extend(&mut self, until: Time, next_seq: u64, now: Time) {
        if until > self.until.max(now) {
            if self.accepting || self.until <= now && self.began.at < now {
                (self.began, self.accepting) = (
                    Mark {
                        seq: next_seq,
                        at: now,
                    },
                    false,
                );
                self.next_scout = if self.gave_up(false) {
                    self.next_scout
                } else {
                    Time::PAST
                };
            }
            self.until = until;
        }
    }
}

/// Fails an impatient call that a hold would keep for longer than `max_pause`.
pub(super) fn check_pause(
    until: Time,
    call: &Call,
    rules: &Rules,
    now: Time,
) -> Result<(), Denial> {
    let is_long = until > now && until - now > rules.max_pause;
    if is_long && !call.bulk {
        Err(Denial::Held { left: until - now })
    } else {
        Ok(())
    }
}

/// The wait after the `nth` refusal in a row, before jitter.
pub(super) fn length(stated: Option<Duration>, nth: u32, rules: &Rules) -> Duration {
    let backoff = FIRST_BACKOFF
        .saturating_mul(1 << nth.saturating_sub(1).min(6))
        .min(MAX_BACKOFF);
    let length = match stated.map(|stated| stated.min(rules.max_hold)) {
        Some(stated) if nth < 2 => stated,
        stated => backoff.max(stated.unwrap_or_default()),
    };
    length.max(rules.min_hold)
}

/// Jitter never carries a hold past `max_pause` or `max_hold`, where it would change what calls do.
pub(super) fn with_jitter(length: Duration, jitter: f64, rules: &Rules) -> Duration {
    let bounds = [rules.max_pause, rules.max_hold]
        .into_iter()
        .filter(|bound| *bound >= length);
    bounds.fold(
        length.saturating_add(scale((length / 10).min(MAX_JITTER), jitter)),
        Duration::min,
    )
}
