//! Rule matching.

use std::net::SocketAddr;

use crate::config::{Condition, Config, Rule, Target};

pub use crate::config::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub network: Network,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision<'a> {
    /// An index into the config's rules.
    pub rule: usize,
    pub target: &'a Target,
}

#[derive(Debug)]
pub struct Router {
    rules: Vec<Rule>,
}

impl Router {
    pub fn new(config: &Config) -> Result<Self, Error> {
        if config.rules.is_empty() {
            return Err(Error::new("there are no rules"));
        }
        let rules = config.rules.clone();
        Ok(Self { rules })
    }

    /// The first rule that matches.
    pub fn decide(&self, flow: &Flow) -> Decision<'_> {
        let address = flow.destination.ip().to_canonical();
        let matches = |rule: &Rule| match rule.condition {
            Condition::Destination(prefix) => prefix.contains(&address),
            Condition::Always => true,
        };
        let rule = self.rules.iter().position(matches);
        let rule = rule.unwrap_or(self.rules.len() - 1);
        let target = &self.rules[rule].target;
        Decision { rule, target }
    }
}
