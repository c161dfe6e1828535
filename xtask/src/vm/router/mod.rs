//! A guest as the lab's router. The clients and the servers run on this machine, so only the
//! gateway has to be built for the guest's processor, and to fit into its memory.

mod guest;
mod overloads;
mod traffic;

pub use guest::Router;
pub use overloads::OVERLOADS;
pub use traffic::TRAFFIC;
