//! A node's settings, and how one is read, whether from the user's file or from a subscription.

pub mod defaults;
pub mod disguise;
pub mod entry;
pub mod filter;
pub mod link;
pub mod node;
