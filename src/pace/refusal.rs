//! What a refusal does to a host's state.

use std::time::Duration;

use super::{
    Answer, AnswerKind, Call, History, Rules, State, Ticket, Time,
    budget::Shortage,
    hold::{self, Blame},
};

/// What a refusal led to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Refusal {
    /// The hold that it began or lengthened.
    pub hold: Option<Duration>,
    /// A wait for this call alone.
    pub own_backoff: Duration,
    /// The host has accepted nothing since its last refusal, so this one is not the call's fault.
    pub is_outage: bool,
    /// The call's history with this refusal added.
    pub history: History,
}

/// Zero, like junk, says nothing about how long to wait.
fn stated_wait(answer: &Answer, reset_in: Option<Duration>) -> Option<Duration> {
    [answer.signals.retry_after, reset_in]
        .into_iter()
        .flatten()
        .find(|wait| !wait.is_zero())
}

impl State {
    pub(super) fn on_refusal(
        &mut self,
        call: &Call,
        ticket: &Ticket,
        answer: &Answer,
        (blame, shortage): (Blame, Shortage),
        rules: &Rules,
        now: Time,
    ) -> Refusal {
        let stated = stated_wait(answer, shortage.reset_in);
        let jittered = |length| hold::with_jitter(length, answer.jitter, rules);
        let mut refusal = Refusal {
            history: self.with_refusal(call.history),
            ..Refusal::default()
        };
        self.discovery.on_refusal(now);

        if answer.kind == AnswerKind::BucketEmpty && shortage.explains_refusal() {
            let length = jittered(hold::length(stated, refusal.history.refusals, rules));
            self.budget.hold(shortage, now + length);
            // The host itself is answering, so other buckets need not wait for another scout.
            self.hold.on_accepted(ticket, true);
            return Refusal {
                hold: Some(length),
                ..refusal
            };
        }
        let is_unexplained = !shortage.explains_refusal();
        // What the server asks for outright binds every call, whoever is to blame.
        let asked = stated.map_or(Duration::ZERO, |stated| {
            hold::length(Some(stated), 1, rules)
        });
        let length = match blame {
            Blame::Own => {
                self.hold.on_own_refusal(ticket);
                refusal.history.own += 1;
                refusal.own_backoff =
                    jittered(hold::length(stated, refusal.history.refusals, rules));
                asked
            }
            Blame::NewBurst => {
                if is_unexplained || rules.crawler {
                    let is_repeat = self.hold.is_scouting() && self.hold.streak() > 0;
                    self.discovery
                        .on_new_burst(ticket, self.in_flight + 1, is_repeat, rules);
                }
                self.hold
                    .on_new_burst(answer.is_last_attempt, self.next_seq, rules, now);
                refusal.is_outage = self.hold.streak() > 1;
                hold::length(stated, self.hold.streak(), rules)
            }
            Blame::SameBurst => {
                if is_unexplained {
                    self.discovery.on_same_burst(ticket);
                }
                asked
            }
        };
        Refusal {
            hold: self.lengthen_hold(length, answer, rules, now),
            ..refusal
        }
    }

    /// A refusal of a call that this state does not know is still the server's word.
    pub(super) fn on_stray_refusal(
        &mut self,
        call: &Call,
        answer: &Answer,
        rules: &Rules,
        now: Time,
    ) -> Refusal {
        let empty = answer
            .signals
            .quotas
            .iter()
            .filter(|quota| quota.is_empty());
        let length = hold::length(
            stated_wait(answer, empty.filter_map(|quota| quota.reset_in).max()),
            1,
            rules,
        );
        let hold = self.lengthen_hold(length, answer, rules, now);
        Refusal {
            hold,
            history: self.with_refusal(call.history),
            ..Refusal::default()
        }
    }

    fn lengthen_hold(
        &mut self,
        length: Duration,
        answer: &Answer,
        rules: &Rules,
        now: Time,
    ) -> Option<Duration> {
        (now + length > self.hold.until.max(now)).then(|| {
            let length = hold::with_jitter(length, answer.jitter, rules);
            self.hold_until(now + length, now);
            length
        })
    }

    fn with_refusal(&self, history: History) -> History {
        let since = if history.refusals == 0 {
            self.next_seq
        } else {
            history.since
        };
        History {
            refusals: history.refusals.saturating_add(1),
            since,
            ..history
        }
    }
}
