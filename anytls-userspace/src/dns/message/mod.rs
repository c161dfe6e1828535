//! DNS messages on the wire.

mod answer;
mod query;
mod question;
mod record;

pub use answer::{Answer, BadAnswer};
pub use query::{Carrier, Query, refusal};
pub use question::Question;
pub use record::Record;
