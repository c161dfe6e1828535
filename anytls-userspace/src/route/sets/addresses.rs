//! Addresses as sorted ranges.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::config::Error;

pub const MAX_PREFIXES: usize = 1 << 20;

/// Inclusive ranges, which after [`Self::finish`] are sorted and neither overlap nor touch.
#[derive(Debug, Default)]
pub struct AddressSet {
    pub v4: Vec<(u32, u32)>,
    pub v6: Vec<(u128, u128)>,
}

impl AddressSet {
    pub fn add(&mut self, prefix: IpNet) -> Result<(), Error> {
        self.add_range(prefix.network(), prefix.broadcast())
    }

    pub fn add_range(&mut self, first: IpAddr, last: IpAddr) -> Result<(), Error> {
        if self.len() == MAX_PREFIXES {
            return Err(Error::new(format!("more than {MAX_PREFIXES} prefixes")));
        }
        match (first, last) {
            (IpAddr::V4(a), IpAddr::V4(b)) if a <= b => self.v4.push((a.into(), b.into())),
            (IpAddr::V6(a), IpAddr::V6(b)) if a <= b => self.v6.push((a.into(), b.into())),
            _ => return Err(Error::new(format!("{first} to {last} is not a range"))),
        }
        Ok(())
    }

    pub fn finish(mut self) -> Self {
        merge(&mut self.v4);
        merge(&mut self.v6);
        self
    }

    pub fn len(&self) -> usize {
        self.v4.len() + self.v6.len()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => covers(&self.v4, address.into()),
            IpAddr::V6(address) => covers(&self.v6, address.into()),
        }
    }
}

fn merge<T: Copy + Ord + Into<u128>>(ranges: &mut Vec<(T, T)>) {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let touches = next.0.into() <= kept.1.into().saturating_add(1);
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
    ranges.shrink_to_fit();
}

fn covers<T: Copy + Ord>(ranges: &[(T, T)], value: T) -> bool {
    let candidate = ranges.partition_point(|(_, last)| *last < value);
    matches!(ranges.get(candidate), Some((first, _)) if *first <= value)
}
