//! What is measured, and the samples so far.

use std::collections::BTreeMap;

use super::Contender;
use crate::publish::figure;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    pub title: &'static str,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    None,
    /// The most that ours may be, as a share of the better peer's.
    Ratio(f64),
    AtMost(f64),
    AtLeast(f64),
    /// At most a tenth above the lower of the peers' figures.
    NearLowestPeer,
    /// At most a tenth below the higher.
    NearHighestPeer,
}

impl Measure {
    pub fn plain(title: &'static str) -> Self {
        Self::new(title, Target::None)
    }

    pub fn new(title: &'static str, target: Target) -> Self {
        Self { title, target }
    }
}

/// The outcome of one turn.
pub type Readings = Vec<(Measure, f64)>;

/// In the order of first measurement.
#[derive(Default)]
pub struct Results(pub Vec<Samples>);

pub struct Samples {
    pub measure: Measure,
    values: BTreeMap<Contender, Vec<f64>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Results {
    /// Returns the values as a line of progress.
    pub fn add(&mut self, who: Contender, readings: &Readings) -> String {
        for &(measure, value) in readings {
            let known = self.0.iter().position(|it| it.measure == measure);
            let index = known.unwrap_or_else(|| {
                let values = BTreeMap::new();
                self.0.push(Samples { measure, values });
                self.0.len() - 1
            });
            self.0[index].values.entry(who).or_default().push(value);
        }
        let values: Vec<String> = readings.iter().map(|&(_, value)| figure(value)).collect();
        values.join(" ")
    }
}

impl Samples {
    pub fn spread(&self, who: Contender) -> Option<Spread> {
        let mut values = self.values.get(&who)?.clone();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Some(Spread {
            least: values[0],
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            most: values[last],
        })
    }

    /// Our median over the lower of the peers'.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.spread(Contender::Ours)?.median / self.peers().reduce(f64::min)?)
    }

    fn peers(&self) -> impl Iterator<Item = f64> {
        let peers = [Contender::SingBox, Contender::Mihomo].into_iter();
        peers.filter_map(|who| Some(self.spread(who)?.median))
    }

    /// `None` without a target, or without the figures to judge it by.
    pub fn is_met(&self) -> Option<bool> {
        let ours = self.spread(Contender::Ours)?.median;
        match self.measure.target {
            Target::None => None,
            Target::Ratio(most) => Some(self.ratio()? <= most),
            Target::AtMost(most) => Some(ours <= most),
            Target::AtLeast(least) => Some(ours >= least),
            Target::NearLowestPeer => Some(ours <= self.peers().reduce(f64::min)? * 1.1),
            Target::NearHighestPeer => Some(ours >= self.peers().reduce(f64::max)? * 0.9),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_median_is_judged_against_the_better_peers() {
        let measure = Measure::new("cost", Target::Ratio(0.5));
        let mut results = Results::default();
        let mut add = |who, value| {
            results.add(who, &vec![(measure, value)]);
            (results.0[0].ratio(), results.0[0].is_met())
        };
        add(Contender::Ours, 4.0);
        assert_eq!(add(Contender::Ours, 2.0), (None, None));
        assert_eq!(add(Contender::SingBox, 12.0), (Some(0.25), Some(true)));
        assert_eq!(add(Contender::Mihomo, 4.0), (Some(0.75), Some(false)));
        assert_eq!(add(Contender::Ours, 1.0), (Some(0.5), Some(true)));
    }

    #[test]
    fn near_means_within_a_tenth_of_the_better_peer() {
        let is_met = |target, ours| {
            let mut results = Results::default();
            let all = [Contender::Ours, Contender::SingBox, Contender::Mihomo];
            for (who, value) in all.into_iter().zip([ours, 10.0, 20.0]) {
                results.add(who, &vec![(Measure::new("it", target), value)]);
            }
            results.0[0].is_met() == Some(true)
        };
        assert!(is_met(Target::NearLowestPeer, 10.9) && !is_met(Target::NearLowestPeer, 11.1));
        assert!(is_met(Target::NearHighestPeer, 18.1) && !is_met(Target::NearHighestPeer, 17.9));
    }
}
