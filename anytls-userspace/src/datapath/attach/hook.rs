//! The two places on an interface where a TC program can run.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Ingress,
    Egress,
}

pub const HOOKS: [Hook; 2] = [Hook::Ingress, Hook::Egress];
