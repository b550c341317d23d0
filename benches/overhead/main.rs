//! What the layer costs a call that need not wait.
//!
//! `cargo bench --bench overhead`, or with `-- alone` or `-- loopback` for one part. `-- instructions` counts
//! instructions instead of time, and needs Valgrind.

mod alone;
mod assembled;
mod instructions;
mod loopback;
mod responses;
#[path = "../../examples/support/mod.rs"]
mod support;

fn main() -> std::io::Result<()> {
    if instructions::work_if_asked() {
        return Ok(());
    }
    let is_named = |part| std::env::args().any(|argument| argument == part);
    if is_named("instructions") {
        return instructions::run();
    }
    if !is_named("loopback") {
        alone::run();
        println!();
    }
    if !is_named("alone") {
        loopback::run();
    }
    Ok(())
}
