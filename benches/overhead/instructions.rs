//! The instructions that a call which need not wait costs. Unlike times, they hardly vary from run to run.
//!
//! The benchmark runs itself under Valgrind, once with one round of calls and once with two. The difference leaves out the
//! start of the process and the host's first calls.

use std::{env, io, process::Command};

use crate::{
    alone::{self, CALLS, Stack},
    responses,
};

/// Names the work of a run under Valgrind: the stack's position, the response's, and the number of rounds.
const WORK: &str = "OVERHEAD_WORK";

/// Returns false if this process is not such a run.
pub fn work_if_asked() -> bool {
    let Ok(work) = env::var(WORK) else {
        return false;
    };
    let numbers: Vec<usize> = work
        .split(' ')
        .map(|number| number.parse().unwrap())
        .collect();
    alone::make_calls(
        Stack::ALL[numbers[0]],
        &responses::all()[numbers[1]].1,
        numbers[2],
    );
    true
}

fn count(stack: Stack, response: usize, rounds: usize) -> io::Result<i64> {
    let output = Command::new("valgrind")
        .args([
            "--tool=cachegrind",
            "--cache-sim=no",
            "--cachegrind-out-file=/dev/null",
        ])
        .arg(env::current_exe()?)
        .env(WORK, format!("{} {response} {rounds}", stack as usize))
        .output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| {
        line.split_once("refs:")?
            .1
            .trim()
            .replace(',', "")
            .parse()
            .ok()
    });
    total
        .filter(|_| output.status.success())
        .ok_or_else(|| io::Error::other(log.into_owned()))
}

pub fn run() -> io::Result<()> {
    println!("| Response | Instructions, tower-pace | Instructions, assembled |");
    println!("|-|-:|-:|");
    for (response, (name, _)) in responses::all().iter().enumerate() {
        let of_one_call = |stack| -> io::Result<i64> {
            Ok((count(stack, response, 2)? - count(stack, response, 1)?) / i64::from(CALLS))
        };
        let bare = of_one_call(Stack::Bare)?;
        let (ours, theirs) = (of_one_call(Stack::Paced)?, of_one_call(Stack::Assembled)?);
        println!("| {name} | {} | {} |", ours - bare, theirs - bare);
    }
    Ok(())
}
