//! Where a rule or a group sends a flow, and the names that a file defines for that.

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::reader::{Error, closest, quote};

/// As a rule's target, what global mode uses. A file may define a group of this name.
pub const GLOBAL: &str = "GLOBAL";
/// Each guess at a misspelt name looks at all the names.
const MAX_GUESSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Direct,
    Reject,
    RejectDrop,
    /// Leaves the flow to later rules, so it is never the outcome of the rules.
    Pass(Skip),
    /// A name that the config defines.
    Proxy(Arc<str>),
}

/// What a flow that is passed on leaves behind. Outside `sub-rules`, both are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Skip {
    Rule,
    /// All that remains of the outermost `SUB-RULE`.
    SubRules,
}

impl Target {
    /// The target that needs no definition. `PASS` is a word, so it counts only in capitals.
    pub fn built_in(name: &str) -> Option<Self> {
        let mut targets = [Self::Direct, Self::Reject, Self::RejectDrop].into_iter();
        match name {
            "PASS" => Some(Self::Pass(Skip::SubRules)),
            "PASS-RULE" => Some(Self::Pass(Skip::Rule)),
            _ => targets.find(|target| target.name().eq_ignore_ascii_case(name)),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Direct => "DIRECT",
            Self::Reject => "REJECT",
            Self::RejectDrop => "REJECT-DROP",
            Self::Pass(Skip::SubRules) => "PASS",
            Self::Pass(Skip::Rule) => "PASS-RULE",
            Self::Proxy(name) => name,
        }
    }

    /// This includes `PASS`, for a flow that gets there with no rules to go on to.
    pub fn rejects(&self) -> bool {
        matches!(self, Self::Reject | Self::RejectDrop | Self::Pass(_))
    }

    pub fn passes(&self) -> bool {
        matches!(self, Self::Pass(_))
    }
}

/// The nodes and groups of a file.
#[derive(Default)]
pub(super) struct ExitNames {
    all: BTreeSet<Arc<str>>,
    /// Takes all flows if there are no rules.
    pub default: Option<Arc<str>>,
    /// The groups that can be set to `PASS`.
    pub passing: HashSet<Arc<str>>,
    guesses: Cell<usize>,
}

impl ExitNames {
    /// Returns whether the name is new.
    pub fn insert(&mut self, name: Arc<str>) -> bool {
        self.all.insert(name)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.all.contains(name)
    }

    pub fn target(&self, name: &str) -> Result<Target, Error> {
        let defined = self.all.get(name).cloned().map(Target::Proxy);
        // mihomo's stand-in for the members of an empty group.
        let compatible = (name == "COMPATIBLE").then_some(Target::Direct);
        defined
            .or(Target::built_in(name))
            .or(compatible)
            .ok_or_else(|| {
                let error = Error::new(format!("no node or group is named {}", quote(name)));
                match self.closest(name) {
                    Some(name) => error.fix(format!("did you mean {}?", quote(name))),
                    None => error.fix("use a name that the file defines, DIRECT or REJECT"),
                }
            })
    }

    /// The name that `word` is most likely a misspelling of.
    pub fn closest(&self, word: &str) -> Option<&str> {
        let guesses = self.guesses.replace(self.guesses.get() + 1);
        let names = self.all.iter().map(AsRef::as_ref);
        let names = names.chain(["DIRECT", "REJECT", "REJECT-DROP", "PASS"]);
        (guesses < MAX_GUESSES).then(|| closest(word, names))?
    }

    /// Whether a flow sent there could, with some selection, go on to later rules.
    pub fn may_pass(&self, target: &Target) -> bool {
        match target {
            Target::Proxy(name) if self.contains(name) => self.passing.contains(name),
            // GLOBAL, which can be set to any group.
            Target::Proxy(_) => !self.passing.is_empty(),
            built_in => built_in.passes(),
        }
    }
}
