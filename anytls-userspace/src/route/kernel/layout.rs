//! Lays diagrams out as the array of comparisons that the programs walk.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use anytls_common::rules::{FIRST_NODE, Node};

use super::diagram::{Diagram, Edge, Split, verdict};

pub type Write<'a> = &'a mut dyn FnMut(u32, Node) -> Result<()>;

/// Only ever appends, and writes a node after those that it links to, so that it is safe on an
/// array that is in use.
pub struct Layout {
    placed: HashMap<Diagram, u32>,
    next: u32,
    capacity: u32,
}

impl Layout {
    pub fn new(capacity: u32) -> Self {
        Self {
            placed: HashMap::new(),
            next: FIRST_NODE,
            capacity,
        }
    }

    /// The capacity that `diagram` alone needs.
    pub fn measure(diagram: &Diagram) -> Result<u32> {
        let mut layout = Self::new(u32::MAX);
        layout.place(diagram, &mut |_, _| Ok(()))?;
        Ok(layout.next)
    }

    /// Returns the diagram's link, reusing the parts that are in place.
    pub fn place(&mut self, diagram: &Diagram, write: Write<'_>) -> Result<u32> {
        let split = match diagram {
            Diagram::Leaf(outcomes) => return Ok(verdict(*outcomes) as u32),
            Diagram::Split(split) => split,
        };
        if let Some(link) = self.placed.get(diagram) {
            return Ok(*link);
        }
        let link = self.search(split, split.edges(), write)?;
        self.placed.insert(diagram.clone(), link);
        Ok(link)
    }

    /// Lets go of the diagrams placed so far. Their nodes stay.
    pub fn forget(&mut self) {
        self.placed = HashMap::new();
    }

    fn search(&mut self, split: &Split, edges: &[Edge], write: Write<'_>) -> Result<u32> {
        if let [only] = edges {
            return self.place(split.follow(*only), write);
        }
        let (low, high) = edges.split_at(edges.len() / 2);
        let next = [
            self.search(split, low, write)?,
            self.search(split, high, write)?,
        ];
        ensure!(self.next < self.capacity, "the rules' map is full");
        let (field, threshold) = (split.field as u32, high[0].start);
        let node = Node {
            field,
            threshold,
            next,
        };
        write(self.next, node)?;
        self.next += 1;
        Ok(self.next - 1)
    }
}
