//! Starts serving the sockets that the datapath steers the LAN's flows to.

use std::io;
use std::sync::Arc;

use super::acceptor::Acceptor;
use super::{Inbound, tcp, udp};
use crate::datapath::Listeners;

impl Inbound {
    pub fn serve_lan(self: &Arc<Self>, listeners: Listeners) -> io::Result<()> {
        for listener in listeners.tcp {
            self.spawn(tcp::serve(self.clone(), Acceptor::new(listener)?));
        }
        for ingress in listeners.udp {
            self.spawn(udp::serve(self.clone(), ingress, listeners.replier.clone()));
        }
        Ok(())
    }
}
