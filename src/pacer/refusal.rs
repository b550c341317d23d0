//! What a refusal does to its scope: who waits for how long, and which guesses it is evidence for.

use std::time::Duration;

use http::StatusCode;

use super::scope::{ScopeState, Step};
use crate::{
    control::{Cause, Outcome},
    hold::{Blame, GIVE_UP_REFUSALS, Prospect},
    model::{Answer, AnswerKind, Call, History, HoldCovers, Permit, hold_length, with_jitter},
    quota::Shortage,
};

/// What a refusal led to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Refusal {
    /// The hold that it began or lengthened.
    pub hold: Option<Duration>,
    /// A wait for this call alone.
    pub own_backoff: Duration,
    pub excuse: Option<Excuse>,
    /// No wait that the call would sit out can cure it, so the call is not sent here again.
    pub is_final: bool,
    /// The call's history with this refusal added.
    pub history: History,
}

/// Why a refusal says nothing against the call, so that it need not use up one of its attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Excuse {
    /// The host has accepted nothing since its last refusal.
    Outage,
    /// A stated count explains the refusal, and the call went only to find out whether that still holds.
    EmptyQuota,
    /// It is a retry that followed a scout, at a host that may accept nothing but scouts.
    TightLimit,
}

/// A refused attempt.
#[derive(Clone, Copy)]
pub(super) struct Refused<'a> {
    pub call: &'a Call,
    pub answer: &'a Answer,
    pub step: Step<'a>,
}

impl Refused<'_> {
    /// `Retry-After`, or else the reset of the quota that is empty. Zero, like junk, says nothing.
    pub fn stated_wait(&self, reset_in: Option<Duration>) -> Option<Duration> {
        [self.answer.signals.retry_after, reset_in]
            .into_iter()
            .flatten()
            .find(|wait| !wait.is_zero())
    }

    pub fn with_jitter(&self, length: Duration) -> Duration {
        with_jitter(length, self.answer.jitter, self.step.rules)
    }
}

impl ScopeState {
    pub(super) fn on_refusal(
        &mut self,
        refused: Refused<'_>,
        permit: &Permit,
        shortage: &Shortage,
    ) -> Refusal {
        let Refused { call, answer, step } = refused;
        let rules = step.rules;
        let stated = refused.stated_wait(shortage.reset_in);
        // A 403 may be for permission whatever its count says, and then no wait would cure it.
        let awaits_refill =
            stated.is_none() && shortage.may_refill && answer.status != StatusCode::FORBIDDEN;
        let holds_part = matches!(answer.covers, HoldCovers::Bucket | HoldCovers::Call);
        // A refusal that holds only a part of the host adds to no streak, so without a bound the call might never end.
        let has_had_enough = holds_part && call.history.refusals >= GIVE_UP_REFUSALS;
        let is_excused_test = shortage.was_provoked && stated.is_some() && !has_had_enough;
        let is_too_far = stated.is_some_and(|wait| rules.is_too_far(wait, call.bulk));
        let mut refusal = Refusal {
            history: with_refusal(call.history, step),
            excuse: (awaits_refill || is_excused_test).then_some(Excuse::EmptyQuota),
            is_final: shortage.is_too_large() || is_too_far,
            ..Refusal::default()
        };
        if shortage.is_stated_too_large() && answer.signals.retry_after.is_none() {
            self.on_end(permit, Outcome::Refused(Cause::Incidental), step);
            // The host would refuse this call whenever it came, so others need not wait.
            self.hold.on_accepted(permit);
            return refusal;
        }
        if holds_part {
            self.on_end(permit, Outcome::Refused(Cause::Incidental), step);
            // The host itself is answering, so other calls need not wait for another scout.
            self.hold.on_accepted(permit);
            return self.hold_part(refused, stated, shortage, refusal);
        }

        let is_explained = shortage.explains_refusal() || answer.kind == AnswerKind::Unavailable;
        let is_retry = (1..GIVE_UP_REFUSALS).contains(&call.history.refusals);
        if is_retry && !is_explained && self.hold.was_crowded_out(permit) {
            refusal.excuse = refusal.excuse.or(Some(Excuse::TightLimit));
        }
        let blame = self.hold.blame(permit, call.history, is_explained);
        self.on_end(
            permit,
            Outcome::Refused(self.cause(permit, blame, is_explained)),
            step,
        );
        if self.hold.is_scout(permit) {
            refusal.history.as_scout = call.history.as_scout.saturating_add(1);
        }
        self.hold.on_refusal(permit, call.history, step.next_seq);
        refusal.history.is_to_blame = blame == Blame::Own;
        let length = match blame {
            Blame::Own => {
                self.hold.on_no_news(permit.seq);
                refusal.own_backoff =
                    refused.with_jitter(hold_length(stated, refusal.history.refusals, rules));
                return refusal;
            }
            Blame::NewBurst => {
                let prospect = match (awaits_refill, answer.is_last_attempt) {
                    (true, _) => Prospect::Refilling,
                    (false, true) => Prospect::CallSpent,
                    (false, false) => Prospect::Unknown,
                };
                self.hold.on_new_burst(prospect, step.next_mark(), rules);
                (self.sent_before_hold, self.was_wait_stated) = (self.sent, stated.is_some());
                refusal.excuse = refusal
                    .excuse
                    .or((self.hold.streak() > 1).then_some(Excuse::Outage));
                hold_length(stated, self.hold.streak(), rules)
            }
            // The burst has had its backoff, but what the server asks for outright still binds.
            Blame::SameBurst => {
                stated.map_or(Duration::ZERO, |stated| hold_length(Some(stated), 1, rules))
            }
        };
        refusal.hold = self.lengthen_hold(length, refused);
        if shortage.was_provoked && refusal.hold.is_some() && !is_too_far {
            self.hold.on_provoked();
        }
        refusal
    }

    /// A refusal that holds only its bucket, or only its call.
    fn hold_part(
        &mut self,
        refused: Refused<'_>,
        stated: Option<Duration>,
        shortage: &Shortage,
        refusal: Refusal,
    ) -> Refusal {
        let length = refused.with_jitter(hold_length(
            stated,
            refusal.history.refusals,
            refused.step.rules,
        ));
        // If a guess provoked it, the quota's count makes the others wait, where a hold might fail them.
        if refused.answer.covers == HoldCovers::Call || shortage.was_provoked {
            return Refusal {
                own_backoff: length,
                ..refusal
            };
        }
        self.budget
            .hold(shortage, &refused.call.route, refused.step.now + length);
        Refusal {
            hold: Some(length),
            ..refusal
        }
    }

    /// Only a refusal that nothing else explains is evidence of a rate or a cap that the host does not state.
    fn cause(&self, permit: &Permit, blame: Blame, is_explained: bool) -> Cause {
        let has_other_cause = is_explained || self.hold.refuses_only(permit.route);
        match (blame, has_other_cause) {
            (Blame::NewBurst, true) => Cause::Explained,
            (Blame::NewBurst, false) if self.hold.is_scout(permit) => Cause::ScoutTooSoon,
            (Blame::NewBurst, false) => Cause::Unknown,
            (Blame::SameBurst, false) => Cause::SameBurst,
            (Blame::SameBurst, true) | (Blame::Own, _) => Cause::Incidental,
        }
    }

    /// A refusal of a call that has lapsed, or left before a reset, is still the server's word.
    pub(super) fn on_stray_refusal(&mut self, refused: Refused<'_>) -> Refusal {
        let stated = refused.stated_wait(refused.answer.signals.reset_of_empty_quotas());
        let refusal = Refusal {
            history: with_refusal(refused.call.history, refused.step),
            ..Refusal::default()
        };
        match refused.answer.covers {
            HoldCovers::Bucket | HoldCovers::Call => {
                self.hold_part(refused, stated, &Shortage::default(), refusal)
            }
            HoldCovers::Host | HoldCovers::Scope => Refusal {
                hold: self.lengthen_hold(hold_length(stated, 1, refused.step.rules), refused),
                ..refusal
            },
        }
    }

    /// Returns the length with its jitter, unless the host is held for longer already.
    fn lengthen_hold(&mut self, length: Duration, refused: Refused<'_>) -> Option<Duration> {
        let now = refused.step.now;
        (now + length > self.hold.until().max(now)).then(|| {
            let length = refused.with_jitter(length);
            self.hold_until(now + length, refused.step);
            length
        })
    }
}

fn with_refusal(history: History, step: Step<'_>) -> History {
    History {
        refusals: history.refusals.saturating_add(1),
        last_seq: step.next_seq,
        as_scout: 0,
        ..history
    }
}
