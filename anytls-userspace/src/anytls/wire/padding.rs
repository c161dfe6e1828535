//! Padding schemes, which shape the first TLS records of a session.

use std::collections::BTreeMap;

use md5::{Digest, Md5};

use super::frame::{self, Command, HEADER};
use super::pairs::pairs;

const DEFAULT: &str = "stop=8
0=30-30
1=100-400
2=400-500,c,500-1000,c,500-1000,c,500-1000,c,500-1000
3=9-9,500-1000
4=500-1000
5=500-1000
6=500-1000
7=500-1000";

/// Sizes are clamped so that every emission, a bare Waste frame included, is one TLS record.
pub const MAX_SIZE: u16 = 16_384 - 7;
/// Low-memory servers read the authentication message into 8 KiB.
const MAX_AUTHENTICATION_PAD: u16 = 8192 - 34;
/// Items used from one line, which bounds the padding of one write to 1 MiB.
pub const MAX_ITEMS: usize = 64;

#[derive(Debug)]
pub struct Scheme {
    md5: String,
    stop: u32,
    lines: BTreeMap<u32, Vec<Item>>,
}

#[derive(Clone, Copy, Debug)]
enum Item {
    /// Finish the packet here if its bytes have all gone out.
    Check,
    /// From `low` up to, but without, `high`; exactly `low` if they are equal.
    Size { low: u16, high: u16 },
}

impl Default for Scheme {
    fn default() -> Self {
        Self::parse(DEFAULT.as_bytes()).expect("the default scheme has a stop line")
    }
}

impl Scheme {
    /// `None` if there is no integer `stop`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (_, stop) = pairs(text).filter(|(key, _)| *key == "stop").last()?;
        let stop = u32::try_from(stop.parse::<i64>().ok()?.max(0)).unwrap_or(u32::MAX);
        let lines = pairs(text).filter_map(|(key, items)| {
            let items = items.split(',').filter_map(Item::parse).take(MAX_ITEMS);
            Some((key.parse().ok()?, items.collect()))
        });
        Some(Self {
            md5: format!("{:x}", Md5::digest(text)),
            stop,
            lines: lines.collect(),
        })
    }

    /// Of the exact bytes that were parsed.
    pub fn md5(&self) -> &str {
        &self.md5
    }

    /// Whether padding is over once a session reaches this packet.
    pub fn ends_by(&self, packet: u32) -> bool {
        packet >= self.stop
    }

    pub fn authentication_pad(&self, rng: &mut fastrand::Rng) -> u16 {
        let first = self.lines.get(&0).and_then(|items| items.first());
        first
            .and_then(|item| item.draw(rng))
            .unwrap_or(0)
            .min(MAX_AUTHENTICATION_PAD)
    }

    /// Cuts and pads one logical write, calling `emit` once for each TLS record, and once more
    /// for any bytes that the line does not cover.
    pub fn shape<E>(
        &self,
        packet: u32,
        mut bytes: &[u8],
        rng: &mut fastrand::Rng,
        mut emit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        for item in self.lines.get(&packet).into_iter().flatten() {
            let Some(size) = item.draw(rng).map(usize::from) else {
                if bytes.is_empty() {
                    break;
                }
                continue;
            };
            let (part, rest) = bytes.split_at(size.min(bytes.len()));
            bytes = rest;
            let waste = if part.is_empty() {
                size
            } else {
                (size - part.len()).saturating_sub(HEADER)
            };
            if waste == 0 {
                emit(part)?;
            } else {
                let mut record = [part, &frame::header(Command::Waste, 0, waste)].concat();
                record.resize(record.len() + waste, 0);
                emit(&record)?;
            }
        }
        if bytes.is_empty() {
            Ok(())
        } else {
            emit(bytes)
        }
    }
}

impl Item {
    fn parse(text: &str) -> Option<Self> {
        if text == "c" {
            return Some(Self::Check);
        }
        let bound = |text: &str| {
            let size = text.parse::<u64>().ok().filter(|size| *size > 0)?;
            Some(u16::try_from(size).unwrap_or(u16::MAX).min(MAX_SIZE))
        };
        let (a, b) = text.split_once('-')?;
        let (a, b) = (bound(a)?, bound(b)?);
        Some(Self::Size {
            low: a.min(b),
            high: a.max(b),
        })
    }

    fn draw(self, rng: &mut fastrand::Rng) -> Option<u16> {
        match self {
            Self::Check => None,
            Self::Size { low, high } if low == high => Some(low),
            Self::Size { low, high } => Some(rng.u16(low..high)),
        }
    }
}
