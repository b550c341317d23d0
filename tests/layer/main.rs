//! The layer's behaviour, on Tokio's paused clock except where real sockets matter.

mod bodies;
mod buckets;
mod budget;
mod costs;
mod discovery;
mod events;
mod fading;
mod hosts;
mod mock;
mod policies;
mod queue;
mod refusals;
#[cfg(feature = "robots")]
mod robots;
mod stacks;
#[cfg(feature = "file")]
mod state_file;
mod unstated_windows;
