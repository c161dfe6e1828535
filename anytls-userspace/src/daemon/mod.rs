//! The running daemon: it owns every part, and makes every change to them.

mod apply;
mod dashboard;
mod exemptions;
mod fetcher;
mod gateway;
mod last_good;
mod names;
mod process;
mod refresher;
mod remote;
mod run;
mod setup;

pub use last_good::load_config;
pub use names::NameKeeper;
pub use run::run;
pub use setup::Setup;
