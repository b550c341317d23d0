//! Presets for single providers. Each file uses the public API alone, so it also shows how to write one.
//! docs/providers.md says how to use them.

#[cfg(feature = "providers")]
mod anthropic;
mod discord;
mod github;
mod grpc;
mod kubernetes;
mod openai;
#[cfg(feature = "providers")]
mod shopify;
mod slack;
