//! An expression as a list of steps.

use super::syntax::{Anchor, Class, Look, Node, Repeat};
use crate::config::reader::Error;

/// Parts of an expression, with its counted repeats written out.
const MAX_PARTS: usize = 8192;

/// Unless it says otherwise, a step that succeeds goes on with the next.
#[derive(Debug)]
pub(super) enum Step {
    Character(Class),
    Anchor(Anchor),
    /// Tries the first, and the second if that fails.
    Fork(usize, usize),
    Jump(usize),
    /// Notes the position. Group `n` starts at slot `2n`, and ends at the next.
    Save(usize),
    /// Its own steps follow, up to the given one.
    Look(Look, usize),
    Done,
}

struct Builder {
    steps: Vec<Step>,
    parts: usize,
}

pub(super) fn compile(root: &Node) -> Result<Box<[Step]>, Error> {
    let mut builder = Builder {
        steps: Vec::new(),
        parts: 0,
    };
    builder.node(root, false)?;
    builder.steps.push(Step::Done);
    Ok(builder.steps.into())
}

impl Builder {
    /// A look-behind is matched from right to left.
    fn node(&mut self, node: &Node, backwards: bool) -> Result<(), Error> {
        self.parts += match node {
            Node::Character(Class::Set { ranges, .. }) => 1 + ranges.len() / 4,
            _ => 1,
        };
        if self.parts > MAX_PARTS {
            return Err(Error::new("it is too large"));
        }
        match node {
            Node::Character(class) => self.steps.push(Step::Character(class.clone())),
            Node::Anchor(anchor) => self.steps.push(Step::Anchor(*anchor)),
            Node::Sequence(parts) if backwards => {
                parts.iter().try_rfold((), |(), it| self.node(it, true))?;
            }
            Node::Sequence(parts) => parts.iter().try_for_each(|it| self.node(it, false))?,
            Node::Choice(options) => self.choice(options, backwards)?,
            Node::Repeat(inner, repeat) => self.repeat(inner, *repeat, backwards)?,
            Node::Capture(inner, number) => {
                self.steps
                    .push(Step::Save(2 * number + usize::from(backwards)));
                self.node(inner, backwards)?;
                self.steps
                    .push(Step::Save(2 * number + usize::from(!backwards)));
            }
            Node::Look(inner, look) => {
                let start = self.reserve();
                self.node(inner, look.is_behind)?;
                self.steps.push(Step::Done);
                self.steps[start] = Step::Look(*look, self.steps.len());
            }
        }
        Ok(())
    }

    fn choice(&mut self, options: &[Node], backwards: bool) -> Result<(), Error> {
        let Some((last, others)) = options.split_last() else {
            return Ok(());
        };
        let mut exits = Vec::new();
        for option in others {
            let fork = self.reserve();
            self.node(option, backwards)?;
            exits.push(self.reserve());
            self.steps[fork] = Step::Fork(fork + 1, self.steps.len());
        }
        self.node(last, backwards)?;
        for exit in exits {
            self.steps[exit] = Step::Jump(self.steps.len());
        }
        Ok(())
    }

    fn repeat(&mut self, inner: &Node, repeat: Repeat, backwards: bool) -> Result<(), Error> {
        for _ in 0..repeat.least {
            self.node(inner, backwards)?;
        }
        let mut forks = Vec::new();
        for _ in 0..repeat.most.map_or(1, |most| most - repeat.least) {
            forks.push(self.reserve());
            self.node(inner, backwards)?;
        }
        if repeat.most.is_none() {
            self.steps.push(Step::Jump(forks[0]));
        }
        let end = self.steps.len();
        for fork in forks {
            self.steps[fork] = if repeat.is_lazy {
                Step::Fork(end, fork + 1)
            } else {
                Step::Fork(fork + 1, end)
            };
        }
        Ok(())
    }

    /// Makes room for a step that leads to one which is not there yet.
    fn reserve(&mut self) -> usize {
        self.steps.push(Step::Done);
        self.steps.len() - 1
    }
}
