//! Why a request has failed.

use std::io;

use hyper::StatusCode;
use tokio::time::error::Elapsed;

use crate::memory::download::OverBudget;

/// As many as browsers follow.
pub const MAX_REDIRECTS: usize = 20;

/// Never holds any part of a URL.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the URL is malformed")]
    Url,
    #[error("a header is malformed")]
    Header,
    #[error("{0}")]
    Io(#[from] io::Error),
    /// With the cause for each way that was tried.
    #[error("{0}")]
    Unreachable(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("the server did not answer in time")]
    Timeout(#[from] Elapsed),
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("the server redirects more than {MAX_REDIRECTS} times")]
    Redirects,
    #[error("the server redirects from https to plain http")]
    Downgrade,
    #[error("the answer is larger than {0} bytes")]
    TooLarge(usize),
    #[error("the answer's gzip data is damaged")]
    Gzip,
    #[error("{0}")]
    OverBudget(#[from] OverBudget),
}
