//! How people and programs look at the running daemon, and send it commands.

mod audit;
mod command;
mod dashboard;
mod devices;
mod explain;
mod fetches;
mod flows;
mod http;
mod lists;
mod memory;
mod process;
mod publish;
mod request;
mod socket;
mod status;
mod view;

pub use audit::Audit;
pub use command::{Command, Commands, Outcome};
pub use dashboard::{Dashboard, Receipt};
pub use devices::DeviceStatus;
pub use fetches::{FetchRecord, Fetches, ListKind};
pub use flows::{FailedFlowStatus, FlowStatus};
pub use http::Controller;
pub use lists::{ListStatus, describe_lists};
pub use memory::{MemoryStatus, MemoryWatch};
pub use publish::publish;
pub use request::Request;
pub use socket::{InstanceLock, ask, default_socket, is_stopped, listen, serve};
pub use status::{NodeStatus, Status};
pub use view::View;
