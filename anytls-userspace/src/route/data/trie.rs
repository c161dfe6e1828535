//! The packed trie of reversed host names that `.mrs` and `.srs` files hold.
//!
//! Nodes are numbered level by level. `shape` has, for each node in turn, a 0 for each child and
//! then a 1. `labels` has the byte of each child, and `ends` marks the nodes where a name ends.

use std::io::{self, Read};

use super::binary::{bytes, damaged};
use crate::memory::download;

/// Twice the longest host name, so that a stray long entry does not cost the list.
const MAX_DEPTH: usize = 512;

pub struct Trie {
    ends: Vec<u8>,
    shape: Vec<u8>,
    labels: Vec<u8>,
}

/// The next node to visit on one level, and its next bit in `shape`.
#[derive(Clone, Copy)]
struct Cursor {
    node: usize,
    bit: usize,
}

impl Trie {
    /// `length` reads the count in front of each part, which the two formats write differently.
    pub fn read(
        input: &mut dyn Read,
        length: fn(&mut dyn Read) -> io::Result<u64>,
    ) -> io::Result<Self> {
        let mut part = |unit: u64| {
            let length = length(input)?.saturating_mul(unit);
            bytes(input, length)
        };
        Ok(Self {
            ends: part(8)?,
            shape: part(8)?,
            labels: part(1)?,
        })
    }

    /// A depth-first walk meets each level's nodes in the order of their numbers, so one cursor for
    /// each level replaces the index that a search would need.
    pub fn for_each(&self, mut visit: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
        let mut levels = self.levels()?;
        let mut name = [0; MAX_DEPTH];
        let mut depth = 0;
        loop {
            let cursor = &mut levels[depth];
            let Cursor { node, bit } = *cursor;
            cursor.bit += 1;
            if bit_at(&self.shape, bit) == Some(true) {
                cursor.node += 1;
                if depth == 0 {
                    return Ok(());
                }
                depth -= 1;
                continue;
            }
            depth += 1;
            name[MAX_DEPTH - depth] = self.labels[bit - node];
            if bit_at(&self.ends, levels[depth].node) != Some(true) {
                continue;
            }
            let name = &name[MAX_DEPTH - depth..];
            download::progress(name.len())?;
            if name.is_ascii() {
                visit(&String::from_utf8_lossy(name))?;
            } else {
                // Names are reversed by character, and the walk has reversed them by byte.
                let stored: Vec<_> = name.iter().rev().copied().collect();
                let name: String = String::from_utf8_lossy(&stored).chars().rev().collect();
                visit(&name)?;
            }
        }
    }

    /// Where each level starts. Also proves that the walk stays within every array.
    fn levels(&self) -> io::Result<Vec<Cursor>> {
        let mut levels = Vec::new();
        let (mut at, mut nodes) = (Cursor { node: 0, bit: 0 }, 1);
        while at.node < nodes {
            if levels.len() == MAX_DEPTH {
                return Err(damaged());
            }
            levels.push(at);
            let level_end = nodes;
            while at.node < level_end {
                if bit_at(&self.shape, at.bit).ok_or_else(damaged)? {
                    at.node += 1;
                } else {
                    nodes += 1;
                }
                at.bit += 1;
            }
        }
        if nodes - 1 != self.labels.len() {
            return Err(damaged());
        }
        Ok(levels)
    }
}

/// Bits count from the low end of big-endian 64-bit words.
fn bit_at(words: &[u8], index: usize) -> Option<bool> {
    let byte = words.get((index / 8) ^ 7)?;
    Some((byte >> (index % 8)) & 1 == 1)
}
