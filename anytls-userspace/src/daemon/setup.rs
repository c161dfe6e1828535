//! Everything that a config file needs read and checked before any of it takes effect.

use std::path::Path;

use crate::config::{self, Config};
use crate::outbound::Lists;
use crate::route::Router;

pub struct Setup {
    pub config: Config,
    pub lists: Lists,
    pub router: Router,
    pub warnings: Vec<String>,
}

impl Setup {
    /// Reads files only: it needs no privileges, network or interfaces.
    pub fn load(path: &Path) -> Result<Self, config::Error> {
        let config::Loaded {
            config,
            mut warnings,
        } = config::load(path)?;
        let lists = Lists::load(&config, &mut warnings).map_err(|error| error.in_file(path))?;
        let router = Router::new(&config).map_err(|error| error.in_file(path))?;
        warnings.extend_from_slice(router.warnings());
        Ok(Self {
            config,
            lists,
            router,
            warnings,
        })
    }
}
