//! OpenWrt's package architectures.

use clap::ValueEnum;

/// A package architecture, as `DISTRIB_ARCH` in a router's `/etc/openwrt_release` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    #[value(name = Self::Aarch64Generic.name())]
    Aarch64Generic,
    #[value(name = Self::Aarch64CortexA53.name())]
    Aarch64CortexA53,
    #[value(name = Self::Aarch64CortexA72.name())]
    Aarch64CortexA72,
    #[value(name = Self::Aarch64CortexA76.name())]
    Aarch64CortexA76,
    #[value(name = Self::X86_64.name())]
    X86_64,
    #[value(name = Self::ArmCortexA7.name())]
    ArmCortexA7,
    #[value(name = Self::Mipsel24kc.name())]
    Mipsel24kc,
}

impl Arch {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aarch64Generic => "aarch64_generic",
            Self::Aarch64CortexA53 => "aarch64_cortex-a53",
            Self::Aarch64CortexA72 => "aarch64_cortex-a72",
            Self::Aarch64CortexA76 => "aarch64_cortex-a76",
            Self::X86_64 => "x86_64",
            Self::ArmCortexA7 => "arm_cortex-a7_neon-vfpv4",
            Self::Mipsel24kc => "mipsel_24kc",
        }
    }

    pub fn rust_target(self) -> &'static str {
        match self {
            Self::Aarch64Generic
            | Self::Aarch64CortexA53
            | Self::Aarch64CortexA72
            | Self::Aarch64CortexA76 => "aarch64-unknown-linux-musl",
            Self::X86_64 => "x86_64-unknown-linux-musl",
            Self::ArmCortexA7 => "armv7-unknown-linux-musleabihf",
            Self::Mipsel24kc => "mipsel-unknown-linux-musl",
        }
    }

    /// The size in bytes that the binary must stay under, where the project promises one.
    pub fn size_limit(self) -> Option<usize> {
        self.name().starts_with("aarch64").then_some(6656 << 10)
    }
}
