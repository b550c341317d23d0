//! Presets for single providers. Each file uses the public API alone, so it also shows how to write one.

mod github;
mod openai;
