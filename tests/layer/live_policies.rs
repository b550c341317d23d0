//! `set_policy` and `set_default_policy`.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{Cost, Limit, Policy, RateLimitLayer, Receipt};

use crate::mock::*;

fn per_minute(count: u64) -> Policy {
    Policy::new().limit(count, secs(60.0))
}

/// Starts the calls `/0`, `/1` and so on, each in a task, and sets `next` after 10 s.
async fn change_during(server: &Mock, first: Policy, calls: usize, next: Policy) -> Vec<Reply> {
    let client = server.with(first);
    let tasks: Vec<_> = (0..calls)
        .map(|call| tokio::spawn(client.send(get(&format!("/?{call}")))))
        .collect();
    sleep(secs(10.0)).await;
    client.pacer().set_policy("A.test", next).unwrap();
    join_all(tasks)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn sent_between(server: &Mock, from: f64, to: f64) -> usize {
    server
        .times()
        .iter()
        .filter(|at| (from..to).contains(at))
        .count()
}

/// Calls that leave at the same moment may do so in any order.
#[track_caller]
fn assert_in_order(server: &Mock) {
    let mut hits = server.hits();
    hits.sort_by_key(|hit| hit.head.uri.query().unwrap().parse::<usize>().unwrap());
    assert!(hits.is_sorted_by_key(|hit| hit.at));
}

#[tokio::test(start_paused = true)]
async fn a_new_limit_counts_what_was_spent_and_keeps_the_queue() {
    let halved_span = Policy::new().limit(25, secs(30.0));
    let doubled_span = Policy::new().limit(120, secs(120.0));
    for (next, expected) in [
        (per_minute(50), [100, 0, 0, 50, 0]),
        (per_minute(130), [100, 30, 0, 130, 0]),
        (halved_span, [100, 0, 25, 25, 25]),
        (doubled_span, [100, 20, 0, 0, 0]),
        (Policy::new(), [100, 200, 0, 0, 0]),
    ] {
        let server = Mock::new(|_| after(0.05, ok()));
        let replies = change_during(&server, per_minute(100), 300, next).await;
        assert!(replies.iter().all(Result::is_ok));
        let spans = [
            (0.0, 10.0),
            (10.0, 30.0),
            (30.0, 60.0),
            (60.0, 90.0),
            (90.0, 120.0),
        ];
        assert_eq!(
            spans.map(|(from, to)| sent_between(&server, from, to)),
            expected
        );
        assert_in_order(&server);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_and_a_learned_quota_are_kept() {
    let server = Mock::first(429, "retry-after: 30");
    change_during(&server, Policy::new(), 5, per_minute(1_000)).await;
    assert_within(server.times()[1], 30.0, 31.0);

    let server = Window::new(5, 60.0).serve();
    change_during(&server, Policy::new(), 20, per_minute(1_000)).await;
    assert_eq!(server.refusals(), 0);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_are_read_again() {
    let is_odd = |request: &tower_pace::RequestView<'_>| {
        request
            .query()
            .unwrap()
            .ends_with(['1', '3', '5', '7', '9'])
    };
    let only_odd = Policy::new().written(Limit::new(2, secs(60.0)).only(is_odd));
    let dear = per_minute(21).cost_by(|_| Some(Cost::new("requests", 10)));
    let scoped = per_minute(3).scope_by(move |request| Some([u8::from(is_odd(request))]));
    // The call that went under the old limit may have been of any kind and scope, so it counts under each.
    for (next, at_once) in [(only_odd, 4 + 1), (dear, 2), (scoped, 2 + 2)] {
        let server = Mock::new(|_| after(0.05, ok()));
        let replies = change_during(&server, per_minute(1), 10, next).await;
        assert!(replies.iter().all(Result::is_ok));
        assert_eq!(sent_between(&server, 10.0, 20.0), at_once);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_max_wait_counts_the_wait_so_far() {
    let server = Mock::new(|_| ok());
    let next = per_minute(1).max_wait(secs(55.0));
    let replies = change_during(&server, per_minute(1), 3, next).await;
    assert!(
        replies
            .into_iter()
            .skip(1)
            .all(|reply| error(reply).is_wait_too_long())
    );
    assert_within(server.now(), 10.0, 10.0);

    // The old bound would not allow for the new limit.
    let server = Mock::new(|_| ok());
    let (first, next) = (
        per_minute(1).max_wait(secs(70.0)),
        Policy::new().limit(1, secs(600.0)),
    );
    assert!(change_during(&server, first, 2, next).await[1].is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_cap_counts_the_calls_in_flight() {
    let capped = |calls| Policy::new().max_concurrency(calls);
    for (first, next, most) in [
        (capped(6), capped(2), 2),
        (capped(2), capped(6), 6),
        (per_minute(4), capped(3), 3),
    ] {
        let server = Mock::new(|_| after(15.0, ok()));
        change_during(
            &server,
            first.start_at_full_speed(true),
            20,
            next.start_at_full_speed(true),
        )
        .await;
        let later = server.hits().into_iter().filter(|hit| hit.at >= 10.0);
        assert_eq!(later.map(|hit| hit.in_flight).max(), Some(most));
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_and_a_receipt_outlive_their_limit() {
    let server = Mock::new(|_| after(1.0, ok()));
    let tokens = Limit::new(100, secs(60.0)).unit("tokens");
    let client = server.with(per_minute(9).written(tokens.clone()));
    let call = tokio::spawn(client.send(tagged(get("/"), Cost::new("tokens", 90))));
    sleep(secs(0.5)).await;
    client.pacer().set_default_policy(Policy::new()).unwrap();
    let response = call.await.unwrap().unwrap();
    client
        .pacer()
        .set_default_policy(Policy::new().written(tokens))
        .unwrap();
    let credit = || client.pacer().status("a.test").unwrap().quotas()[0].credit();
    assert_eq!(credit(), 10);
    response
        .extensions()
        .get::<Receipt>()
        .unwrap()
        .correct(Cost::new("tokens", 30));
    assert_eq!(credit(), 70);
}

#[tokio::test(start_paused = true)]
async fn each_name_reaches_its_own_hosts_and_a_bad_one_changes_nothing() {
    let layer = RateLimitLayer::builder()
        .policy(per_minute(1))
        .host("own.b.test", per_minute(2))
        .group("pages", ["*.pages.test"], per_minute(3))
        .build();
    let client = layer.layer(Mock::new(|_| ok()));
    let hosts = ["a.test", "x.b.test", "own.b.test", "x.pages.test"];
    for host in hosts {
        status(&client, &format!("http://{host}/")).await;
    }
    let limit = |host| layer.status(host).unwrap().quotas()[0].limit().unwrap();

    layer.set_default_policy(per_minute(4)).unwrap();
    assert_eq!(hosts.map(limit), [4, 4, 2, 3]);
    layer.set_policy(" *.B.test", per_minute(5)).unwrap();
    layer.set_policy("pages", per_minute(6)).unwrap();
    assert_eq!(hosts.map(limit), [4, 5, 2, 6]);
    status(&client, "http://new.b.test/").await;
    assert_eq!(limit("new.b.test"), 5);

    for (result, cause) in [
        (layer.set_policy("a.test", per_minute(0)), "a limit's count"),
        (
            layer.set_default_policy(per_minute(9).headroom(2.0)),
            "headroom",
        ),
        (layer.set_policy("a.test/path", per_minute(9)), "no path"),
        (
            layer.set_policy("x.pages.test", per_minute(9)),
            "set that of pages",
        ),
        (
            layer.set_policy("*.pages.test", per_minute(9)),
            "set that of pages",
        ),
    ] {
        assert!(result.unwrap_err().to_string().contains(cause));
    }
    assert_eq!(hosts.map(limit), [4, 5, 2, 6]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn changes_from_another_thread_lose_no_call_and_pass_no_limit() {
    let server = Mock::new(|_| ok());
    let policy = |round: usize| {
        let limit = Limit::new(200, secs(3_600.0));
        let policy = Policy::new()
            .max_wait(secs(60.0))
            .max_concurrency(1 + round as u32 % 5);
        match round % 2 {
            0 => policy.written(limit),
            _ => policy
                .written(Limit::new(900, secs(1.0)).only(|_| true))
                .written(limit),
        }
    };
    let client = server.with(policy(0));
    let tasks: Vec<_> = (0..400)
        .map(|_| tokio::spawn(client.send(get("/"))))
        .collect();
    for round in 0.. {
        client.pacer().set_policy("a.test", policy(round)).unwrap();
        if tasks.iter().all(|task| task.is_finished()) {
            break;
        }
        tokio::task::yield_now().await;
    }
    let status = client.pacer().status("a.test").unwrap();
    assert_eq!((status.queued(), status.in_flight()), (0, 0));
    assert_within(server.hits().len() as f64, 190.0, 200.0);
}

#[tokio::test(start_paused = true)]
async fn a_hold_outlasts_the_adding_or_removing_of_scopes() {
    let scoped = Policy::new()
        .scope_by_credential()
        .hold_covers(tower_pace::HoldCovers::Scope);
    for (first, next) in [(Policy::new(), scoped.clone()), (scoped, Policy::new())] {
        let server = Mock::first(429, "retry-after: 100");
        let client = server.with(first);
        let call = tokio::spawn(client.send(with_header(get("/"), "api-key", "1")));
        sleep(secs(5.0)).await;
        client.pacer().set_default_policy(next).unwrap();
        call.await.unwrap().unwrap();
        assert_within(server.now(), 100.0, 101.1);
    }
}

/// Pairs of policies in which 20 a minute for each mailbox changes its place or its terms.
pub fn changes_around_a_limit() -> Vec<(Policy, Policy)> {
    use tower_pace::Limit;
    let mailbox =
        |span| Limit::new(20, secs(span)).per_key(|request| Some(request.path().to_owned()));
    let unrelated = Limit::new(1_000, secs(60.0)).only(|request| request.method() == "DELETE");
    let (plain, beside) = (
        Policy::new().written(mailbox(60.0)),
        Policy::new().written(unrelated).written(mailbox(60.0)),
    );
    let scoped = |limit| Policy::new().scope_by(|_| Some("one")).written(limit);
    vec![
        (plain.clone(), beside.clone()),
        (beside, plain.clone()),
        (plain, Policy::new().written(mailbox(120.0))),
        (scoped(mailbox(60.0)), scoped(mailbox(60.0).across_scopes())),
        (scoped(mailbox(60.0).across_scopes()), scoped(mailbox(60.0))),
    ]
}

/// How many of 30 calls go without a wait.
pub async fn room_at(client: &Client, path: &str) -> usize {
    30 - work(
        &client.clone().with_max_wait(secs(0.0)),
        || get(path),
        30,
        1,
    )
    .await
}

#[tokio::test(start_paused = true)]
async fn spending_is_kept_when_a_limit_changes_its_place_or_its_terms() {
    for (before, after) in changes_around_a_limit() {
        let client = Mock::new(|_| ok()).with(before);
        in_turn(&client, "/a", 15).await;
        client.pacer().set_default_policy(after).unwrap();
        assert_eq!(
            [room_at(&client, "/a").await, room_at(&client, "/b").await],
            [5, 20]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_named_limit_keeps_its_own_spending_and_no_other() {
    let named = |name: &'static str, span| {
        let limit =
            tower_pace::Limit::new(20, secs(span)).only(move |request| request.path() == name);
        limit.name(name)
    };
    let client = Mock::new(|_| ok()).with(
        Policy::new()
            .written(named("/a", 60.0))
            .written(named("/b", 60.0)),
    );
    in_turn(&client, "/a", 15).await;
    in_turn(&client, "/b", 2).await;
    let swapped = Policy::new()
        .written(named("/b", 90.0))
        .written(named("/a", 120.0));
    client.pacer().set_default_policy(swapped).unwrap();
    assert_eq!(
        [room_at(&client, "/a").await, room_at(&client, "/b").await],
        [5, 18]
    );
}
