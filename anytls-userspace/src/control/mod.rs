//! How people and programs look at the running daemon, and send it commands.

mod audit;
mod command;
mod devices;
mod explain;
mod flows;
mod http;
mod process;
mod publish;
mod request;
mod socket;
mod status;
mod view;

pub use audit::Audit;
pub use command::{Command, Commands, Outcome};
pub use devices::DeviceStatus;
pub use flows::FlowStatus;
pub use http::Controller;
pub use publish::publish;
pub use request::Request;
pub use socket::{InstanceLock, ask, default_socket, listen, serve};
pub use status::{NodeStatus, Status};
pub use view::View;
