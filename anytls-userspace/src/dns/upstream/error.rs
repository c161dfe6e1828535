//! Why one server, or a whole lookup, gave no answer.

use std::io;
use std::sync::Arc;

use domain::base::iana::Rcode;

use crate::dns::message::BadAnswer;
use crate::net::http;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Answer(#[from] BadAnswer),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Http(#[from] http::Error),
    #[error("it forwards our queries back to us")]
    Loop,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// A server works, and has no answer for this name.
    #[error("the DNS server answered {0}")]
    Declined(Rcode),
    #[error("{0}")]
    Broken(Arc<str>),
    #[error("the rules reject the name")]
    Rejected,
}
